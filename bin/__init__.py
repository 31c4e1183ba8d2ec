"""The command line: a module for each command, and what only the commands use."""
