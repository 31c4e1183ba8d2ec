"""From a checkpoint's files to a loaded model. `checkpoint` and `checkpoint_formats` need no torch; the rest do."""
