"""Throughput and latency, from the times at which a client saw tokens."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(slots=True)
class Timing:
    """What a benchmark's client saw of one request. Times are in seconds from the start of its workload."""

    sent: float
    delta_times: list[float] = field(default_factory=list)  # When each delta (streamed piece of output) arrived.
    tokens: int = 0
    error: str | None = None


def percentiles_ms(seconds: ArrayLike, weights: ArrayLike | None = None) -> dict[str, float] | None:
    """Each percentile is a value that occurred, not an interpolation. Returns None if there are no values."""
    values = np.asarray(seconds, float)
    if not values.size:
        return None
    counts = np.ones(values.size) if weights is None else np.asarray(weights, float)
    found = np.percentile(values, list(PERCENTILES.values()), method="inverted_cdf", weights=counts)
    return dict(zip(PERCENTILES, (1e3 * found).tolist(), strict=True))


def summarise_timings(timings: list[Timing], seconds: float) -> dict[str, Any]:
    served = [timing for timing in timings if timing.delta_times]
    errors = [timing.error for timing in timings if timing.error]
    tokens = sum(timing.tokens for timing in timings)
    gaps = [np.diff(timing.delta_times) for timing in served]
    return {
        "requests": len(timings),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "output_tokens": tokens,
        "output_tokens_per_s": tokens / seconds,
        "first_token_ms": percentiles_ms([timing.delta_times[0] - timing.sent for timing in served]),
        "gap_ms": percentiles_ms(np.concatenate(gaps) if gaps else []),
    }
