"""From an image file to the tiles of pixels that a model's vision tower takes. Nothing here imports torch."""
