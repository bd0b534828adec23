"""One kind of chart: a row of dots for each case, on either side of a line that marks a tie."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

Dots = dict[str, dict[str, list[float]]]  # by row, and then by series

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")  # these suit colour-blind readers
MARKERS = "oDs^"
RATIO_TICKS = (0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50)


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    panels: dict[str, Dots]  # they have the same rows
    axis: str = "Its time over ours. To the right of the line, we are faster."
    is_ratio: bool = True  # otherwise the dots are percentages, and the tie is at zero

    def is_drawn_in(self, path: Path) -> bool:
        return path.exists() and self._digest() in path.read_text(encoding="utf-8")

    def _digest(self) -> str:
        """The picture's bytes change with matplotlib's version, so it names what it shows."""
        return hashlib.sha256(repr(self).encode() + Path(__file__).read_bytes()).hexdigest()

    def svg(self) -> str:
        rows = list(next(iter(self.panels.values())))
        named = (name for dots in self.panels.values() for row in dots.values() for name in row)
        series = list(dict.fromkeys(named))
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": self.name, "font.size": 9}):
            figure = Figure(figsize=(8, 1.5 + 0.26 * len(rows)), layout="constrained")
            [panels] = figure.subplots(1, len(self.panels), sharex=True, sharey=True, squeeze=False)
            for axes, (title, dots) in zip(panels, self.panels.items(), strict=True):
                axes.set_title(title, size=9)
                self._draw(axes, [dots[row] for row in rows], series)
            self._mark_axis(panels[0])
            panels[0].set_yticks(range(len(rows)), rows)
            panels[0].set_ylim(len(rows) - 0.5, -0.5)
            panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            figure.suptitle(self.title, size=10, weight="bold")
            figure.supxlabel(self.axis, size=9)
            metadata = {"Date": None, "Creator": None, "Identifier": self._digest()}
            figure.savefig(text := io.StringIO(), format="svg", metadata=metadata)
        return text.getvalue()

    def _draw(self, axes: Axes, rows: list[dict[str, list[float]]], series: list[str]) -> None:
        for index, name in enumerate(series):
            points = [(x, y) for y, row in enumerate(rows) for x in row.get(name, ())]
            xs, ys = [x for x, _ in points], [y for _, y in points]
            axes.scatter(xs, ys, 24, COLOURS[index], marker=MARKERS[index], alpha=0.8, label=name)
        axes.axvline(int(self.is_ratio), color="black", linewidth=1)
        axes.grid(color="0.9")
        axes.set_axisbelow(True)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(length=0)

    def _mark_axis(self, axes: Axes) -> None:
        if not self.is_ratio:
            axes.xaxis.set_major_formatter("{x:g}%")
            return
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        low = min(low, 0.85)
        ticks = [each for each in RATIO_TICKS if low <= each <= high]
        ticks = [each for each in ticks if each != 1.5 or high < 10]  # it would touch the 2
        axes.set_xticks(ticks, [f"{each:g}x" for each in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(low, high)
