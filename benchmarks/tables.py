"""Figures as Markdown, ready for the manual."""

import statistics
import textwrap
from collections.abc import Iterable, Sequence


def say(text: str) -> None:
    print("\n" + textwrap.fill(text, 110), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    first, *others = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    print("", first, "|" + "---|" * len(headings), *others, sep="\n", flush=True)


def judged(figure: float, most: float, unit: str) -> str:
    """In bold if it is over its target."""
    shown = f"{figure:.{0 if figure >= 100 else 2}f}{unit}"
    return shown if figure <= most else f"**{shown}**"


def verdict(target: str, met: bool) -> None:
    say(f"{'MET' if met else 'MISSED'}: {target}")


def spread(values: Sequence[float], digits: int, factor: float = 1) -> str:
    """The median, and the range."""
    median, low, high = (f"{pick(values) * factor:,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low}\N{EN DASH}{high})"
