"""What the memory check counts, against what a model takes once it is loaded."""

from types import SimpleNamespace

import pytest
import torch

from chairlift import StartError
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.loader import load_model
from chairlift.engine.weights.memory_check import weights_size
from chairlift.engine.weights.readers import open_reader
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.devices import Host
from chairlift.kernels.gpu.kernel_set import GpuKernels
from tests.engine.weights.readers.schemes import save_quantized
from tests.support.checkpoints import edit_tensors, save_checkpoint
from tests.support.cross_compile import Nowhere


def load(checkpoint, kernels, dtype=None, quantize=None, ranks=None, lora=None):
    return load_model(
        checkpoint, kernels, dtype=dtype, quantize=quantize, ranks=ranks, report=lambda _: None, lora=lora
    )


def packed_bytes(checkpoint, kernels, **settings):
    sizes = []
    pack = kernels.pack

    def pack_and_count(*arguments, **named):
        linear = pack(*arguments, **named)
        sizes.extend(tensor.nbytes for tensor in (linear.weight, linear.scales) if tensor is not None)
        return linear

    kernels.pack = pack_and_count
    load(checkpoint, kernels, **settings)
    return sum(sizes)


@pytest.mark.parametrize("quantize", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_it_counts_what_the_packed_weights_take(quantize, tmp_path):
    checkpoint = read_checkpoint(save_checkpoint(tmp_path, "llama", vocab_size=2048, intermediate_size=256))
    counted = weights_size(open_reader(checkpoint), checkpoint.config, DenseFormats.chosen_by(None, quantize))
    assert counted == pytest.approx(packed_bytes(checkpoint, CpuKernels(threads=1), quantize=quantize), rel=0.01)


def shuffled(groups):
    return groups[torch.randperm(len(groups))]


def with_static_groups(groups):
    return groups.sort().values


@pytest.mark.parametrize("reorder", [shuffled, with_static_groups])
def test_it_counts_the_experts_that_act_order_dequantizes(reorder, tmp_path):
    save_quantized(tmp_path, "qwen3-moe-normalised", "GPTQ act-order")
    edit_tensors(
        tmp_path,
        lambda tensors: {name: reorder(tensors[name]) if "g_idx" in name else tensors[name] for name in tensors},
    )
    checkpoint = read_checkpoint(tmp_path)
    counted = weights_size(open_reader(checkpoint), checkpoint.config, DenseFormats())
    assert counted == pytest.approx(packed_bytes(checkpoint, GpuKernels(Host(), torch.float32)), rel=0.15)


def test_it_counts_the_projections_that_act_order_dequantizes_under_tensor_parallelism(tmp_path):
    save_quantized(tmp_path, "qwen3-wide-heads", "GPTQ act-order")
    checkpoint = read_checkpoint(tmp_path)

    def counted(ranks):
        return ranks * weights_size(open_reader(checkpoint), checkpoint.config, DenseFormats(), ranks)

    whole = packed_bytes(checkpoint, GpuKernels(Host(), torch.float32))
    kernels = GpuKernels(Host(), torch.float32)
    shard = packed_bytes(checkpoint, kernels, ranks=SimpleNamespace(rank=0, size=2))
    config = checkpoint.config
    vocabulary = config.vocab_size * config.hidden_size * (4 + 0.625)  # Not shared out. The head has 4 bits and scales.
    assert counted(2) - counted(1) == pytest.approx(2 * shard - whole - vocabulary, rel=0.15)


def test_lora_slots_that_do_not_fit_on_the_gpu_are_refused_before_the_weights_load(tiny):
    checkpoint = read_checkpoint(tiny)
    kernels = GpuKernels(Nowhere(), torch.float16)
    kernels.device.free_bytes = lambda: 10**7

    def load_with_slots(count):
        load(checkpoint, kernels, lora=LoraSlots(kernels, count, max_rank=256, max_batch_tokens=16, open_adapter=None))

    load_with_slots(4)
    with pytest.raises(StartError, match="--max-loras"):
        load_with_slots(16)


def test_a_context_whose_rope_table_does_not_fit_is_refused_with_the_flag_that_shortens_it(tiny):
    kernels = GpuKernels(Nowhere(), torch.float16)
    kernels.device.free_bytes = lambda: 10**6
    load(read_checkpoint(tiny, max_model_len=4096), kernels)
    with pytest.raises(StartError, match="--max-model-len 32768"):
        load(read_checkpoint(tiny), kernels)
