"""The kernel set for NVIDIA GPUs, in Triton. A name in capitals is a constant of the compiled variant."""
