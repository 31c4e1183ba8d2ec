"""Speculative decoding. The runner knows only `drafter.py`, and `speculator.py` implements that protocol."""
