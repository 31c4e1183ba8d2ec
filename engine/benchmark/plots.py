"""Pictures of benchmark results. The file's suffix chooses the format."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]


def plot_results(runs: dict[str, list[Result]], path: Path) -> None:
    """Latency against throughput if rates were swept, and otherwise throughput by workload."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    named = {name.replace("$", r"\$"): results for name, results in runs.items()}  # A pair of them starts a formula.
    swept = all(result.get("rate") for results in runs.values() for result in results)
    (plot_sweep if swept else plot_workloads)(figure, named)
    figure.savefig(path, dpi=120)


def plot_sweep(figure: Figure, runs: dict[str, list[Result]]) -> None:
    titles = {"first_token_ms": "time to first token (ms)", "gap_ms": "gap between tokens (ms)"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for index, (name, results) in enumerate(runs.items()):
            points = [result for result in results if result[key]]
            speeds = [point["output_tokens_per_s"] for point in points]
            for percentile, style in (("p50", "o-"), ("p99", "x--")):
                values = [point[key][percentile] for point in points]
                axes.plot(speeds, values, style, color=f"C{index}", label=f"{name}, {percentile}")
            for speed, point in zip(speeds, points, strict=True):
                axes.annotate(f" {point['rate']:g}/s", (speed, point[key]["p99"]), fontsize="small")
        axes.set(xlabel="output tokens/s", ylabel=title, yscale="log")
        axes.legend()


def plot_workloads(figure: Figure, runs: dict[str, list[Result]]) -> None:
    workloads = list(dict.fromkeys(result["workload"] for results in runs.values() for result in results))
    for axes, workload in zip(figure.subplots(1, len(workloads), squeeze=False)[0], workloads, strict=True):
        for index, (name, results) in enumerate(runs.items()):
            speeds = [result["output_tokens_per_s"] for result in results if result["workload"] == workload]
            axes.bar_label(axes.bar(index, max(speeds, default=0), color=f"C{index}", label=name), fmt="%.0f")
        axes.set(title=workload, xticks=[])
    figure.axes[0].set_ylabel("output tokens/s")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(runs))
