"""The decoder and the encoder as the runner uses them: each sends a step's inputs, and runs a forward pass."""
