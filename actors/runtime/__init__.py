"""What every actor stands on: its process, its sockets, the log, keys and downloads."""
