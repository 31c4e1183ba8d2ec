"""Throughput and latency, from the times at which a client saw tokens."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(slots=True)
class Timing:
    """One request. Times are in seconds from the start of its workload."""

    sent: float
    deltas: list[float] = field(default_factory=list)
    tokens: int = 0
    error: str | None = None


def percentiles_ms(seconds: ArrayLike, weights: ArrayLike | None = None) -> dict[str, float] | None:
    if not np.size(seconds):
        return None
    counts = np.ones(np.size(seconds)) if weights is None else np.asarray(weights, float)
    values = np.percentile(np.asarray(seconds, float), [50, 90, 99, 100], method="inverted_cdf", weights=counts)
    return dict(zip(("p50", "p90", "p99", "max"), (1e3 * values).tolist(), strict=True))


def summarise_timings(timings: list[Timing], seconds: float) -> dict[str, Any]:
    served, tokens = [timing for timing in timings if timing.deltas], sum(timing.tokens for timing in timings)
    errors = [timing.error for timing in timings if timing.error]
    return {
        "requests": len(timings),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "output_tokens": tokens,
        "output_tokens_per_s": tokens / seconds,
        "first_token_ms": percentiles_ms([timing.deltas[0] - timing.sent for timing in served]),
        "gap_ms": percentiles_ms(np.concatenate([[], *(np.diff(timing.deltas) for timing in served)])),
    }
