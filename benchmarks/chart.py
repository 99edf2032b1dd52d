"""Draws docs/speed.svg from the tables in docs/performance.md: python benchmarks/chart.py"""

import math
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLOURS = {"Eager mode": "#2a6fb0", "With torch.compile": "#d9822b", "As graphs": "#3d9457"}
PAR, OCTAVE, TOP, ROW = 450, 80, 50, 20  # pixels


def ratios(section):
    head, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")] for line in section.splitlines() if line[:1] == "|"
    )
    return [(row[1], float(row[head.index("Ratio")])) for row in rows]


def text(x, y, words, anchor="middle", fill="#222"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{words}</text>'


def main():
    sections = dict(part.split("\n", 1) for part in (DOCS / "performance.md").read_text().split("\n## ")[1:])
    rows = [row for title in COLOURS for row in [(title, None), *ratios(sections[title])]]
    bottom = TOP + ROW * len(rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>', text(PAR, 18, "Eager CUDA's time over Keel's")]
    for power in range(-3, 4):
        x = PAR + power * OCTAVE
        parts += [
            f'<path d="M{x} {TOP - 8}V{bottom}" stroke="#{"ddd" if power else "555"}"/>',
            text(x, 38, f"{2**power}x"),
        ]
    for i, (name, ratio) in enumerate(rows):
        y = TOP + i * ROW
        if ratio is None:
            colour = COLOURS[name]
            parts.append(text(8, y + 12, name, "start", colour))
            continue
        end = PAR + math.log2(ratio) * OCTAVE
        parts += [
            text(160, y + 12, name, "end"),
            f'<path d="M{PAR} {y + 8}H{end:.0f}" stroke="{colour}" stroke-width="13"/>',
        ]
        parts.append(text(end + math.copysign(18, ratio - 1), y + 12, f"{ratio:.2f}"))
    font = 'font-family="sans-serif" font-size="12"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{bottom + 8}" {font}>'
    (DOCS / "speed.svg").write_text("\n".join([frame, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
