"""Draws ratios as an SVG bar chart."""

from __future__ import annotations

_COLOURS = {"llamapy": "#2563eb", "llama-cpp-python": "#f59e0b", "xllamacpp": "#10b981"}
_LEFT, _UNIT, _ROW = 150, 260, 20  # pixels


def draw(groups: dict[str, dict[str, float]]) -> str:
    """Draw the chart.

    `groups` has each case's title, and each contender's speed as a share of the bare loop's.
    """
    parts, y = [], 30
    for title, ratios in groups.items():
        parts.append(f'<text x="10" y="{y + 14}" font-weight="bold">{title}</text>')
        for name, ratio in ratios.items():
            y, width = y + _ROW, round(ratio * _UNIT)
            parts.append(f'<text x="20" y="{y + 13}">{name}</text>')
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width}" height="16" fill="{_COLOURS[name]}"/>')
            parts.append(f'<text x="{_LEFT + width - 32}" y="{y + 13}" fill="white">{ratio:.2f}</text>')
        y += _ROW + 8
    line = _LEFT + _UNIT
    width = _LEFT + 20 + round(_UNIT * max(1.3, *(max(ratios.values()) for ratios in groups.values())))
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{line}" y="18" text-anchor="middle">bare llama_decode loop</text>',
        f'<line x1="{line}" x2="{line}" y1="24" y2="{y}" stroke="#666" stroke-dasharray="4"/>',
    ]
    return "\n".join([*start, *parts, "</svg>\n"])
