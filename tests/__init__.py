"""Without a GPU, Triton's interpreter must be switched on before anything imports Triton."""

import os

import torch

os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
