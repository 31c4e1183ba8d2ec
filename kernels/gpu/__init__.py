"""The kernel set for NVIDIA GPUs, in Triton. Start at `kernel_set.py`.

Each private kernel sits beside the function that launches it. A "program" is one instance of a kernel: a CUDA thread
block. A parameter in capitals is a compile-time constant, so each of its values is a variant that is compiled apart.
Related arguments travel together: tensors in a NamedTuple, and constants in a frozen dataclass.
Triton keeps the field names `values` and `type` for itself.
"""
