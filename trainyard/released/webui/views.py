from collections.abc import Mapping

import numpy as np

from webui.views import text

_COLOURS = ("#ea580c", "#2563eb", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 300, 140, 62, 18


def curves(by_run: Mapping[str, Mapping[str, np.ndarray]]) -> str:
    """A chart for each metric of any of the runs."""
    colours = dict(zip(by_run, _COLOURS, strict=False))
    names = dict.fromkeys(name for series in by_run.values() for name in series)
    charts = (
        _chart(name, {colours[run]: series[name] for run, series in by_run.items() if name in series})
        for name in sorted(
            names, key=lambda name: (name not in ("loss", "eval_loss"), not name.startswith("eval_") or "loss" in name)
        )
    )
    legend = "".join(f'<span style="color:{colour}">● {text(run)}</span>' for run, colour in colours.items())
    return f"<div class='summary'>{legend * (len(by_run) > 1)}</div><div class='charts'>{''.join(charts)}</div>"


def _short(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _chart(name: str, lines: Mapping[str, np.ndarray]) -> str:
    points = np.concatenate([*lines.values()])
    low, high = points.min(0), points.max(0)
    corner, size = np.array([_LEFT + 4, _HEIGHT - _BOTTOM - 4]), np.array([_WIDTH - _LEFT - 8, _BOTTOM + 10 - _HEIGHT])
    shapes = [f'<path d="M{_LEFT} 0V{_HEIGHT - _BOTTOM}H{_WIDTH}" class="axis"/>']
    for colour, line in lines.items():
        drawn = corner + size * np.divide(line - low, high - low, out=np.full(line.shape, 0.5), where=high > low)
        shapes.append(f'<polyline stroke="{colour}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in drawn)}"/>')
        shapes += (
            f'<circle fill="{colour}" r="2.5" cx="{x:.1f}" cy="{y:.1f}"/>'
            for x, y in (drawn if len(drawn) < 20 else drawn[-1:])
        )
    labels = (
        (_LEFT - 4, 11, "end", f"{_short(high[1])}"),
        (_LEFT - 4, _HEIGHT - _BOTTOM, "end", f"{_short(low[1])}"),
        (_LEFT, _HEIGHT - 4, "start", f"{low[0]:.0f}"),
        (_WIDTH, _HEIGHT - 4, "end", f"{high[0]:.0f}"),
    )
    shapes += (f'<text x="{x}" y="{y}" text-anchor="{anchor}">{label}</text>' for x, y, anchor, label in labels)
    latest = " ".join(f'<b style="color:{colour}">{_short(line[-1, 1])}</b>' for colour, line in lines.items())
    return (
        f'<figure data-metric="{text(name)}"><figcaption>{text(name)} {latest}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(name)}">{"".join(shapes)}</svg></figure>'
    )
