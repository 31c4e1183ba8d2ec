"""The HTTP server. It translates to the engine's own calls, as one more client."""
