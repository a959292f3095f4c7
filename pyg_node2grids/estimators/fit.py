"""The course of one call of `fit`: any checkpoint, the trial runs, and the run that is kept."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from .. import devices, files
from ..graph import Split
from ..tasks import Regression, classification, regression
from ..training.group import Group
from ..typing import Graphs, Stored
from .direction import with_best_flow
from .holdout import learned, with_held_out
from .model import Checkpoint, Model, read_model
from .preparation import Plan, prepare, read_training
from .presets import Call
from .run import Run

Callback = Callable[[dict[str, float]], object]


@dataclass(frozen=True)
class Fit:
    """An estimator's settings for one call of `fit`.

    Attributes:
        seed: The user's seed, if there is one.
        start: The model of a warm start.
        keep: Hands the best model so far to the estimator, or `None` if there is none yet.
        content_of: Returns what the file of a model holds.
    """

    call: Call
    is_regressor: bool
    device: torch.device
    seed: int | None
    progress: bool
    work_dir: files.PathLike | None
    start: Model | None
    keep: Callable[[Model | None], None]
    content_of: Callable[[Model], Stored]

    def run(
        self,
        data: Graphs,
        val_data: Graphs | None,
        sample_weight: ArrayLike | None,
        checkpoint: files.PathLike | None,
        callback: Callback | None,
    ) -> Run:
        """Does the work of `Estimator.fit`, and returns the last run."""
        lead, start = self.call.lead, self.start
        find_task = partial(regression, loss=lead.loss) if self.is_regressor else classification
        group = Group(self.device, lead.distributed)
        progress = self.progress and group.rank == 0
        with group.naming_failures(), devices.current(self.device), torch.enable_grad():
            resumed = None
            if checkpoint is not None:
                resumed = group.from_first(partial(self._open, checkpoint))
            fitted = start if resumed is None else resumed.model
            read = partial(read_training, lead, data, val_data, sample_weight, fitted, find_task)
            with resumed.blaming_the_data() if resumed else nullcontext():
                split = group.on_all(partial(read, is_resumed=resumed is not None))
            if progress and fitted is None:
                split.train.graph.tell_left_out()
            seed = resumed.training['seed'] if resumed else group.from_first(self._draw_seed)

            def prepare_run(call: Call, split: Split, plan: Plan | None = None) -> Run:
                options = start, resumed, checkpoint is not None, progress, plan, self.work_dir
                run = prepare(call, split, self.device, group, *options)
                run.seed = seed
                return run

            call, plan = self.call, None
            if fitted is None:
                # Without validation, a first run on held-out labels finds how long to train.
                held_out = with_held_out(split, call, seed)
                judged = held_out or split
                try_out = partial(self._train, path=None, callback=None)
                call = with_best_flow(call, judged, partial(prepare_run, split=judged), try_out)
                if held_out is not None:
                    plan = learned(try_out(prepare_run(call, held_out)))
            run = prepare_run(call, split, plan)
            if start is not None and run.is_done:
                raise ValueError(
                    f"The checkpoint '{checkpoint}' is of a finished run. For a new warm start, "
                    "choose another path or delete it. For that run's model, call 'load'"
                )
            return self._train(run, checkpoint, callback)

    def _open(self, path: files.PathLike) -> Checkpoint | None:
        """Returns the checkpoint to resume, if `path` exists. The path must be writable."""
        files.check_writable(path)
        if not files.locate(path).exists():
            return None
        model, content = read_model(path, devices.CPU)
        if 'training' not in content:
            raise ValueError(f"'{path}' is a saved model, not a checkpoint")
        checkpoint = Checkpoint(path, content)
        if isinstance(model.task, Regression) != self.is_regressor:
            raise checkpoint.refusal('task')
        if self.seed not in (None, checkpoint.training['seed']):
            raise checkpoint.refusal('seed')
        return checkpoint

    def _draw_seed(self) -> int:
        """Returns the given seed, or else one that is drawn from torch's generator."""
        return int(torch.randint(2**62, ()) if self.seed is None else self.seed)

    def _train(self, run: Run, path: files.PathLike | None, callback: Callback | None) -> Run:
        """Trains `run` and keeps its best model. After each epoch, it writes any checkpoint."""

        def write(path: files.PathLike) -> None:
            model = run.result()
            assert model is not None
            files.write(path, self.content_of(model) | {'training': run.state_dict()})

        def stops(entry: dict[str, float]) -> bool:
            return callback is not None and bool(callback(entry))

        total = sum(recipe.epochs for recipe in run.recipes)
        is_silent = not self.progress or run.group.rank != 0
        bar = tqdm(total=total, initial=run.num_epochs, unit='epoch', disable=is_silent)
        with ExitStack() as stack, bar:
            stack.callback(lambda: self.keep(run.result()))  # This runs however training ends.
            for entry in run.epochs():
                if path is not None:
                    run.group.from_first(partial(write, path))
                bar.set_postfix({k: v for k, v in entry.items() if k != 'epoch'}, refresh=False)
                bar.update()
                if run.group.from_first(partial(stops, entry)):
                    break
            bar.total = bar.n  # Stopping early is the usual end, so the bar should look complete.
        return run
