"""The HTTP server. It translates each HTTP request into the engine's commands, and sends them as any client would."""
