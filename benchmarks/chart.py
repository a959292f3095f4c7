"""Draws test score against seconds. `suite.py --chart FILE` calls it."""

from pathlib import Path

from matplotlib import pyplot
from matplotlib.ticker import NullFormatter, ScalarFormatter

OURS, PEER = '#0072b2', '#d55e00'


def draw(points: dict[str, tuple[float, float]], ours: list[str], title: str, path: Path) -> None:
    """`points` has the seconds and the score of each method."""
    figure, ax = pyplot.subplots(figsize=(7, 4), layout='constrained')
    for name, (seconds, score) in points.items():
        is_ours = name in ours
        color = OURS if is_ours else PEER
        ax.scatter(seconds, score, color=color, marker='o' if is_ours else 's')
        weight = 'bold' if name == 'default' else 'normal'
        options = {'textcoords': 'offset points', 'ha': 'center', 'fontsize': 9}
        is_crowded = any(
            1 < other / seconds < 2 and abs(level - score) < 0.5 for other, level in points.values()
        )
        offset = (-38, -3) if is_crowded else (0, 6)  # To its left, or above it.
        ax.annotate(name, (seconds, score), offset, color=color, weight=weight, **options)
    ax.set(xscale='log', title=title, ylabel='mean test score, in percent')
    ax.set_xlabel('seconds to fit and predict all graphs, preparation included')
    ax.set_xticks([t for t in (10, 30, 100, 300, 1000, 3000) if t > ax.get_xlim()[0] / 2])
    ax.xaxis.set_major_formatter(ScalarFormatter())
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.margins(0.12)
    ax.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
