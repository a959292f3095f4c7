"""Turns the effects of a net's inputs into effects of columns that a user can read.

An *effect* is an attribution by integrated gradients, as `estimators/gradients.py` computes it. The
columns are means of features and of labels, in the user's units, over a *place*.

A place is where a node reads others: itself, its neighbours, or the end of a metapath. It is a
SciPy CSR matrix of shape `[n, N]`, whose rows hold the weights of a mean.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..features import Columns, Features, RawFeatures, ScaledFeatures, subset
from ..features.tokens import Vocabulary
from ..graph import Edges
from ..tasks import Classes, MultiLabel, Regression, Task
from .blocks import Block

CHUNK_ELEMENTS = 2**22
Place = Any


@dataclass(frozen=True)
class Gradients:
    """The inputs of `n` grids with their integrated gradients, on the CPU.

    Attributes:
        rows: The scaled features of the centres and the slots, of shape `[n, 1 + k, f]`.
        blocks: The values of the blocks.
        on_rows, on_blocks: The mean gradients on the path from the baseline, in the same shapes.
        of_rows, of_blocks: The effects, which are the means of the gradient times the value's
            distance from its baseline.
    """

    rows: Tensor
    blocks: dict[str, Block]
    on_rows: Tensor
    on_blocks: dict[str, Block]
    of_rows: Tensor
    of_blocks: dict[str, Block]

    def effects(self, name: str) -> Tensor:
        """Returns the effects of the block `name`, of shape `[n, rows, labels + columns]`."""
        return self.of_blocks[name].values


class Named(NamedTuple):
    """Some named columns of `n` nodes, with their effects. The effects of equal names add up."""

    names: list[str]
    values: Any  # [n, columns], with NaN for none.
    effects: Any  # [n, columns]


def without_value(name: str, effects: Tensor) -> Named:
    """Returns one column that has no value, and whose effect is the sum of the `[n, d]` effects."""
    return Named([name], np.full((len(effects), 1), np.nan), effects.sum(1, keepdim=True))


def own_place(nodes: Tensor, num_nodes: int) -> Place:
    """Returns the place in which each of `nodes` reads only itself."""
    return step_of(Edges(nodes, torch.arange(len(nodes)), len(nodes)), len(nodes), num_nodes)


def step_of(edges: Edges, num_targets: int, num_sources: int) -> Place:
    """Returns the place in which each target of `edges` reads its neighbours."""
    from scipy import sparse
    from sklearn.preprocessing import normalize

    rows, ends = edges.target.cpu().numpy(), edges.source.cpu().numpy()
    values = np.ones(len(rows)) if edges.weight is None else edges.weight.cpu().double().numpy()
    matrix = sparse.csr_matrix((values, (rows, ends)), (num_targets, num_sources))
    if edges.weight is None:
        matrix.data[:] = 1  # An edge that stands twice counts once.
    return normalize(matrix, 'l1') if min(matrix.shape) > 0 else matrix


def _mean(place: Place, x: Features, first_token: int | None = None) -> ndarray:
    """Returns the means of the known values of `x` over `place`, of shape `[n, f]`.

    From the column `first_token` on, a positive value counts as 1, so a token's mean is the share
    of the nodes that have it.
    """
    total, known = np.zeros((2, place.shape[0], x.width))
    ids = np.unique(place.indices)
    place = place[:, ids].tocsc()
    chunk_size = max(CHUNK_ELEMENTS // x.width, 1)
    for part, rows in subset(x, torch.from_numpy(ids).long()).split(chunk_size):
        values = rows.dense().detach().cpu().double().numpy().copy()
        if first_token is not None:
            values[:, first_token:] = values[:, first_token:] > 0
        total += place[:, part] @ np.nan_to_num(values)
        known += place[:, part] @ ~np.isnan(values)
    return total / np.where(known > 0, known, np.nan)


def of_counts(name: str, place: Place, step: Place, effects: Tensor) -> Named:
    """Returns a column with the mean number of links that the nodes of `place` have in `step`."""
    return Named([name], place @ np.diff(step.indptr)[:, None].astype(float), effects[:, None])


def of_features(
    template: str, columns: Columns, raw: RawFeatures, place: Place, effects: Tensor
) -> Named:
    """Returns a column for each of the user's features, with its mean over `place`.

    Args:
        template: The name of each column, with `{}` in place of the feature's name.
        effects: The effects of the scaled features, of shape `[n, f]`. That of a derived feature,
            such as a flag for a gap, is added to the effect of the feature that it comes from.
    """
    if not columns.schema.has_features:
        return Named([], np.zeros((len(effects), 0)), effects[:, :0])
    plain = Columns(columns.schema)
    values = _mean(place, plain.features(raw, may_convert=False), plain.narrow(raw).width)
    joined = effects.new_zeros(values.shape).index_add_(1, columns.origins(), effects)
    for at in _categories(columns):  # The category that a node has gets the effects of all.
        has = torch.from_numpy(values[:, at] == 1)
        merged = has * joined[:, at].sum(1, keepdim=True)
        joined[:, at] = merged.where(has.sum(1, keepdim=True) == 1, joined[:, at])
    names = plain.names()
    for column, words in _words(columns).items():  # The absent words share one column's effect.
        is_absent = torch.from_numpy(values[:, words] == 0)
        lacking = (joined[:, words] * is_absent).sum(1, keepdim=True)
        joined[:, words] *= ~is_absent
        names.append(f'words that {column} lacks')
        values = np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)
        joined = torch.cat([joined, lacking], dim=1)
    before, _, after = template.partition('{}')
    return Named([before + name + after for name in names], values, joined)


def _token_places(columns: Columns) -> Iterator[tuple[Vocabulary, slice]]:
    """Yields each vocabulary, with the positions of its tokens among the user's features."""
    start = max(len(columns.schema.values()), 1)
    for vocabulary in columns.schema.vocabularies:
        yield vocabulary, slice(start, start + len(vocabulary.tokens))
        start += len(vocabulary.tokens)


