"""Prepares one run of `fit`: it reads the graph, encodes it once, and fits the linear members."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .. import files
from ..checks import warn
from ..compat.formats import is_same_data
from ..encoding import GridEncoder
from ..encoding.registry import choose_sources
from ..graph import Graph, Split, read_graph, read_split
from ..graph.graph import read_later_graph
from ..graph.trained import Trained
from ..tasks import Labels, Task
from ..training.group import Group
from ..training.linear import fit_linear, rules
from ..training.step import Examples
from ..typing import Graphs
from .blend import LINEAR, Weights
from .homophily import edges_look_random
from .model import Checkpoint, Model
from .presets import Call
from .recipes import choose, continued, without_edges
from .run import Run
from .settings import Settings

Plan = tuple[list[Settings], Weights]

MAX_POOL = 2**15  # Blocks or a walk for every node would cost more than training does.


def prepare(
    call: Call,
    split: Split,
    device: torch.device,
    group: Group,
    start: Model | None = None,
    checkpoint: Checkpoint | None = None,
    writes_checkpoints: bool = False,
    progress: bool = False,
    plan: Plan | None = None,
    work_dir: files.PathLike | None = None,
) -> Run:
    """Chooses the settings, fits the encoder, and returns a run with the encoded examples.

    Args:
        start: The model of a warm start.
        checkpoint: A run to resume. It takes precedence over `start`.
        writes_checkpoints: Whether the run will write any. They need a hash of the data.
        plan: The nets and the weights that a run on held-out labels has chosen.
    """
    saved = None if checkpoint is None else checkpoint.model
    fitted = saved or start

    def encoded_run() -> Run:
        recipes, weights = _recipes(call, split, start, checkpoint, plan)
        lead = recipes[0]
        lead.class_weights(split.task)  # This raises its error before any long work.
        encoder = _encoder(lead, split, device, fitted, work_dir)
        needs_fingerprint = writes_checkpoints or group.size > 1
        train, val, fingerprint = _encode(split, recipes, encoder, needs_fingerprint, progress)
        if split.train.graph.times is not None:
            earlier = None if fitted is None else fitted.encoder.trained
            delay = encoder.settings.label_delay if fitted is None else None
            encoder.trained = Trained.of(split.train, delay).after(earlier)

        may_add = fitted is None and plan is None and lead.try_without_edges
        if may_add and val is not None and edges_look_random(train.grids, val.grids):
            recipes = [*recipes, without_edges(recipes)]
        warm = [] if start is None else start.members
        run = Run(call, recipes, encoder, train, val, fingerprint, device, group, warm, {}, weights)
        if checkpoint is not None and saved is not None:
            if not is_same_data(checkpoint.training['data'], run, split):
                raise checkpoint.refusal('data')
            run.resume(checkpoint.training, saved)
        return run

    run = group.on_all(encoded_run)
    if group.size > 1:
        group.check_same(run.signature())

    # The ranks are now known to have the same examples, so they can divide the linear members.
    lead = run.recipes[0]
    if lead.linear and lead.net != 'paper':
        narrow = run.train._replace(grids=run.train.grids.narrow(lead.k))  # Without spare slots.
        channels, class_weight = run.encoder.channels, lead.class_weights(split.task)
        stack = fit_linear(narrow, run.val, channels, split.task, class_weight, group)
        run.linear = {LINEAR: stack} | rules(channels)
    return run


def _recipes(
    call: Call, split: Split, start: Model | None, checkpoint: Checkpoint | None, plan: Plan | None
) -> tuple[list[Settings], Weights | None]:
    """Returns the settings of each net, and the members' weights if an earlier run has any."""
    weights = None
    if start is not None:
        recipes = [continued(member.settings, call.overrides) for member in start.members]
        weights = None if start.mix is None else start.mix.weights
    elif plan is not None:
        recipes, weights = plan
    else:
        recipes = choose(call, split, is_new=checkpoint is None)
    if checkpoint is not None:
        recipes = checkpoint.recipes(call.stored(), recipes)
    return recipes, weights


def _encoder(
    lead: Settings,
    split: Split,
    device: torch.device,
    fitted: Model | None,
    work_dir: files.PathLike | None,
) -> GridEncoder:
    """Returns an encoder for `lead`, which has all that the one of a `fitted` model has learned."""
    graph = split.train.graph
    if work_dir is not None and (graph.node_type, graph.time_attr) != (None, None):
        raise ValueError("Graphs with types or times stay in memory, so leave out 'work_dir'")
    encoder = lead.new_encoder(device)
    encoder.work_dir = work_dir
    if fitted is not None:
        kept = fitted.encoder.settings
        encoder.settings = replace(
            encoder.settings, node_type=kept.node_type, time_attr=kept.time_attr
        )
        encoder.sources, encoder.task = fitted.encoder.sources, split.task
        encoder.needs, encoder.profiles = fitted.encoder.needs, fitted.encoder.profiles
    return encoder


