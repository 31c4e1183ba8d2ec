"""From a checkpoint to sampled tokens."""
