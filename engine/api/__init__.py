"""The HTTP APIs and batch files, translated to and from the engine's own requests and events."""
