"""Draws the last step in the trace of a pipeline as SVG.

mpirun -n 2 onward train ... --pipeline 2 --trace trace.json
python bench/timeline.py trace.json docs/pipeline.svg
"""

import json
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

WIDTH, MARGIN, ROW = 960, 64, 34
COLOURS = {
    "forward": "#43A047",
    "backward": "#1E88E5",
    "weights": "#4DD0E1",
    "optimizer": "#FB8C00",
    "wait": "#E53935",
}


@dataclass
class Span:
    name: str
    start: float
    end: float


def read_spans(path: Path) -> list[list[Span]]:
    """Those of each rank, by their ends."""
    spans: dict[int, list[Span]] = defaultdict(list)
    begun: dict[int, list[Span]] = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "B":
            begun[event["pid"]].append(Span(event["name"], event["ts"], event["ts"]))
        elif event["ph"] == "E":
            span = begun[event["pid"]].pop()
            spans[event["pid"]].append(Span(span.name, span.start, event["ts"]))
    return [spans[rank] for rank in sorted(spans)]


def draw(ranks: list[list[Span]]) -> str:
    steps = [[span for span in spans if span.name == "step"][-1] for spans in ranks]
    start, end = min(step.start for step in steps), max(step.end for step in steps)
    scale = (WIDTH - MARGIN - 1) / (end - start)
    legend = ROW * (len(ranks) + 1.5)
    parts = [f"<text x='{MARGIN}' y='20'>A step of {(end - start) / 1e6:.3g} s</text>"]
    for rank, spans in enumerate(ranks):
        y = ROW * (rank + 1)
        parts.append(f"<text x='4' y='{y + ROW / 2}'>stage {rank}</text>")
        for span in spans:
            match = re.fullmatch(r"(\w+) (\d+)|(optimizer)", span.name)
            x, width = MARGIN + (span.start - start) * scale, (span.end - span.start) * scale
            if not match or span.start < start or width < 0.5:
                continue
            parts.append(
                f"<rect x='{x:.1f}' y='{y}' width='{width:.1f}' height='{ROW - 8}' stroke='white' "
                f"stroke-width='.5' fill='{COLOURS.get(match[1] or match[3], 'grey')}'/>"
            )
            if match[2] and width > 8:
                parts.append(
                    f"<text x='{x + width / 2 - 3:.1f}' y='{y + ROW / 2}'>{match[2]}</text>"
                )
    for i, (name, colour) in enumerate(COLOURS.items()):
        mark = f"<tspan fill='{colour}'>&#9632;</tspan>"
        parts.append(f"<text x='{MARGIN + 100 * i}' y='{legend}'>{mark} {name}</text>")
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{legend + ROW / 2}' "
        "font-size='12' font-family='sans-serif'>\n"
        "<rect width='100%' height='100%' fill='white'/>\n" + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(draw(read_spans(Path(sys.argv[1]))))
