"""From a checkpoint's files to a decoder's weights."""
