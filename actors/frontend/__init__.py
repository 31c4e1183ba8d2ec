"""The engine's parent process: it takes clients' requests, and supervises the other actors."""