def read_training(
    settings: Settings,
    data: Graphs,
    val_data: Graphs | None,
    sample_weight: ArrayLike | None,
    fitted: Model | None,
    find_task: Callable[[Sequence[Labels]], Task],
    is_resumed: bool = False,
) -> Split:
    """Returns the graphs and the labels to train and to validate on.

    With a `fitted` model, they are read with that model's features and classes.
    """
    if fitted is None:
        graph = read_graph(data, settings.node_type, settings.time_attr)
    else:
        graph = fitted.encoder.read(data)
        graph.raw.read(fitted.encoder.columns.schema)  # This raises the errors about features.
    if any(store.keys() & {'grid', 'grid_offset'} for store in graph.target.stores):
        warn(
            "The graph has grids, but 'fit' makes its own, so their 'k' and 'theta' do not count. "
            "Leave out the transform, and pass those to the estimator. preset='paper' is its method"
        )
    val_graph = graph if val_data is data else None
    if val_data is not None and val_data is not data:
        val_graph = read_later_graph(val_data, graph.node_type, graph.time_attr)
    task = find_task if fitted is None else fitted.task
    split = read_split(graph, val_graph, settings.split, task, sample_weight)
    if fitted is None:
        kinds = choose_sources(graph, settings, settings.net == 'paper')
    else:
        kinds = [type(source) for source in fitted.encoder.sources]
    for kind in () if is_resumed else kinds:  # A run's split was checked when it began.
        kind.check_split(split, settings)
    return split


def _encode(
    split: Split,
    recipes: list[Settings],
    encoder: GridEncoder,
    needs_fingerprint: bool,
    progress: bool,
) -> tuple[Examples, Examples | None, str | None]:
    """Returns the examples to train on and to validate on, and a fingerprint of both."""
    (train, val, task), lead = split, recipes[0]
    graph, labelled = train.graph, train.nodes
    if lead.inductive and len(train.masked) < graph.num_nodes:
        graph = graph.subgraph(train.masked)
        labelled = torch.searchsorted(train.masked, labelled)

    # One pass serves all nodes that see the same graph.
    pool = _pool(recipes, graph, labelled)
    num_train = len(labelled) + len(pool)
    nodes = torch.cat([labelled, pool, val.nodes] if val.graph is graph else [labelled, pool])
    how: dict[str, Any] = {'k': lead.training_slots, 'progress': progress}
    if encoder.sources:
        encoder.columns.check_finite(graph.raw)
        grids = encoder.encode(graph, nodes, is_training=True, **how)
    else:
        how |= {'num_training': len(labelled), 'y': train.y, 'may_tie': val.graph is train.graph}
        grids = encoder.fit_on(graph, nodes, task, **how)
    encoded = [(graph, grids)]

    val_grids = grids[num_train:].narrow(lead.k)
    if len(val.nodes) > 0 and val.graph is not graph:
        encoder.columns.check_finite(val.graph.raw)
        val_grids = encoder.encode(val.graph, val.nodes, is_training=True, progress=progress)
        encoded.append((val.graph, val_grids))

    fingerprint = None
    if needs_fingerprint:  # Checkpoints hold it, so it must not change.
        inputs = [value for pair in encoded for value in encoder.exact_inputs(*pair)]
        inputs += [part.weight for part in (train, val) if part.weight is not None]
        fingerprint = files.checksum([inputs, labelled, train.y, val.nodes, val.y, task.names])
    times = None if val.graph.times is None else val.graph.times.examples[val.nodes]
    validation = Examples(val_grids, val.y, val.weight, times) if len(val.nodes) > 0 else None
    return Examples(grids[:num_train], train.y, train.weight), validation, fingerprint


def _pool(recipes: list[Settings], graph: Graph, labelled: Tensor) -> Tensor:
    """Returns the nodes that consistency training draws from, if any net uses it.

    None of them is later than the last labelled node.
    """
    if not any(recipe.resolved(len(labelled)).consistency > 0 for recipe in recipes):
        return torch.arange(0)
    pool = torch.arange(graph.num_nodes)
    if recipes[0].net != 'paper' and len(pool) > MAX_POOL:
        pool = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))[:MAX_POOL]
    if graph.times is None:
        return pool
    times = graph.times.examples
    return pool[times[graph.in_whole(pool)] <= times[graph.in_whole(labelled)].max()]
