"""What follows the forward pass: sampling draws tokens, and pooling gives an embedding or a score for each prompt."""
