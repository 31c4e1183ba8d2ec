"""The runner's two heads. Sampling draws tokens, and pooling gives an embedding or a score for each prompt."""
