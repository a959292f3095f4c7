"""Columns that a user can read, in the user's units: the means of features and labels in a place.

A *place* is where a node reads others: itself, its neighbours, or the end of a path of relations.
It is a sparse `[n, N]` matrix, whose rows hold the weights of a mean.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..features import Columns, Features, RawFeatures, ScaledFeatures, subset
from ..graph import Edges
from ..tasks import Classes, MultiLabel, Regression, Task
from .blocks import Block

CHUNK_ELEMENTS = 2**22
Place = Any


@dataclass(frozen=True)
class Gradients:
    """Of `n` grids, on the CPU.

    Attributes:
        rows: `[n, 1 + k, f]`, the scaled features of the centres and the slots.
        on_rows, on_blocks: The mean gradients along the way.
        of_rows, of_blocks: The effects: the mean of the gradient times how far the value moves.
    """

    rows: Tensor
    blocks: dict[str, Block]
    on_rows: Tensor
    on_blocks: dict[str, Block]
    of_rows: Tensor
    of_blocks: dict[str, Block]

    def effects(self, name: str) -> Tensor:
        """`[n, rows, labels + columns]`, of one block."""
        return self.of_blocks[name].values


class Named(NamedTuple):
    """Some columns of `n` nodes. The effects of equal names add up."""

    names: list[str]
    values: Any  # [n, columns], with NaN for none.
    effects: Any  # [n, columns]


def without_value(name: str, effects: Tensor) -> Named:
    return Named([name], np.full((len(effects), 1), np.nan), effects.sum(1, keepdim=True))


def place_of(
    rows: Tensor, ends: Tensor, shape: tuple[int, int], weight: Tensor | None = None
) -> Place:
    from scipy import sparse
    from sklearn.preprocessing import normalize

    values = np.ones(len(rows)) if weight is None else weight.cpu().double().numpy()
    matrix = sparse.csr_matrix((values, (rows.cpu().numpy(), ends.cpu().numpy())), shape)
    if weight is None:
        matrix.data[:] = 1  # An edge that stands twice counts once.
    return normalize(matrix, 'l1') if min(shape) > 0 else matrix


def own_place(nodes: Tensor, num_nodes: int) -> Place:
    """Returns the place in which each of `nodes` reads only itself."""
    return place_of(torch.arange(len(nodes)), nodes, (len(nodes), num_nodes))


def step_of(edges: Edges, num_targets: int, num_sources: int) -> Place:
    """From each node to its neighbours."""
    return place_of(edges.target, edges.source, (num_targets, num_sources), edges.weight)


def _mean(place: Place, x: Features, first_token: int | None = None) -> ndarray:
    """`[n, f]`, over the values that are known. From `first_token` on, any but 0 counts as 1."""
    total, known = np.zeros((2, place.shape[0], x.width))
    ids = np.unique(place.indices)
    place = place[:, ids].tocsc()
    for part, rows in subset(x, torch.from_numpy(ids).long()).split(
        max(CHUNK_ELEMENTS // x.width, 1)
    ):
        values = rows.dense().detach().cpu().double().numpy().copy()
        if first_token is not None:
            values[:, first_token:] = values[:, first_token:] > 0
        total += place[:, part] @ np.nan_to_num(values)
        known += place[:, part] @ ~np.isnan(values)
    return total / np.where(known > 0, known, np.nan)


def of_counts(name: str, place: Place, step: Place, effects: Tensor) -> Named:
    """The mean number of links that the nodes of `place` have in `step`."""
    return Named([name], place @ np.diff(step.indptr)[:, None].astype(float), effects[:, None])


def of_features(
    name: str, columns: Columns, table: RawFeatures, place: Place, effects: Tensor
) -> Named:
    """From the `[n, f]` effects of the scaled features. `name` has a gap for each one's."""
    plain = Columns(columns.schema)
    if not columns.schema.has_features:
        return Named([], np.zeros((len(effects), 0)), effects[:, :0])
    values = _mean(place, plain.features(table, may_convert=False), plain.narrow(table).width)
    joined = effects.new_zeros(values.shape).index_add_(1, columns.origins(), effects)
    for at in _categories(columns):  # The category that a node has gets the effect of all.
        has = torch.from_numpy(values[:, at] == 1)
        merged = has * joined[:, at].sum(1, keepdim=True)
        joined[:, at] = merged.where(has.sum(1, keepdim=True) == 1, joined[:, at])
    before, _, after = name.partition('{}')
    return Named([before + each + after for each in plain.names()], values, joined)


def _categories(columns: Columns) -> list[list[int]]:
    """For each column of categories, the places of its features among those of the schema."""
    found = defaultdict(list)
    for i, (name, column) in enumerate(columns.schema.values().items()):
        if name != column:
            found[column].append(i)
    start = max(len(columns.schema.values()), 1)
    for each in columns.schema.vocabularies:
        if each.kind.endswith('category'):
            found[each.column] = list(range(start, start + len(each.tokens)))
        start += len(each.tokens)
    return list(found.values())


def through_basis(columns: Columns, table: RawFeatures, place: Place, gradients: Tensor) -> Tensor:
    """`[n, f]`: the effects of the features in the mean components, which are linear in them."""
    assert columns.basis is not None
    scaled = ScaledFeatures(columns.features(table, may_convert=False), columns.scaler)
    return (
        gradients
        @ columns.basis.float()
        * torch.from_numpy(_mean(place, scaled)).nan_to_num().float()
    )


def of_labels(where: str, task: Task, block: Tensor, effects: Tensor) -> Named:
    """`block` has the mean known label less the typical one, and the log count, `[n, c + 1]`."""
    count = block[:, -1:].expm1()
    means = (block[:, :-1] + task.typical_input()).where(count > 0, torch.nan)
    means = (means + 1) / 2 if isinstance(task, MultiLabel) else task.decode(means)
    outputs = task.names or range(task.out_channels)
    names = [f'share of label={output} {where}' for output in outputs]
    if isinstance(task, Regression):
        names = [f'mean {output if task.names else "label"} {where}' for output in outputs]
    if isinstance(task, Classes) and task.out_channels == 2:  # One tells the other.
        names, means = [names[1]] * 2, means[:, [1, 1]]
    return Named(
        [*names, f'number of known labels {where}'], torch.cat([means, count], dim=1), effects
    )