def _words(columns: Columns) -> dict[str, slice]:
    """Returns the positions of the words or the tags of each column that has some."""
    places = _token_places(columns)
    return {each.column: at for each, at in places if not each.kind.endswith('category')}


def _categories(columns: Columns) -> list[list[int]]:
    """Returns the positions in the schema of the one-hot features of each categorical column."""
    positions = defaultdict(list)
    for i, (name, column) in enumerate(columns.schema.values().items()):
        if name != column:
            positions[column].append(i)
    for vocabulary, at in _token_places(columns):
        if vocabulary.kind.endswith('category'):
            positions[vocabulary.column] = list(range(at.start, at.stop))
    return list(positions.values())


def through_basis(columns: Columns, raw: RawFeatures, place: Place, gradients: Tensor) -> Tensor:
    """Returns the `[n, f]` effects of the features, from the gradients on their mean components.

    The components are linear in the features, so this is the chain rule.
    """
    assert columns.basis is not None
    scaled = ScaledFeatures(columns.features(raw, may_convert=False), columns.scaler)
    means = torch.from_numpy(_mean(place, scaled)).nan_to_num().float()
    return gradients @ columns.basis.float() * means


def of_labels(where: str, task: Task, block: Tensor, effects: Tensor) -> Named:
    """Returns columns with the mean and the number of the known labels in a place.

    Args:
        where: The end of each column's name, such as 'among neighbours'.
        block: The mean known label less the typical one, and the log count, as `[n, c + 1]`.
        effects: The effects of those values, in the same shape.
    """
    count = block[:, -1:].expm1()
    means = (block[:, :-1] + task.typical_input()).where(count > 0, torch.nan)
    means = (means + 1) / 2 if isinstance(task, MultiLabel) else task.decode(means)
    outputs = task.names or range(task.out_channels)
    names = [f'share of label={output} {where}' for output in outputs]
    if isinstance(task, Regression):
        names = [f'mean {output if task.names else "label"} {where}' for output in outputs]
    if isinstance(task, Classes) and task.out_channels == 2:  # One share implies the other.
        names, means = [names[1]] * 2, means[:, [1, 1]]
    names.append(f'number of known labels {where}')
    return Named(names, torch.cat([means, count], dim=1), effects)
