"""From a checkpoint's files to a loaded model. `checkpoint` describes a model without torch, and `loader` loads it."""
