"""What the actors share: processes, sockets, the log, keys and downloads."""
