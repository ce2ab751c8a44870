"""The speeds as an SVG: a panel for each, with a dot for the median and a line for the range."""

import math
from collections.abc import Iterator
from html import escape

from benchmarks.peers.figures import ROWS, Figure, amount, title
from benchmarks.peers.report import Run
from benchmarks.peers.rounds import Gap

_PANELS = ("stop_p50", "effect_p50", "rate", "all_stopped")
_MARGIN, _PANEL_WIDTH, _NAMES, _AXIS, _LINE, _HEADING, _FOOT = 20, 460, 168, 210, 21, 30, 46
_CAVEATS = (
    "Rescind and the floor write before and after an effect. Restate, DBOS and a local activity write after.",
    "Temporal is its development server, and a local activity is not durable before the next begins. "
    "Celery's cancel returns before it is durable.",
)
# It has a background of its own, since a page's theme need not be the system's.
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --rule: #d8dee4; --ours: #0969da; --peer: #bc4c00 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9198a1; --rule: #30363d; --ours: #5af; --peer: #f84 }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
rect { fill: var(--paper) }
line { stroke: var(--rule) }
circle { fill: currentColor }
g { color: var(--peer) }
g line { stroke: currentColor; stroke-width: 2 }
.Rescind { color: var(--ours) }
.Floor { color: var(--faint) }
.Rescind text, .heading { font-weight: 600 }
.heading { font-size: 14px }
.faint { font-size: 11px; font-weight: 400; fill: var(--faint) }
"""


def as_svg(run: Run) -> str:
    rows, parts, top = [row for row in _PANELS if run.table[row]], [], _MARGIN
    for pair in (rows[first : first + 2] for first in range(0, len(rows), 2)):
        for column, row in enumerate(pair):
            parts += _panel(run, row, _MARGIN + column * _PANEL_WIDTH, top)
        top += _HEADING + _LINE * max(len(run.table[row]) for row in pair) + _FOOT
    notes = f"Medians and ranges of rounds, on log scales. {run.machine}.", *_CAVEATS
    parts += [_text(_MARGIN, top + 16 * number, note, "faint") for number, note in enumerate(notes)]
    width, height = 2 * (_MARGIN + _PANEL_WIDTH), top + 16 * len(_CAVEATS) + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
            "<title>Rescind beside a floor, Restate, Temporal, DBOS and Celery</title>",
            f"<style>{_STYLE}</style>",
            f'<rect width="{width}" height="{height}" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _panel(run: Run, row: str, left: int, top: int) -> Iterator[str]:
    cells, timed = run.table[row], ROWS[row].unit == "seconds"
    ends = [end for cell in cells.values() if isinstance(cell, Figure) for end in (cell.lowest, cell.highest)]
    least = math.floor(math.log10(min(ends, default=1)))
    most = max(math.ceil(math.log10(max(ends, default=1))), least + 1)

    def x(value: float) -> float:
        return round(left + _NAMES + _AXIS * (math.log10(value) - least) / (most - least), 1)

    better = f'<tspan class="faint" dx="8">{"less" if timed else "more"} is better</tspan>'
    yield f'<text x="{left}" y="{top + 14}" class="heading">{escape(title(row, run.sizes))}{better}</text>'
    first, bottom = top + _HEADING, top + _HEADING + _LINE * len(cells)
    for tick in (10.0**power for power in range(least, most + 1)):
        label = f"{tick:,.0f}" if not timed else f"{tick:g} s" if tick >= 1 else f"{tick * 1000:g} ms"
        yield f'<line x1="{x(tick)}" x2="{x(tick)}" y1="{first}" y2="{bottom}"/>'
        yield _text(x(tick), bottom + 14, label, "faint", "middle")
    for number, (name, cell) in enumerate(cells.items()):
        y = first + _LINE * number + _LINE // 2
        yield f'<g class="{name.partition(",")[0]}">{_text(left, y + 4, name)}'
        if isinstance(cell, Gap):
            yield _text(
                left + _NAMES + 6, y + 4, cell.reason if cell.kind == "out of time" else cell.kind, "faint"
            )
        else:
            yield f'<line x1="{x(cell.lowest)}" x2="{x(cell.highest)}" y1="{y}" y2="{y}"/>'
            yield f'<circle cx="{x(cell.value)}" cy="{y}" r="4"/>'
            yield _text(x(cell.highest) + 9, y + 4, amount(row, cell.value))
        yield "</g>"


def _text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'
