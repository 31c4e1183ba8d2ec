"""The real start-up and real steps of `--device cuda` never stall the GPU, mix devices or hand it a host pointer."""

import pytest
import torch

from chairlift.engine.messages import DraftPass
from chairlift.engine.runner.speculation.guessing_model import TimedPass
from chairlift.engine.runner.speculation.row_draft import RowDraft
from chairlift.kernels.devices import Cuda
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.interface import Rows
from tests.support.checkpoints import TINY_MODELS, save_checkpoint, save_tiny_model
from tests.support.engines import LocalEngine, random_prompt
from tests.support.meta_gpu import GpuMisuse, MetaGpu

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "max_model_len": 256}


@pytest.fixture
def gpu(monkeypatch):
    return MetaGpu(monkeypatch)


def start_and_serve(gpu, folder, **settings):
    """Every token that it draws is 0, which is easy to draft."""
    with gpu:
        engine = LocalEngine(folder, device="cuda", dtype="bfloat16", kv_cache_tokens=None, **SIZES | settings)
        gpu.is_serving = True
        options = {"temperature": 1, "top_logprobs": 2, "prompt_logprobs": True, "repetition_penalty": 1.2}
        engine.finish(engine.add(random_prompt(40), min_tokens=2, stop_token_ids=(9,), logit_bias={1: 1}, **options))
        engine.finish(engine.add([1], r"start: /\x00+/"), engine.add([2]))
        engine.generate([[0] * 8], max_tokens=20)
    assert [len(answer.tokens) for answer in engine.answers.values()] == [8, 8, 8, 20]
    return engine


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8", "kv_cache_dtype": "fp8"}], ids=str)
def test_prompts_decodes_grammars_and_drafts_use_the_gpu_rightly(gpu, tiny, settings):
    assert start_and_serve(gpu, tiny, **settings).drafted
    assert gpu.launches


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small"])
def test_experts_recurrent_layers_and_windows_use_the_gpu_rightly(monkeypatch, tmp_path, name):
    model_type, fields = TINY_MODELS[name]
    folder = save_checkpoint(tmp_path, model_type, **fields)
    start_and_serve(MetaGpu(monkeypatch), folder)


def test_a_recurrent_draft_model_uses_the_gpu_rightly(monkeypatch, tmp_path):
    folder = save_tiny_model("qwen3.5", tmp_path)
    gpu = MetaGpu(monkeypatch)
    monkeypatch.setattr(TimedPass, "measured", lambda timed: DraftPass(timed.tokens, timed.rows, seconds=0.0))
    monkeypatch.setattr(RowDraft, "add", lambda draft, guess: False)  # Only the draft model drafts.
    assert start_and_serve(gpu, folder, draft_model=folder).drafted


def embed_with(change):
    original = GpuKernels.embed
    return lambda kernels, table, batch, out: original(kernels, table, batch, change(out))


def on_host(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def read_back_and_wait(device, tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()


FAULTS = {
    "_local_scalar_dense": (GpuKernels, "embed", embed_with(lambda out: Rows(out.data[: int(out.live)], out.live))),
    "Mixed devices": (GpuKernels, "embed", embed_with(lambda out: Rows(out.data, out.live + on_host(out.live)))),
    "given a host pointer": (GpuKernels, "embed", embed_with(lambda out: Rows(out.data, on_host(out.live)))),
    "holds a host pointer": (GpuKernels, "embed", embed_with(lambda out: out.live.copy_(on_host(out.live)))),
    "a blocking copy": (Cuda, "read_back", read_back_and_wait),
    "not pinned": (Cuda, "stage", lambda device, array: torch.from_numpy(array)),
    "a copy from the device": (Cuda, "read_back", lambda device, tensor: tensor.cpu().numpy()),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_planted_fault_is_caught(gpu, tiny, monkeypatch, complaint):
    monkeypatch.setattr(*FAULTS[complaint])
    with pytest.raises(GpuMisuse, match=complaint):
        start_and_serve(gpu, tiny)
