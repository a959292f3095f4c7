"""What `fit` learns from. It is made once, and does not depend on the net or the optimiser."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..features import Features, Scaler, cheaper_form, survey
from ..features.describe import MAX_SUMMARIES, Describer
from ..features.named import Gaps
from ..features.profile import Profile
from ..features.read import HOMOGENEOUS
from ..features.survey import NotFiniteError, Survey
from ..features.views import subset
from ..files import checksum
from ..selection import Selection
from ..selection.topology import OfEdges, Topology
from ..tasks import Task
from .encoder import Encoder, NodeSet
from .graphs import Graphs
from .split import Split

HALF_PRECISION_ELEMENTS = 2**26  # More means than this are kept in float16.


class Preparation(NamedTuple):
    selection: Selection
    train_slots: int  # More than `k` leaves spare ones, if some are to be dropped.
    scaling: str
    missing: str
    inductive: bool
    pool: float  # The most nodes that consistency training draws from.
    context: bool
    use_labels: bool
    summaries: bool


@dataclass(frozen=True)
class Problem:
    task: Task
    encoder: Encoder
    train: NodeSet  # The labelled nodes, then the pool that consistency training draws from.
    num_labelled: int
    val: NodeSet | None
    origin: Tensor | None  # If `train` is of a subgraph, the ids of its nodes in the whole.
    fingerprint: str | None  # Of all that training reads.


def prepare(
    split: Split,
    how: Preparation,
    device: torch.device,
    encoder: Encoder | None = None,
    with_fingerprint: bool = False,
) -> Problem:
    """`encoder` may be that of an earlier fit."""
    train, val, task, column = split
    graphs, selection = train.graphs, how.selection
    is_cut = how.inductive and len(train.masked) < graphs.x.num_rows
    origin, labelled = (train.masked if is_cut else None), train.nodes
    if origin is None:
        topology = graphs.topology(selection, device)
    else:
        topology = OfEdges(graphs.edges(selection.flow).among(origin), selection, device)
        labelled = torch.searchsorted(origin, labelled)

    x, found, digest = _training_x(graphs, origin, topology, how, encoder, with_fingerprint)
    width = (task.out_channels + 1) * how.use_labels
    encoder = encoder or replace(found, labels=width, is_weighted=topology.is_weighted)

    pool = torch.arange(x.num_rows if how.pool else 0)
    if len(pool) > how.pool:
        pool = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))[
            : int(how.pool)
        ]
    y = train.y.new_full((len(labelled) + len(pool), *train.y.shape[1:]), task.unknown)
    y[: len(labelled)] = train.y

    # One pass serves all nodes that see the same graph.
    is_shared = val.graphs is graphs and not is_cut
    nodes = torch.cat([labelled, pool, val.nodes if is_shared else val.nodes[:0]])
    is_large = len(nodes) * 2 * (encoder.labels + MAX_SUMMARIES) > HALF_PRECISION_ELEMENTS
    dtype = torch.half if is_large and how.scaling != 'none' else torch.float
    labels, keeper = encoder.known_labels(graphs, task, column, origin), None if is_cut else graphs
    both = encoder.node_set(x, topology, nodes, how.train_slots, labels, dtype, keeper)
    train_set, val_set = both.part(slice(len(y)), y), None
    read_in_training = [digest, *_graph_of(topology, both, encoder)] if with_fingerprint else []
    if len(val.nodes) and is_shared:
        val_set = both.part(slice(len(y), None), val.y)
        val_set = replace(val_set, slots=val_set.slots.narrow(selection.k))
    elif len(val.nodes):
        val_x = cheaper_form(encoder.filled(val.graphs.x))
        digest = _survey(val_x, val.graphs, None, with_fingerprint).digest
        topology = val.graphs.topology(selection, device)
        labels = encoder.known_labels(val.graphs, task, column)
        val_set = encoder.node_set(
            val_x, topology, val.nodes, selection.k, labels, dtype, val.graphs
        )
        val_set = replace(val_set, y=val.y)
        read_in_training += [digest, *_graph_of(topology, val_set, encoder)] * with_fingerprint

    fingerprint = None
    if with_fingerprint:
        fingerprint = checksum([read_in_training, labelled, train.y, val.nodes, val.y, task.names])
    return Problem(task, encoder, train_set, len(labelled), val_set, origin, fingerprint)


def prepare_label_free(graphs: Graphs, how: Preparation, device: torch.device) -> None:
    """Fills the memo of `graphs`."""
    topology = graphs.topology(how.selection, device)
    x, encoder, _ = _training_x(graphs, None, topology, how, None, False)
    encoder.node_set(x, topology, torch.arange(0), how.train_slots, None, keeper=graphs)


def _training_x(
    graphs: Graphs,
    origin: Tensor | None,
    topology: Topology,
    how: Preparation,
    encoder: Encoder | None,
    with_digest: bool,
) -> tuple[Features, Encoder, str | None]:
    """`x` in the form that is cheaper to train on, the encoder without its labels, and a hash."""
    if encoder is None and origin is None:
        key = how.scaling, how.missing, how.context, how.summaries, with_digest
        read = partial(_read_training_x, graphs, None, topology, how, None, with_digest)
        return graphs.once((*key, how.selection.flow, how.selection.rank), read)
    return _read_training_x(graphs, origin, topology, how, encoder, with_digest)


def _read_training_x(
    graphs: Graphs,
    origin: Tensor | None,
    topology: Topology,
    how: Preparation,
    encoder: Encoder | None,
    with_digest: bool,
) -> tuple[Features, Encoder, str | None]:
    x = graphs.x if origin is None else subset(graphs.x, origin)
    if encoder is not None:
        x = cheaper_form(encoder.filled(x))
        return x, encoder, _survey(x, graphs, origin, with_digest).digest

    is_table = any('feature_columns' in graph for graph in graphs.graphs) and graphs.inputs.width
    gaps = Gaps.fit(x) if how.missing == 'mean' or (how.missing == 'auto' and is_table) else None
    x = cheaper_form(x if gaps is None else gaps(x))
    columns = _survey(x, graphs, origin, with_digest)
    encoder = Encoder(graphs.inputs, gaps, Scaler.fit(how.scaling, columns))
    if not how.context:
        return x, replace(encoder, profile=Profile.fit(x, encoder.scaler)), columns.digest
    describer = Describer.fit(x, encoder.scaler, topology.neighbors.degree, how.summaries)
    return x, replace(encoder, describer=describer), columns.digest


def _survey(x: Features, graphs: Graphs, origin: Tensor | None, with_digest: bool) -> Survey:
    try:
        return survey(x, with_digest)
    except NotFiniteError as error:
        row = graphs.describe_row(error.row if origin is None else int(origin[error.row]))
        cause = HOMOGENEOUS if 'node_type' in graphs.graphs[0] else ''
        raise ValueError(
            f"'x' has a NaN or infinite value in {row}. missing='mean' fills NaN. {cause}".strip()
        ) from None


def _graph_of(topology: Topology, nodes: NodeSet, encoder: Encoder) -> list[Any]:
    """The exact values that slots and contexts follow from. Sums would differ between devices."""
    if nodes.surroundings is None:
        return [nodes.slots.ids]
    neighbors, labels = topology.neighbors, nodes.surroundings.notes[:, : encoder.labels]
    return [nodes.slots.ids, neighbors.whole, neighbors.degree, labels]
