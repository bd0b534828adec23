"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from ctx2lora.placement.plans.scoring import BASES
from ctx2lora.placement.reports import wording
from ctx2lora.placement.reports.verdict import PLAN, WORTH_SAVING, best_times, saved_share

WIDTH = 10.0
OURS, OTHER, CHANCE = "#0b6e4f", "#b5541c", "#8a8f98"
DIVERGING = "RdBu_r"


def render(found: Mapping[str, Any]) -> str:
    layers = found["trace"]["layers"]
    pictures = {
        "saved": _time_saved(found),
        "load": _load(found["load"], layers),
        "gpus": _gpu_loads(found["layouts"], layers),
        "skew": _curves(
            layers, {"hottest expert over the mean": found["skew"]["hottest_over_mean"]}
        ),
    }
    if pairs := found["coactivation"]:
        series = {"beyond chance": pairs["excess"], "sampling noise": pairs["chance"]}
        pictures["coactivation"] = _curves(layers, series, is_share=True)
        pictures["lift"] = _lift(pairs["strongest"]["lift"])
    if guess := found["layer_to_layer"]:
        series = {"from the layer before": guess["guessed"], "hottest experts": guess["chance"]}
        pictures["layers"] = _curves(layers[1:], series, is_share=True)
    if reuse := found["token_to_token"]:
        series = {"the next token": reuse["reused"], "any other token": reuse["chance"]}
        pictures["tokens"] = _curves(layers, series, is_share=True)
    if phases := found["prefill_to_decode"]:
        names = {"overall": "all requests", "own": "its own prompt", "other": "another prompt"}
        pictures["phases"] = _curves(layers, {names[key]: each for key, each in phases.items()})
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {
        "bases": BASES,
        "headline": wording.verdict(found),
        "regimes": wording.regimes(found),
        "answers": wording.answers(found),
        "best_times": best_times,
        "saved_share": saved_share,
        "source": wording.source,
    }
    environment.filters |= {
        "percent": "{:z.0%}".format,
        "ratio": "{:.2f}".format,
        "number": "{:,}".format,
        "mean": np.mean,
        "ms": wording.milliseconds,
        "tokens": wording.tokens,
        "size": wording.format_bytes,
    }
    template = (files("ctx2lora.placement.reports") / "page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(**found, pictures=pictures)
    return page.encode(errors="replace").decode()  # a label may hold half a surrogate pair


def _data_url(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _time_saved(found: Mapping[str, Any]) -> str:
    """Where some times were measured, the estimates are drawn faintly behind them."""
    figure = Figure((6.4, 4.4), layout="constrained")
    axes, rows, gpus = figure.subplots(), found["range"], found["setup"]["gpus"]
    present, measured = found["answer"]["present"], [row for row in rows if row.get("measured")]
    estimated = [row | {"measured": None} for row in rows]
    for layout, name, colour in (found["verdict"]["eplb"], "EPLB", OTHER), (PLAN, "our plan", OURS):
        for kind, points in ("measured", measured), ("estimated", estimated):
            sizes = [row["batch_size"] / gpus for row in points]
            saved = [saved_share(row, layout, present) for row in points]
            style = ":" if measured and points is estimated else ".-"
            if points and layout != present:
                axes.plot(sizes, saved, style, color=colour, label=f"{name}, {kind}")
    axes.axhspan(-WORTH_SAVING, WORTH_SAVING, color=CHANCE, alpha=0.15, linewidth=0)
    axes.axhline(0, color=CHANCE, linewidth=0.8)
    for regime in ("decode", "prefill"):
        size = found["verdict"][regime]["batch_size"] / gpus
        axes.axvline(size, color=CHANCE, linewidth=0.8, linestyle="--")
        axes.text(size, 1.01, regime, transform=axes.get_xaxis_transform(), ha="center", size=9)
    axes.set(xlabel="tokens in a step, for each GPU", ylabel=f"MoE time saved over {present}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: wording.tokens(value)))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", ncols=2, frameon=False)
    return _data_url(figure)


def _heatmap(axes: Any, values: Any, norm: Normalize, across: str, rows: Sequence[int]) -> Any:
    image = axes.imshow(values, DIVERGING, norm, aspect="auto", interpolation="nearest")
    axes.set_xlabel(across)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ticks = range(0, len(rows), max(1, len(rows) // 8))
    axes.set_yticks(ticks, [rows[tick] for tick in ticks])
    return image


def _ratio_map(
    figure: Figure, values: Any, across: str, down: str, rows: Sequence[int], meaning: str
) -> str:
    axes = figure.subplots()
    image = _heatmap(axes, np.clip(values, 1 / 8, 8), LogNorm(1 / 8, 8), across, rows)
    axes.set_ylabel(down)
    bar = figure.colorbar(image, label=meaning, extend="both", ticks=2.0 ** np.arange(-3, 4))
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    bar.ax.yaxis.set_minor_locator(NullLocator())
    return _data_url(figure)


def _load(load: Any, layers: Sequence[int]) -> str:
    figure = Figure((WIDTH, min(2.4 + 0.05 * len(layers), 7)), layout="constrained")
    return _ratio_map(figure, load, "expert", "layer", layers, "load over the layer's mean")


def _lift(lift: Any) -> str:
    figure = Figure((5.4, 4.4), layout="constrained")
    return _ratio_map(figure, lift, "expert", "expert", range(len(lift)), "together, over chance")


def _gpu_loads(layouts: Mapping[str, Any], layers: Sequence[int]) -> str:
    figure = Figure((WIDTH, min(2.4 + 0.03 * len(layers), 5)), layout="constrained")
    panels = figure.subplots(1, len(layouts), sharey=True, squeeze=False)[0]
    for axes, (name, layout) in zip(panels, layouts.items(), strict=True):
        image = _heatmap(axes, layout["gpu_loads"], Normalize(0, 2), "GPU", layers)
        axes.set_title(name, size=11)
    panels[0].set_ylabel("layer")
    figure.colorbar(image, ax=panels, label="load over the mean", extend="max", pad=0.02)
    return _data_url(figure)


def _curves(layers: Sequence[int], series: Mapping[str, Any], is_share: bool = False) -> str:
    figure = Figure((WIDTH, 2.3), layout="constrained")
    axes = figure.subplots()
    colours = (OURS, CHANCE) if len(series) < 3 else (OURS, OTHER, CHANCE)
    for (name, values), colour in zip(series.items(), colours, strict=False):
        axes.plot(layers, values, ".-", color=colour, label=name, linewidth=1.3, markersize=4)
    axes.set_xlabel("layer")
    axes.set_ylim(bottom=min(0, *map(min, series.values())))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", ncols=len(series), frameon=False)
    return _data_url(figure)
