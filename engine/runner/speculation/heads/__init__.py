"""Runs a draft head. `model/draft_head.py` explains what a head computes, and what its states are."""
