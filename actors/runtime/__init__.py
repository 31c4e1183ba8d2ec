"""What the actors (the server's processes) share: their start, sockets, the log, keys and downloads."""
