"""Runs the scheduler's steps on a model. Start at `model_runner.py`."""
