"""Everything with a socket or a process."""
