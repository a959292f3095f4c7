"""The result of training, an encoder and its nets, and the files that hold it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import devices, files
from ..compat.blends import join_by_scores
from ..compat.formats import upgrade
from ..devices import CPU, check_memory
from ..encoding import GridEncoder, Grids
from ..nn import Net
from ..nn.wrappers import InUnits
from ..tasks import Regression, Task, evaluate
from ..tasks.metrics import metric_for, sign_of
from ..training.batcher import Batcher, infer
from ..typing import Stored
from .blend import Mix
from .settings import Settings, storable

Epochs = list[dict[str, float]]
# These settings may change on resuming: the lengths if the call says so, and the others always.
LENGTHS = ('epochs', 'patience')
OF_MACHINE = ('backend', 'distributed', 'autocast', 'cuda_graph')


class Member(NamedTuple):
    """One trained net of a model. A blend may have several."""

    settings: Settings
    net: Net
    history: Epochs
    score: float  # The best score on validation, or 0 without validation.

    @classmethod
    def restore(
        cls, settings: Settings, weights: dict[str, Tensor], history: Epochs, encoder: GridEncoder
    ) -> 'Member':
        """Returns a member whose net has these `weights`, with the best score in `history`."""
        net = settings.empty_net(encoder)
        net.load_state_dict(weights, assign=True)
        score = max((entry.get('val_score', 0.0) for entry in history), default=0.0)
        return cls(settings, net.eval(), history, score)


class Model:
    """All that an estimator predicts with.

    Attributes:
        mix: How its members are joined. A model of an earlier format has none.
        net: The module that gives the logits: one member's net, or the blend of several.
        model: The module that users get. It is `net`, but a regression's gives values in the units
            of `y`.
        lacks_metric: Whether the metric was a function, which a file has not kept.
    """

    lacks_metric = False

    def __init__(
        self, members: list[Member], mix: Mix | None, encoder: GridEncoder, device: torch.device
    ) -> None:
        assert encoder.task is not None
        self.members = members
        self.mix = mix
        self.encoder = encoder
        self.task: Task = encoder.task
        self.settings = members[0 if mix is None else mix.ranking(len(members))[0]].settings
        self.metric = metric_for(self.settings.metric, self.task, self.settings.class_weight)
        self.history = joint_history([member.history for member in members])

        nets = [member.net for member in members]
        net = join_by_scores(members, self.task) if mix is None else mix.module(nets, encoder)
        self.net: Any = net.to(device).eval()
        self.model = self.net
        if isinstance(self.task, Regression):
            self.model = InUnits([self.net], self.task).eval()

    def on(self, device: torch.device) -> 'Model':
        """Moves the net to `device`, unless it is there, and returns the model."""
        if self.net.lin2.weight.device != device:
            self.net.to(device)
        return self

    def infer(self, grids: Grids, device: torch.device, embeds: bool = False) -> Tensor:
        """Returns the `[n, c]` logits, or with `embeds` the embeddings, on the device of `x`."""
        width = self.net.hidden_channels if embeds else self.task.out_channels
        num_bytes = 8 * len(grids) * width  # Probabilities are made beside the logits.
        what = f'A result of shape [{len(grids):,}, {width:,}]'
        check_memory(what, num_bytes, device, "Ask for fewer 'nodes' at a time.")
        with devices.current(device):
            dtype = devices.working_dtype(device, self.settings.autocast)
            batcher = Batcher(grids, device, dtype, len(grids))
            out = infer(self.on(device).net, batcher, torch.arange(len(grids)), embeds)
        is_finite = out.sum(1).isfinite()
        if not is_finite.all():
            node = int(grids.centers[~is_finite.to(grids.centers.device)][0])
            raise ValueError(f"'x' has a NaN or infinite value at or near node {node}")
        return out.to(grids.x.device)

    def score(self, logits: Tensor, y: Tensor, weight: Tensor | None = None) -> float:
        """Returns the score by the metric that chose the epoch. Higher is better."""
        if self.lacks_metric:
            raise ValueError(
                "The model's 'metric' was a function, which a file cannot hold. Pass it to 'score'"
            )
        score = evaluate(self.metric, self.task, logits, y, weight)
        return sign_of(self.metric, self.task, y) * score

    def to_dict(self) -> Stored:
        """Returns the model in tensors and built-in types, as a file holds it."""
        members = [
            {
                'settings': storable(vars(member.settings)),
                'weights': {name: t.cpu() for name, t in member.net.state_dict().items()},
                'history': member.history,
                'score': member.score,
            }
            for member in self.members
        ]
        lacks_metric = self.lacks_metric or callable(self.metric)
        encoder = self.encoder.state_dict()
        mix = None if self.mix is None else tuple(self.mix)
        return {'members': members, 'mix': mix, 'encoder': encoder, 'lacks_metric': lacks_metric}

    @classmethod
    def from_dict(
        cls, saved: Stored, device: torch.device, backend: str = 'auto', **changes: Any
    ) -> 'Model':
        """Undoes `to_dict`, with `changes` to the settings of each member.

        The stored back end is not taken: it changes no result, and may be missing here.
        """
        encoder = GridEncoder(backend=backend, device=device)
        encoder.load_state_dict(saved['encoder'])
        members = []
        for stored in saved['members']:
            weights = stored['weights']
            if not all(t.isfinite().all() for t in weights.values()):
                raise ValueError('Its weights are not all finite')
            settings = Settings(**stored['settings'] | {'backend': backend} | changes)
            member = Member.restore(settings, weights, stored['history'], encoder)
            if stored['score'] is not None:  # Formats 1 and 2 store no score.
                member = member._replace(score=stored['score'])
            members.append(member)
        model = cls(members, saved['mix'] and Mix(*saved['mix']), encoder, device)
        model.lacks_metric = saved['lacks_metric'] and not callable(model.metric)
        return model


def joint_history(histories: list[Epochs]) -> Epochs:
    """Returns the epochs of several nets in one list, numbered through, each with its `member`."""
    if len(histories) == 1:
        return histories[0]
    entries = [entry | {'member': i} for i, history in enumerate(histories) for entry in history]
    return [entry | {'epoch': epoch} for epoch, entry in enumerate(entries, 1)]


def read_model(path: files.PathLike, device: torch.device) -> tuple[Model, dict[str, Any]]:
    """Returns the model in a file, and all that the file holds, in the current format."""
    saved = files.read(path, 'model')
    try:
        content = upgrade(saved)
        return Model.from_dict(content, device), content
    except (KeyError, IndexError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"'{path}' does not hold a whole model of format version {saved['version']}: {error!r}"
        ) from error


@dataclass(frozen=True)
class Checkpoint:
    """A run to resume. Its encoder and settings count, whatever the code's defaults are by now."""

    path: files.PathLike
    content: Stored

    @cached_property
    def model(self) -> Model:
        """The best model that the run had when the checkpoint was written."""
        return Model.from_dict(self.content, CPU)

    @property
    def training(self) -> Stored:
        """The state of training, which is the result of `Run.state_dict`."""
        return self.content['training']

    def recipes(self, call: Stored, meant: Sequence[Settings]) -> list[Settings]:
        """Returns the stored settings of each net. Another run's file is refused, not overwritten.

        Args:
            call: The preset and the overrides that the estimator has now.
            meant: The settings that the estimator would start a new run with.
        """
        stored = [Settings(**recipe) for recipe in self.training['recipes']]
        earlier = self.training['call']
        is_same_preset = call['preset'] == earlier.get('preset', call['preset'])
        keys = list(vars(stored[0]))
        if is_same_preset:  # Where the calls agree, only the preset's own values can have changed.
            keys = [key for key in keys if call.get(key, MISSING) != earlier.get(key, MISSING)]

        fixed = [key for key in keys if key not in LENGTHS + OF_MACHINE]
        differing = set()
        for before, now in zip(stored, meant, strict=False):
            values = storable(vars(now))
            differing |= {key for key in fixed if values[key] != getattr(before, key)}
        if not is_same_preset and len(meant) != len(stored):
            differing.add('preset')
        if differing:
            raise self.refusal(*sorted(differing))

        taken = [*OF_MACHINE, *(key for key in LENGTHS if key in keys)]
        if callable(meant[0].metric):  # A file holds no callable metric.
            taken.append('metric')
        recipes = []
        for i, recipe in enumerate(stored):
            now = meant[min(i, len(meant) - 1)]
            recipes.append(replace(recipe, **{key: getattr(now, key) for key in taken}))
        return recipes

    @contextmanager
    def blaming_the_data(self) -> Iterator[None]:
        """Reports a `ValueError` of the body as a difference from the checkpoint's data."""
        try:
            yield
        except ValueError as error:
            raise self.refusal('data', cause=str(error)) from error

    def refusal(self, *differences: str, cause: str = '') -> ValueError:
        """Returns the error for a checkpoint of another run, which names the `differences`."""
        return ValueError(
            f"The checkpoint '{self.path}' is from a run that differs in {list(differences)}. "
            f'Choose another path, or delete the file. {cause}'.strip()
        )
