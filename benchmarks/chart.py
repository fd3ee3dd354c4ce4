"""Draw the README's chart from a run's JSON: `python -m benchmarks.chart run.json > docs/speed.svg`."""

import html
import json
import math
import sys
from pathlib import Path

from benchmarks.contenders import GROUPS

ROW, LEFT, WIDTH, LOWEST, HIGHEST = 18, 200, 420, 0.125, 8
GREY, FASTER, SLOWER = "#888", "#2a9d8f", "#e76f51"  # legible on light and dark pages


def place(ratio):
    return LEFT + WIDTH * math.log(min(max(ratio, LOWEST), HIGHEST) / LOWEST) / math.log(HIGHEST / LOWEST)


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'


def chart(results):
    parts, y = [text(0, 14, "PyTorch eager's time over autodiff's, per value and gradient, with no jit")], 30
    for group, workloads in GROUPS.items():
        names = [workload.__name__ for workload in workloads if workload.__name__ in results]
        parts += [text(0, y + 12, group)] if names else []
        for name in names:
            ratio = results[name]["torch"]["steady"] / results[name]["autodiff"]["steady"]
            start, end = sorted([place(1), place(ratio)])
            colour = FASTER if ratio >= 1 else SLOWER
            parts.append(
                f'<rect x="{start:.0f}" y="{y + 2}" width="{end - start + 1:.0f}" height="13" fill="{colour}"/>'
            )
            parts += [text(LEFT - 8, y + 12, name, "end"), text(end + 6, y + 12, f"{ratio:.1f}x")]
            y += ROW
        y += 8 * bool(names)
    parts.append(f'<path d="M{place(1):.0f} 26V{y}" stroke="{GREY}"/>')
    parts += [text(place(tick), y + 14, f"{tick:g}x", "middle") for tick in (0.125, 0.25, 0.5, 1, 2, 4, 8)]
    size = f'width="{LEFT + WIDTH + 50}" height="{y + 22}"'
    style = f'font-family="sans-serif" font-size="12" fill="{GREY}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())["results"]))
