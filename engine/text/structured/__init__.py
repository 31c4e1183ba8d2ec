"""Structured output: JSON Schemas, the grammars that enforce them, and the check of a finished output."""
