"""Joins a model's tensor-parallel worker processes with torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import os
import socket

import torch
from torch import Tensor, distributed

from chairlift.engine.errors import StartError


class ProcessGroup:
    """Implements `Ranks` for tensor parallelism. Ranks find each other through a file, and talk on loopback."""

    def __init__(self, rank: int, size: int, rendezvous_file: str, on_gpu: bool) -> None:
        self.rank = rank
        self.size = size
        self._device = "cuda" if on_gpu else "cpu"
        if on_gpu:
            gpus = torch.cuda.device_count()
            if gpus < size:
                raise StartError(f"--tensor-parallel-size {size} needs as many GPUs, and there are {gpus}.")
            torch.cuda.set_device(rank)
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = distributed.FileStore(rendezvous_file, size)  # type: ignore[attr-defined]
        distributed.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size)

    def all_reduce(self, tensor: Tensor) -> None:
        if len(tensor) > 0:  # The tensor is empty in a step that samples no token.
            distributed.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        distributed.broadcast(tensor, src=0)

    def minimum(self, number: int) -> int:
        tensor = torch.tensor([number], device=self._device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)
