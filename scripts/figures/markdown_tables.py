"""Writing figures as Markdown. A loss is bold, so that it is as easy to find as a win."""

from collections.abc import Callable, Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([head, "|---" * len(header) + "|", *body])


def ratio(value: float) -> str:
    """A peer's time over ours."""
    text = f"{value:.2f}x" if value < 10 else f"{value:.0f}x"
    return f"**{text}**" if round(value, 2) < 1 else text


def cost(value: float) -> str:
    """Our time or memory over some other, where less is better."""
    return f"{value:.2f}x"


def percent(value: float) -> str:
    rounded = round(100 * value)
    return f"**{rounded}%**" if rounded < 0 else f"{rounded}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"


def span(values: Iterable[float], form: Callable[[float], str]) -> str:
    """The lowest and the highest, or one figure if they read the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys([form(ordered[0]), form(ordered[-1])]))
