"""The gated delta rule (Gated DeltaNet), and the causal convolution that comes before it.

A "run" is all the tokens that one sequence has in the step. Decodes and other short runs use the kernel in
`recurrent.py`, and longer runs use the kernels in `chunked.py`.
"""

from torch import Tensor

from chairlift.kernels.gpu.gated_delta_rule.chunked import run_chunked
from chairlift.kernels.gpu.gated_delta_rule.convolution import convolve
from chairlift.kernels.gpu.gated_delta_rule.recurrent import run_recurrent
from chairlift.kernels.gpu.gated_delta_rule.runs import MIN_CHUNKED_TOKENS, DeltaRuleOperands
from chairlift.kernels.interface import Batch, DeltaRule, Rows


def gated_delta_rule(qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
    operands = DeltaRuleOperands(
        qkv=convolve(qkv, rule, batch, cache),
        rates=rates.data,
        decay=rule.decay,
        rate_bias=rule.rate_bias,
        states=cache,
        out=out.data,
    )
    run_recurrent(operands, rule, batch)
    if batch.has_prompts and len(batch.rows) >= MIN_CHUNKED_TOKENS.value:
        run_chunked(operands, rule, batch)
