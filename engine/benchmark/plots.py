"""Pictures of benchmark results. The file's suffix chooses the format."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Result = dict[str, Any]

LATENCY_TITLES = {"first_token_ms": "time to first token (ms)", "gap_ms": "gap between tokens (ms)"}
LINE_STYLES = {"p50": "o-", "p99": "x--"}


def plot_results(results_by_name: dict[str, list[Result]], path: Path) -> None:
    """Latency against throughput if each result has a request rate, and otherwise throughput by workload."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    # Matplotlib would read the text between two dollar signs as a formula.
    escaped = {name.replace("$", r"\$"): results for name, results in results_by_name.items()}
    if all(result.get("rate") for results in results_by_name.values() for result in results):
        plot_sweep(figure, escaped)
    else:
        plot_workloads(figure, escaped)
    figure.savefig(path, dpi=120)


def plot_sweep(figure: Figure, results_by_name: dict[str, list[Result]]) -> None:
    for axes, (latency, title) in zip(figure.subplots(1, 2), LATENCY_TITLES.items(), strict=True):
        for index, (name, results) in enumerate(results_by_name.items()):
            plot_latency(axes, results, latency, name, colour=f"C{index}")
        axes.set(xlabel="output tokens/s", ylabel=title, yscale="log")
        axes.legend()


def plot_latency(axes: Axes, results: list[Result], latency: str, name: str, colour: str) -> None:
    points = [result for result in results if result[latency]]
    speeds = [point["output_tokens_per_s"] for point in points]
    for percentile, style in LINE_STYLES.items():
        values = [point[latency][percentile] for point in points]
        axes.plot(speeds, values, style, color=colour, label=f"{name}, {percentile}")
    for speed, point in zip(speeds, points, strict=True):
        axes.annotate(f" {point['rate']:g}/s", (speed, point[latency]["p99"]), fontsize="small")


def plot_workloads(figure: Figure, results_by_name: dict[str, list[Result]]) -> None:
    workloads = list(dict.fromkeys(result["workload"] for results in results_by_name.values() for result in results))
    (all_axes,) = figure.subplots(1, len(workloads), squeeze=False)
    for axes, workload in zip(all_axes, workloads, strict=True):
        for index, (name, results) in enumerate(results_by_name.items()):
            speeds = [result["output_tokens_per_s"] for result in results if result["workload"] == workload]
            bar = axes.bar(index, max(speeds, default=0), color=f"C{index}", label=name)
            axes.bar_label(bar, fmt="%.0f")
        axes.set(title=workload, xticks=[])
    leftmost = all_axes[0]
    leftmost.set_ylabel("output tokens/s")
    handles, labels = leftmost.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(results_by_name))
