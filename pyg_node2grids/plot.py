"""Plots of a trained net and of a grid. They need the `plot` extra."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch_geometric.data import Data

from .checks import check_int, is_frame
from .encoding import PLAIN
from .graph import Edges, check_graph, read_graph
from .graph.ids import node_names
from .nn import Net
from .selection import Selection, select_slots
from .transform import Node2GridsTransform, to_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ['plot_attention', 'plot_explanation', 'plot_grid', 'plot_history']

CENTER, FIRST, SECOND, UNUSED = '#d55e00', '#0072b2', '#7fc4ec', '#d0d0d0'
MAX_UNUSED, MAX_FEATURES = 12, 40  # More would not be legible.
NAME_WIDTH = 56  # A column's name is wrapped at this many characters.
BAR_HEIGHT, LINE_HEIGHT = 0.3, 0.17  # A bar, and a line of its name, take this many inches.
LEGEND = {'frameon': False, 'fontsize': 8, 'markerscale': 0.5, 'columnspacing': 0.8}


def plot_attention(model: Net, ax: 'Axes | None' = None) -> 'Figure':
    """Draws the factor `1 + mean of the heads` for each position of the kernel."""
    if model.heads == 0:
        raise ValueError("The net has no attention to plot: it was built with 'heads=0'")
    ax = ax or _subplots(figsize=(6, 3))[1]
    ax.bar(range(model.attention.size(1)), model.attention.mean(0).tolist(), bottom=1, color=FIRST)
    ax.axhline(1, color='black', linewidth=0.8)
    ax.set(xlabel='slot' if model.conv.kernel_size == 1 else 'first slot under the kernel')
    ax.set(ylabel='attention factor')
    ax.locator_params(axis='x', integer=True)
    return ax.figure  # type: ignore[return-value]


def plot_history(history: Sequence[dict[str, float]]) -> 'Figure':
    """Draws the losses and the validation score of `classifier.history`."""
    if len(history) == 0:
        raise ValueError("The history is empty: call 'fit' first")
    columns = {key: [entry[key] for entry in history] for key in history[0]}
    count = 2 if 'val_score' in columns else 1
    figure, (axes,) = _subplots(1, count, figsize=(4 * count, 3), squeeze=False)
    axes[0].plot(columns['epoch'], columns['loss'], color=FIRST, label='training')
    if 'val_score' in columns:
        axes[0].plot(columns['epoch'], columns['val_loss'], color=CENTER, label='validation')
        axes[1].plot(columns['epoch'], columns['val_score'], color=CENTER)
        axes[1].set(xlabel='epoch', ylabel='validation score')
    axes[0].set(xlabel='epoch', ylabel='loss')
    axes[0].legend(frameon=False)
    return figure


def plot_explanation(explanation: Any, top: int = 10) -> 'Figure':
    """Draws the `top` nodes, features and columns of :meth:`explain`, by their effect.

    Given a frame from :meth:`reasons`, it draws the columns. For several nodes, each bar is the
    mean size of a column's effect.
    """
    if is_frame(explanation):
        num_nodes = explanation.index.nunique()
        by_row = explanation.effect if num_nodes == 1 else explanation.effect.abs()
        blocks = (by_row.groupby(explanation.column.array).sum() / num_nodes).to_dict()
        label = 'effect' if num_nodes == 1 else 'mean size of the effect'
    else:
        blocks = getattr(explanation, 'block_effects', {})
        label = f'effect on {explanation.target_name}'
    has_nodes = 'node_mask' in explanation
    has_blocks = not has_nodes or not blocks.keys() <= set(PLAIN)
    count = (2 if has_nodes else 0) + (1 if has_blocks else 0)
    effects = torch.tensor(list(blocks.values()))
    shown = _strongest(effects, check_int('top', top, 1))
    names = [textwrap.fill(list(blocks)[i], NAME_WIDTH) for i in shown.tolist()]
    lines = max((name.count('\n') + 1 for name in names), default=1)
    size = max(4.5 * count, 7), 1.2 + top * max(BAR_HEIGHT, LINE_HEIGHT * lines)
    figure, (axes,) = _subplots(1, count, figsize=size, squeeze=False)
    if has_nodes:
        _draw_nodes_and_features(explanation, top, *axes[:2])
    if has_blocks:
        axes[-1].barh(range(len(shown)), effects[shown].numpy(), color=FIRST)
        axes[-1].set_yticks(range(len(shown)), names, fontsize=8, parse_math=False)
    for ax in axes:
        ax.axvline(0, color='black', linewidth=0.8)
        ax.set(xlabel=label)
        ax.invert_yaxis()
    return figure


def _draw_nodes_and_features(explanation: Any, top: int, left: 'Axes', right: 'Axes') -> None:
    """Draws the `top` nodes of an explanation on `left`, and its `top` features on `right`."""
    mask = explanation.node_mask.cpu()
    labels = explanation.label_mask.cpu()
    effects = mask.sum(1)
    node = int(explanation.index)

    nodes = _strongest(effects + labels, top)
    ids = node_names(explanation, nodes) if 'node_names' in explanation else nodes.tolist()
    pairs = zip(ids, nodes, strict=True)
    names = [f'{name} (itself)' if u == node else str(name) for name, u in pairs]
    places = np.arange(len(nodes))
    left.barh(places - 0.2, effects[nodes].numpy(), 0.4, color=FIRST, label='its features')
    left.barh(places + 0.2, labels[nodes].numpy(), 0.4, color=CENTER, label='its label')
    left.set_yticks(places, names)
    left.legend(frameon=False)

    columns = _strongest(mask.sum(0), top)
    right.barh(range(len(columns)), mask.sum(0)[columns].numpy(), color=FIRST)
    right.set_yticks(range(len(columns)), [explanation.feature_names[i] for i in columns.tolist()])
    left.set(title='Nodes')
    right.set(title='Features')


def _strongest(effects: torch.Tensor, count: int) -> torch.Tensor:
    """Returns the positions of up to `count` nonzero effects, the largest in size first."""
    sizes, order = effects.abs().topk(min(count, len(effects)))
    return order[sizes > 0]


def plot_grid(data: Data, node: int, transform: Node2GridsTransform | None = None) -> 'Figure':
    """Draws the neighbourhood of `node` beside the grid that `transform` makes of it."""
    transform = transform or Node2GridsTransform()
    k, theta, rank = transform.k, transform.theta, transform.rank
    graph = read_graph(check_graph(data))
    node = check_int('node', node, 0, graph.num_nodes - 1)
    edges = graph.edges(transform.flow).ranked_by(rank).to(torch.device('cpu'))
    selection = Selection(k, transform.second_hop, rank=rank)
    row = select_slots(edges, selection, torch.tensor([node])).ids
    grid = to_grid(data.x, row, theta, nodes=[node], fill=transform.fill)[0].detach().float().cpu()
    slots = [u for u in row[0].tolist() if u >= 0]

    figure, (left, right) = _subplots(1, 2, figsize=(10, 4.2), width_ratios=(1, 1.25))
    first = _draw_neighborhood(left, edges, node, slots)
    shown = grid.abs().sum(0).argsort(descending=True, stable=True)[:MAX_FEATURES].sort().values
    right.imshow(grid[:, shown].numpy(), cmap='Greys', aspect='auto', interpolation='nearest')
    names = [f'node {u}' for u in slots] + ['empty'] * (k - len(slots))
    right.set_yticks(range(k), [f'{name}  [{j}]' for j, name in enumerate(names)], fontsize=8)
    for j, label in enumerate(right.get_yticklabels()):
        label.set_color('grey' if j >= len(slots) else FIRST if slots[j] in first else '#3d94c9')
    right.set(xticks=[], title=f'Its grid: k = {k}, theta = {theta}')
    selected = f'the {len(shown)} strongest of {grid.size(1):,} features'
    right.set_xlabel(selected if len(shown) < grid.size(1) else 'features')
    return figure


def _draw_neighborhood(ax: Any, edges: Edges, node: int, slots: list[int]) -> list[int]:
    """Draws two rings around `node`, and returns its first-hop slots."""

    def neighbors_of(v: int) -> set[int]:
        return set(edges.source[edges.target == v].tolist()) - {v}

    near = neighbors_of(node)
    chosen = set(slots)
    first = [u for u in slots if u in near]
    reach = {u: neighbors_of(u) - near - {node} for u in first}
    spare = sorted(near - chosen)[:MAX_UNUSED]
    outer = chosen - near
    far = sorted(outer - set().union(*reach.values()))  # A walk can reach past two hops.
    outer |= set(sorted(set().union(*reach.values()) - chosen)[: MAX_UNUSED - len(spare)])

    # Each neighbour gets an arc of the outer ring for the nodes first reached through it.
    arcs: dict[int, list[int]] = {}
    for u in first + spare:
        arcs[u] = sorted(reach.get(u, set()) & outer)
        outer -= set(arcs[u])
    step = 2 * math.pi / max(sum(max(len(arc), 1) for arc in arcs.values()), 1)
    place = {node: (0.0, 0.0)}
    arc_start = 0.0
    for i, u in enumerate(far):
        place[u] = (2.8 * math.cos(0.4 * i), 2.8 * math.sin(0.4 * i))
    for u, arc in arcs.items():
        angle = arc_start + step * max(len(arc) - 1, 0) / 2
        place[u] = (math.cos(angle), math.sin(angle))
        for i, w in enumerate(arc):
            place[w] = (2 * math.cos(arc_start + i * step), 2 * math.sin(arc_start + i * step))
        arc_start += step * max(len(arc), 1)
        for a, b in [(node, u), *((u, w) for w in arc)]:
            ax.plot(*zip(place[a], place[b], strict=True), color='#aaaaaa', linewidth=1, zorder=1)

    groups = (
        ('centre', CENTER, [node]),
        ('first hop', FIRST, first),
        ('beyond' if far else 'second hop', SECOND, [u for u in slots if u not in near]),
        ('not selected', UNUSED, [u for u in place if u != node and u not in chosen]),
    )
    for name, color, members in groups:
        if members:
            ax.scatter(*zip(*map(place.get, members), strict=True), s=260, c=color, label=name)
    for j, u in enumerate(slots):
        color = 'white' if u in near else 'black'
        ax.text(*place[u], str(j), ha='center', va='center', fontsize=8, color=color)
    ax.set(aspect='equal', title=f'Node {node}: its neighbours, numbered by slot')
    ax.margins(0.08)
    ax.axis('off')
    ax.legend(loc='upper center', bbox_to_anchor=(0.5, 0), ncols=4, **LEGEND)
    return first


def _subplots(*args: Any, **kwargs: Any) -> Any:
    """Calls `pyplot.subplots`. matplotlib is optional, so it is imported only here."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need the 'plot' extra: 'pip install matplotlib'") from error
    return pyplot.subplots(*args, layout='constrained', **kwargs)
