"""Every decision about who runs, and in which blocks."""
