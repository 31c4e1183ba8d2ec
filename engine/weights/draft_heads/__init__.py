"""Finds, describes and loads draft heads. `model/draft_head.py` explains what a head computes."""
