"""The comparison as a Markdown table and an SVG chart."""

import re
from html import escape
from typing import NamedTuple

HEADING = "| Model | Work | mlx-run | Peer | Speed ratio |\n|---|---|--:|--:|--:|\n"
LEFT, UNIT, LINE, WIDEST = 330, 70, 22, 6


class Row(NamedTuple):
    model: str
    work: str
    ours: float
    theirs: float
    unit: str
    peer: str = "llama.cpp"

    @property
    def ratio(self):
        return self.theirs / self.ours if self.unit == "s" else self.ours / self.theirs

    def markdown(self):
        ours, theirs = (f"{value:.{2 if self.unit == 's' else 1}f} {self.unit}" for value in (self.ours, self.theirs))
        theirs += "" if self.peer == "llama.cpp" else f" ({self.peer})"
        return f"| {self.model} | {self.work} | {ours} | {theirs} | {self.ratio:.2f}× |"


def chart(rows):
    height, parity = LINE * len(rows) + 44, LEFT + UNIT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        f'<text x="{parity}" y="20" text-anchor="middle" fill="#666">llama.cpp, on the same CPU</text>',
    ]
    for index, row in enumerate(rows):
        top, width = 32 + index * LINE, min(row.ratio, WIDEST) * UNIT
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 12}" text-anchor="end">{escape(f"{row.model}: {row.work}")}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width:.0f}" height="16" rx="2" fill="#3478f6"/>',
            f'<text x="{LEFT + max(width, UNIT) + 6:.0f}" y="{top + 12}">{row.ratio:.2f}×</text>',
        ]
    return "\n".join([*parts, f'<path d="M{parity} 26V{height - 10}" stroke="#222" stroke-dasharray="3"/>', "</svg>\n"])


def write_docs(rows, docs):
    page, table = docs / "speed.md", HEADING + "".join(f"{row.markdown()}\n" for row in rows)
    page.write_text(re.sub(re.escape(HEADING) + r"(\|.*\n)*", lambda match: table, page.read_text()))
    (docs / "speed.svg").write_text(chart([row for row in rows if row.peer == "llama.cpp"]))
