"""Decides which sequences run in each step, and in which KV cache blocks. Start at `scheduler.py`."""
