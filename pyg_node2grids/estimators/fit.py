"""One call of `fit`: read the graph, encode it once, and train its nets one after another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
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
from ..nn import Net
from ..tasks import Classes, Labels, Task
from ..tasks.metrics import sign_of
from ..training.group import Group
from ..training.loop import Trainer, derive_seed
from ..training.step import Examples
from ..typing import Graphs, Stored
from .model import Checkpoint, Member, Model
from .presets import Call
from .recipes import choose, continued, edges_look_random, without_edges
from .settings import Settings, storable

MAX_POOL = 2**15  # Blocks or a walk for every node would cost more than training does.


@dataclass
class Run:
    """The nets of one fit, and the grids and labels that they all learn from.

    Attributes:
        recipes: The settings of each net, in the order of training.
        fingerprint: A hash of all that training reads, if a checkpoint or another rank needs it.
        warm: The fitted nets that a warm start goes on from.
        finished: The nets that were trained before the current one.
        trainer: The trainer of the current net.
        factors: The factor on the logits that temperature scaling found for each finished net.
    """

    call: Call
    recipes: list[Settings]
    encoder: GridEncoder
    train: Examples
    val: Examples | None
    fingerprint: str | None
    device: torch.device
    group: Group
    warm: list[Member]
    seed: int = 0
    finished: list[Member] = field(default_factory=list)
    trainer: Trainer | None = None
    factors: list[float] = field(default_factory=list)

    def next_trainer(self) -> Trainer:
        """Returns a trainer for the first net that is not finished."""
        i, task = len(self.finished), self.encoder.task
        assert task is not None
        seed = self.seed if i == 0 else derive_seed(self.seed, i, stream=2)
        settings = self.recipes[i].resolved(len(self.train.y), self.encoder.columns.scaler.norm > 0)
        net = new_net(self.encoder, settings, seed)
        if i < len(self.warm):
            net.load_state_dict(self.warm[i].net.state_dict())
        return Trainer(net.to(self.device), self.train, self.val, task, settings, seed, self.group)

    def epochs(self) -> Iterator[dict[str, float]]:
        """Trains the nets one after another, and yields each new entry of the history."""
        while True:
            if self.trainer is None:
                self.trainer = self.next_trainer()
            before = sum(len(member.history) for member in self.finished)
            while not self.trainer.is_done:
                self.trainer.run_epoch()
                entry = self.trainer.history[-1] | {'epoch': before + len(self.trainer.history)}
                if len(self.recipes) > 1:
                    entry['member'] = len(self.finished)
                yield entry
            self.factors.append(self.trainer.factor)
            if len(self.finished) + 1 == len(self.recipes):
                return
            self.finished, self.trainer = self.trained(), None

    @property
    def is_done(self) -> bool:
        """Whether the last net has finished training."""
        is_last = len(self.finished) + 1 == len(self.recipes)
        return is_last and self.trainer is not None and self.trainer.is_done

    @property
    def num_epochs(self) -> int:
        """The number of epochs that all nets together have had."""
        return sum(len(member.history) for member in self.trained())

    def trained(self) -> list[Member]:
        """Returns the nets that have had an epoch, each with its best weights."""
        trainer = self.trainer
        if trainer is None or trainer.best is None or not trainer.history:
            return self.finished
        settings = self.recipes[len(self.finished)]
        history = list(trainer.history)
        current = Member.restore(settings, trainer.best, history, self.encoder)
        return [*self.finished, current]

    def result(self) -> Model | None:
        """Returns the best model so far, or `None` before the first epoch.

        A warm start keeps the fitted nets that training has not reached yet.
        """
        members = self.trained()
        if not members:
            return None
        waiting = [member._replace(history=[]) for member in self.warm[len(members) :]]
        return Model(members + waiting, self.encoder, self.device)

    def warn_of_missed_classes(self, model: Model) -> None:
        """Warns if validation holds classes that `model` never predicts there."""
        val, task = self.val, model.task
        if val is None or not isinstance(task, Classes) or self.group.rank > 0:
            return
        held = val.y.unique()
        predicted = model.infer(val.grids, self.device).argmax(1).cpu()
        missed = held[~torch.isin(held, predicted)].tolist()
        if missed:
            names = missed if task.names is None else [task.names[i] for i in missed]
            warn(
                f'The model never predicts the classes {names[:10]}, though validation holds them. '
                "If they are rare, pass class_weight='balanced', or rank by 'predict_proba'"
            )

    def signature(self) -> str:
        """Returns a hash of what all ranks must agree on: data, settings and warm weights."""
        settings = [storable(vars(recipe)) | {'backend': None} for recipe in self.recipes]
        return files.checksum([self.fingerprint, settings, [m.net.state_dict() for m in self.warm]])

    def state_dict(self) -> Stored:
        """Returns what a checkpoint holds beside the model."""
        assert self.trainer is not None
        return {
            'call': self.call.stored(),
            'recipes': [storable(vars(recipe)) for recipe in self.recipes],
            'num_finished': len(self.finished),
            'seed': self.seed,
            'data': self.fingerprint,
            'step': self.trainer.step.state_dict(),
        }

    def resume(self, state: Stored, saved: Model) -> None:
        """Restores the run from its `state_dict`, and from the model that was `saved` with it."""
        current, self.seed = state['num_finished'], state['seed']
        pairs = zip(saved.members, self.recipes, strict=False)
        members = [member._replace(settings=recipe) for member, recipe in pairs]
        self.finished = members[:current]
        if len(members) == len(self.recipes):  # The run may have been a warm start.
            self.warm = members
        self.trainer = self.next_trainer()
        self.trainer.step.load_state_dict(state['step'])
        self.trainer.best = members[current].net.state_dict()
        self.trainer.history = members[current].history


def prepare(
    call: Call,
    split: Split,
    device: torch.device,
    group: Group,
    start: Model | None = None,
    checkpoint: Checkpoint | None = None,
    needs_fingerprint: bool = False,
    progress: bool = False,
    recipes: list[Settings] | None = None,
) -> Run:
    """Chooses the settings, fits the encoder, and returns a run with the encoded examples.

    Args:
        start: The model of a warm start.
        checkpoint: A run to resume. It takes precedence over `start`.
        needs_fingerprint: Whether to hash the data, for a checkpoint or for other ranks.
        recipes: The settings of the nets, if they are chosen already.
    """
    saved = None if checkpoint is None else checkpoint.model
    fitted = saved or start

    # Choose the settings of each net.
    if start is None:
        recipes = recipes or choose(call.candidates, split)
    else:
        recipes = [continued(member.settings, call.overrides) for member in start.members]
    if checkpoint is not None:
        recipes = checkpoint.recipes(call.stored(), recipes)
    lead = recipes[0]
    # These two calls raise their errors before any long work.
    if lead.class_weight is not None:
        split.task.class_weights(lead.class_weight)
    if len(split.val.nodes) > 0:
        sign_of(lead.metric)

    # Fit the encoder, unless there is one, and encode.
    encoder = lead.new_encoder(device)
    if fitted is not None:
        kept = fitted.encoder.settings
        encoder.settings = replace(
            encoder.settings, node_type=kept.node_type, time_attr=kept.time_attr
        )
        encoder.sources, encoder.task = fitted.encoder.sources, split.task
        encoder.needs = fitted.encoder.needs
    train, val, fingerprint = _encode(split, recipes, encoder, needs_fingerprint, progress)
    may_try = fitted is None and lead.try_without_edges
    if may_try and val is not None and edges_look_random(train.grids, val.grids):
        recipes.append(without_edges(lead, call.candidates, split))
        if recipes[-1].consistency != lead.consistency:  # The rival needs unlabelled nodes too.
            train, val, fingerprint = _encode(split, recipes, encoder, needs_fingerprint, progress)

    warm = [] if start is None else start.members
    run = Run(call, recipes, encoder, train, val, fingerprint, device, group, warm)
    if checkpoint is not None and saved is not None:
        if not is_same_data(checkpoint.training['data'], run, split):
            raise checkpoint.refusal('data')
        run.resume(checkpoint.training, saved)
    return run


def read_training(
    settings: Settings,
    data: Graphs,
    val_data: Graphs | None,
    sample_weight: ArrayLike | None,
    fitted: Model | None,
    find_task: Callable[[Sequence[Labels]], Task],
) -> Split:
    """Returns the graphs and the labels to train and to validate on.

    With a `fitted` model, they are read with that model's features and classes.
    """
    if fitted is None:
        graph = read_graph(data, settings.node_type, settings.time_attr)
    else:
        graph = fitted.encoder.read(data)
        graph.raw.read(fitted.encoder.columns.schema)  # This raises the errors about features.
    val_graph = graph if val_data is data else None
    if val_data is not None and val_data is not data:
        val_graph = read_later_graph(val_data, graph.node_type, graph.time_attr)
    task = find_task if fitted is None else fitted.task
    split = read_split(graph, val_graph, settings.split, task, sample_weight)
    if fitted is None:
        kinds = choose_sources(graph, settings, settings.net == 'paper')
    else:
        kinds = [type(source) for source in fitted.encoder.sources]
    for kind in kinds:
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
    validation = Examples(val_grids, val.y, val.weight) if len(val.nodes) > 0 else None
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


def new_net(encoder: GridEncoder, settings: Settings, seed: int) -> Net:
    """Returns a net with its initial weights, which are drawn from `seed`."""
    task, width = encoder.task, len(encoder.columns.names())
    assert task is not None
    # An ignored column gets no random numbers, so it changes nothing that is learned.
    live = encoder.columns.scaler.live_columns(width)
    net = settings.empty_net(encoder, len(live)).to_empty(device='cpu').float()
    net.reset_parameters(torch.Generator().manual_seed(derive_seed(seed, 0)))
    if 0 < len(live) < width:
        drawn, net = net, settings.empty_net(encoder).to_empty(device='cpu').float()
        for ours, theirs in zip(
            net.state_dict().values(), drawn.state_dict().values(), strict=True
        ):
            if ours.shape == theirs.shape:
                ours.copy_(theirs)
            else:
                ours.zero_()[:, live] = theirs

    if settings.net == 'context' and not net.has_output_layer:  # The net starts at the prior.
        bias = task.logits(torch.tensor(task.prior)).clamp(-8, 8)
        if settings.class_weight is not None:
            bias = bias + task.class_weights(settings.class_weight).log().clamp(-8, 8)
        net.lin2.bias.data.copy_(bias)
    return net
