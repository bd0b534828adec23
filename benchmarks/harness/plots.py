"""A report as a picture: curves for a sweep, and otherwise bars. Both show the roofline."""

from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from ctx2lora.bench import OURS
from ctx2lora.bench.harness.report import Report, Result
from ctx2lora.io.writing import replacing

MIN_POINTS, COLUMNS = 3, 3


def plot(report: Report, path: Path) -> None:
    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        axis = swept_parameter(report)
        figure = _bars(report) if axis is None else _curves(report, axis)
        entries = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.suptitle(f"{report.title}\n{report.machine.device}", size=10)
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
        with replacing(path) as temporary:
            figure.savefig(temporary, dpi=110)


def swept_parameter(report: Report) -> str | None:
    """The parameter that makes the longest curve, if any makes one."""
    names = (
        n for r in report.results for n, value in r.parameters.items() if isinstance(value, int)
    )
    points = {name: max(map(len, _series(report, name).values())) for name in dict.fromkeys(names)}
    longest = max(points, key=points.__getitem__, default=None)
    return longest if longest and points[longest] >= MIN_POINTS else None


def _series(report: Report, axis: str) -> dict[str, list[Result]]:
    """Groups the results that differ in nothing but `axis`."""
    series = defaultdict(list)
    for result in sorted(report.results, key=lambda each: each.parameters[axis]):
        others = ((name, value) for name, value in result.parameters.items() if name != axis)
        words = (value if isinstance(value, str) else f"{name} {value}" for name, value in others)
        series[", ".join(words)].append(result)
    return series


def _curves(report: Report, axis: str) -> Figure:
    series = _series(report, axis)
    rows, columns = -(-len(series) // COLUMNS), min(len(series), COLUMNS)
    figure = Figure(figsize=(max(4.4 * columns, 7), 1.4 + 3.2 * rows), layout="constrained")
    for number, (title, results) in enumerate(series.items(), 1):
        axes = figure.add_subplot(rows, columns, number, yscale="log", xlabel=axis, ylabel="ms")
        axes.set_title(title, size=9)
        _draw_curves(axes, report, {int(each.parameters[axis]): each for each in results})
    return figure


def _draw_curves(axes: Axes, report: Report, results: dict[int, Result]) -> None:
    for index, peer in enumerate(report.peers):
        if timed := {x: r.timings[peer] for x, r in results.items() if peer in r.timings}:
            times = [each.milliseconds for each in timed.values()]
            spreads = [each.milliseconds * (each.spread or 0) / 2 for each in timed.values()]
            axes.errorbar([*timed], times, spreads, marker="o", ms=3, c=f"C{index}", label=peer)
    floors = list(map(report.floor_milliseconds, results.values()))
    axes.plot([*results], floors, "k_--", label="roofline")
    axes.set_xscale("log" if min(results) else "symlog", base=2)
    axes.set_xticks([*results], map(str, results))
    axes.yaxis.set_major_formatter("{x:g}")
    is_narrow = axes.get_ylim()[1] < 10 * axes.get_ylim()[0]
    axes.yaxis.set_minor_formatter("{x:g}" if is_narrow else NullFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())


def _bars(report: Report) -> Figure:
    """Each peer's time over ours, a group of bars for each workload."""
    peers, results, rows = report.peers, report.results, range(len(report.results))
    figure = Figure(figsize=(9, 1.8 + 0.2 * len(rows) * (len(peers) + 0.5)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(peers) + 1)
    for index, peer in enumerate(peers):
        timed = {row: r.timings[peer] for row, r in enumerate(results) if peer in r.timings}
        positions = [row + (index - (len(peers) - 1) / 2) * height for row in timed]
        bars = axes.barh(positions, [t.times_ours for t in timed.values()], height, label=peer)
        labels = [f"{each.milliseconds:,.4g} ms" for each in timed.values()]
        axes.bar_label(bars, labels, padding=3, size=8)
    floors = list(map(report.share_of_roofline, results))
    axes.vlines(floors, [r - 0.45 for r in rows], [r + 0.45 for r in rows], "k", label="roofline")
    axes.set_yticks(rows, [result.workload for result in results])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.set_xlabel(f"time relative to {OURS} (lower is better)")
    return figure
