"""Reads the log as a trace: what each step and each request did, as figures, a timeline page or a Chrome trace."""
