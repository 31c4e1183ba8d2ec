"""The runner's two backbones. Each sends a step's inputs to the device, and replays a forward pass."""
