"""Draws each figure against its target, as SVG.

    PYTHONPATH=loadtest python3 -m bench.plot bench.json ... > docs/performance.svg

A row of a later file takes the place of an earlier one's.
"""

import json
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from bench.figures import Figure

WIDTH, TOP, LINE = 1080, 64, 21
BARS, TARGET = 510, 220  # where the bars start, and the length of one that just meets its target
LONGEST = 1.6
MET, SHORT, INK = "#2b7bba", "#e08214", "#24292f"


def share_of_target(figure: Figure) -> float:
    """Above 1 is better, whichever way the figure counts."""
    if figure.least:
        return min(max(figure.value / figure.least, 0), LONGEST)
    return min((figure.most or 0) / figure.value, LONGEST) if figure.value > 0 else LONGEST


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def bar(y: int, row: str, figure: Figure) -> str:
    length, colour = TARGET * share_of_target(figure), MET if figure.met else SHORT
    right = BARS + TARGET * LONGEST
    return (
        text(BARS - 8, y + 12, f"{row}: {figure.name}", 'text-anchor="end"')
        + f'<rect x="{BARS}" y="{y}" width="{length:.0f}" height="15" fill="{colour}"/>'
        + text(right + 8, y + 12, f"{figure.amount} ({figure.target})")
    )


def draw(results: Sequence[dict[str, Any]]) -> str:
    rows = {name: row for result in results for name, row in result["rows"].items()}
    figures = [(name, Figure(**f)) for name in sorted(rows) for f in rows[name]["figures"]]
    aimed = [(name, figure) for name, figure in figures if figure.least or figure.most]
    cards = ", ".join(sorted({result["card"] for result in results}))
    bottom, line = TOP + LINE * len(aimed), BARS + TARGET
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 12}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 24, f"Each figure against its target: {cards}", 'font-size="16"'),
        text(
            16, 44, f"Longer is better, up to {LONGEST}×. Blue meets the target; orange is short."
        ),
        *(bar(TOP + LINE * i, name, figure) for i, (name, figure) in enumerate(aimed)),
        f'<path d="M{line} {TOP - 6}V{bottom}" stroke="{INK}" stroke-dasharray="3 3"/>',
        text(line, TOP - 10, "target", 'text-anchor="middle"'),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    sys.stdout.write(draw([json.loads(Path(name).read_text()) for name in sys.argv[1:]]))
