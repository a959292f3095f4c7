"""Draws test scores against seconds or labels, for `--chart FILE` of `suite.py`."""

import math
from pathlib import Path

from matplotlib import pyplot
from matplotlib.ticker import NullFormatter, ScalarFormatter

OURS, PEER = '#0072b2', '#d55e00'
STYLES = ((OURS, 'o'), (PEER, 's'), ('#999999', 'v'), ('#009e73', '^'), ('#cc79a7', 'D'))
PANELS_A_ROW = 3


def draw(points: dict[str, tuple[float, float]], ours: list[str], title: str, path: Path) -> None:
    """`points` has the seconds and the score of each method."""
    figure, ax = pyplot.subplots(figsize=(7, 4), layout='constrained')
    for name, (seconds, score) in points.items():
        is_ours = name in ours
        color = OURS if is_ours else PEER
        ax.scatter(seconds, score, color=color, marker='o' if is_ours else 's')
        weight = 'bold' if name == 'default' else 'normal'
        is_crowded = any(
            1 < other / seconds < 2 and abs(level - score) < 1 for other, level in points.values()
        )
        offset, side = ((-6, -3), 'right') if is_crowded else ((6, -3), 'left')
        options = {'textcoords': 'offset points', 'ha': side, 'fontsize': 9}
        ax.annotate(name, (seconds, score), offset, color=color, weight=weight, **options)
    ax.set(xscale='log', title=title, ylabel='mean test score, in percent')
    ax.set_xlabel('seconds to fit and predict all graphs, preparation included')
    ax.set_xticks([t for t in (1, 3, 10, 30, 100, 300, 1000, 3000) if t > ax.get_xlim()[0] / 2])
    ax.xaxis.set_major_formatter(ScalarFormatter())
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.margins(0.18, 0.12)
    ax.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def draw_curves(curves: dict[str, dict[str, list[float]]], labels: list[int], path: Path) -> None:
    """`curves` has, for each panel's title and each method, a score for each number of `labels`."""
    num_rows = math.ceil(len(curves) / PANELS_A_ROW)
    figure = pyplot.figure(figsize=(8, 0.8 + 2.2 * num_rows), layout='constrained')
    for i, (title, panel) in enumerate(curves.items(), 1):
        ax = figure.add_subplot(num_rows, PANELS_A_ROW, i)
        for (method, scores), (color, marker) in zip(panel.items(), STYLES, strict=False):
            weight = {'linewidth': 2.4, 'zorder': 3} if method == 'default' else {'linewidth': 1.2}
            ax.plot(
                labels, scores, color=color, marker=marker, markersize=4, label=method, **weight
            )
        ax.set_title(title, fontsize=10, weight='bold' if i == 1 else 'normal')
        ax.set_xscale('log')
        ax.set_xticks(labels, labels)
        ax.minorticks_off()
        ax.grid(alpha=0.3)
    figure.legend(handles=ax.lines, loc='outside upper center', ncols=len(ax.lines), frameon=False)
    figure.supxlabel('training labels a class', fontsize=10)
    figure.supylabel('test score, in percent', fontsize=10)
    figure.savefig(path, dpi=110)
