import functools

import torch
import transformers

from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import Options
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.loader import load_model
from chairlift.kernels.cpu.kernel_set import CpuKernels
from tests.support.steps import buffers_for, run, step_of

PROMPT = list(range(10, 22))


def test_the_decoder_runs_embeddings_that_were_written_over_some_tokens(tiny):
    torch.manual_seed(0)
    kernels = CpuKernels(threads=1, exact=True)
    model = load_model(read_checkpoint(tiny), kernels, dtype=None, quantize=None, ranks=None, report=lambda stage: None)
    inputs = buffers_for(kernels, rows=1, tokens=len(PROMPT), positions=32, span_tokens=model.span_tokens)
    batch = inputs.batch(len(PROMPT), has_prompts=True)
    token_buffers, sample_buffers = (
        functools.cache(lambda name, width, dtype: kernels.matrix(len(PROMPT), width, dtype)) for _ in range(2)
    )
    caches = model.allocate_caches([1])
    reference = transformers.AutoModel.from_pretrained(tiny, dtype=torch.float32).requires_grad_(False)
    expected_embeddings = reference.get_input_embeddings()(torch.tensor(PROMPT))
    expected_embeddings[3:8] = torch.randn_like(expected_embeddings[3:8])
    outputs = []

    def forward():
        embeddings = model.decoder.embed(batch, token_buffers)
        kernels.call(lambda: embeddings.data[3:8].copy_(expected_embeddings[3:8]))
        outputs.append(model.decoder.forward(embeddings, batch, caches, token_buffers, sample_buffers).normalised())

    inputs.load(step_of([NewRequest(0, PROMPT, 0, Options())], blocks=[(0, 0, 0, 0)], chunks=[(0, len(PROMPT))]))
    run(kernels, forward)
    expected = reference(inputs_embeds=expected_embeddings[None]).last_hidden_state[0, -1]
    torch.testing.assert_close(outputs[0].data[0], expected, atol=0.01, rtol=0)  # The KV cache is float16.
