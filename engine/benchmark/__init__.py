"""Workloads and traffic files to measure an engine with, the limits to compare it to, and its simulation."""
