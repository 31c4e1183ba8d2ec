"""`--quantize int8`: rounds a matrix as it is loaded."""

import torch
from torch import Tensor

from chairlift.kernels.interface import Scaled

GROUP = 32
ROWS_AT_ONCE = 512  # Few enough to stay in the processor's cache.


def to_int8(matrix: Tensor) -> Scaled:
    """Each group's largest value gets -128, whatever its sign, so that no level goes unused."""
    outputs, inputs = matrix.shape
    values = torch.empty((outputs, -(-inputs // GROUP), GROUP), dtype=torch.int8, device=matrix.device)
    scales = torch.empty(values.shape[:2], dtype=torch.float16, device=matrix.device)
    for start in range(0, outputs, ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        groups = torch.nn.functional.pad(matrix[part].float(), (0, -inputs % GROUP)).view(values[part].shape)
        low, high = groups.amin(-1), groups.amax(-1)
        scales[part] = torch.where(high > -low, high, low) / -128
        values[part] = groups.div_(scales[part, :, None]).nan_to_num_(0).round_().clamp_(-128, 127)
    return Scaled(values.flatten(1)[:, :inputs], scales, GROUP)
