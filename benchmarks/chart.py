"""Draws the cost of one command under each sandbox, as SVG."""

import math
from collections.abc import Mapping
from html import escape

_LABELS, _BARS, _ROW, _TOP = 210, 400, 30, 44


def draw(seconds: Mapping[str, float], baseline: str, ours: str) -> str:
    """On a log scale, as the slowest takes hundreds of times as long as the fastest."""
    ratios = {name: value / seconds[baseline] for name, value in seconds.items()}
    decades = math.log10(max(ratios.values())) + 0.3
    rows = []
    for row, name in enumerate(sorted(ratios, key=ratios.__getitem__)):
        y, width = _TOP + row * _ROW, (math.log10(ratios[name]) + 0.3) / decades * _BARS
        colour = "#1a7f37" if name == ours else "#8c959f"
        value = f"{ratios[name]:.3g}× ({seconds[name] * 1000:.3g} ms)"
        rows += [
            f'<text x="{_LABELS - 10}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{_LABELS + width + 8:.0f}" y="{y + 15}">{value}</text>',
        ]
    size = f'width="{_LABELS + _BARS + 140}" height="{_TOP + len(ratios) * _ROW + 6}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="12" y="24" font-weight="bold">Median time of bash -c true (log scale)</text>',
            *rows,
            "</svg>\n",
        ]
    )
