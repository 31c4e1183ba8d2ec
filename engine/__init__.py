"""The logic: it takes values and returns values. Sockets and processes are in `actors`."""
