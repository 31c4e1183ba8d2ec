"""Workloads, and the statistics of running them."""
