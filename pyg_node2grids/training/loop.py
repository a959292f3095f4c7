"""The training loop."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..grid import LazyGrid
from ..nn import Node2GridsNet
from .feed import Feed
from .group import Group
from .losses import consistency_loss, label_loss, score_terms
from .noise import drop_features, drop_neighbors, drop_nodes
from .problem import NodeSet, Problem
from .settings import OPTIMIZERS

FLUSH_STEPS = 64


class Part(NamedTuple):
    """One pass through the net: a batch, or a piece of a large one."""

    rows: Tensor  # Of the labelled nodes, which come first in each view.
    batch_size: int  # Over all parts and processes.
    is_last: bool


class Trainer:
    """Trains an epoch at a time. Seeds torch's own generators, so run it under `fork_rng`."""

    def __init__(self, problem: Problem, seed: int, group: Group) -> None:
        settings = problem.settings
        self.problem, self.settings, self.seed, self.group = problem, settings, seed, group
        self.device = problem.train.feed.device
        self.views = settings.views if settings.consistency > 0 else 1
        self.steps_per_epoch = math.ceil(len(problem.train) / settings.batch_size)

        self._seed_torch(0)
        self.model = settings.net(problem.train.feed.x.width, problem.out_channels)
        self.model.to(self.device, torch.float32)
        self.averaged = copy.deepcopy(self.model) if settings.averaging > 0 else self.model
        self.wrapped = group.wrap(self.model)

        weights = [p for p in self.model.parameters() if p is not self.model.attention]
        fused = settings.optimizer.startswith('adam') and self.device.type in ('cpu', 'cuda')
        options: dict[str, Any] = {'fused': True} if fused else {}
        self.optimizer = OPTIMIZERS[settings.optimizer](
            [{'params': weights}, {'params': [self.model.attention], 'weight_decay': 0.0}],
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            **options,
        )
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] | None = None

    @property
    def is_done(self) -> bool:
        """Patience runs out when neither the validation score nor the loss has improved."""
        history, patience = self.history, self.settings.patience
        if len(history) >= self.settings.epochs:
            return True
        if not history or patience is None or self.problem.val is None:
            return False
        by_score = max(history, key=lambda entry: entry['val_score'])
        by_loss = min(history, key=lambda entry: entry['val_loss'])
        return len(history) - max(by_score['epoch'], by_loss['epoch']) >= patience

    def run_epoch(self) -> None:
        epoch = len(self.history) + 1
        entry = {'epoch': epoch, 'loss': self._train(epoch)}
        self.group.share_buffers(self.averaged)
        if self.problem.val is not None:
            entry['val_loss'], entry['val_score'] = self._validate(self.problem.val)
        if not all(map(math.isfinite, entry.values())):
            raise FloatingPointError(
                f"The loss turned NaN or infinite in epoch {epoch}: lower 'lr', or set 'scaling'"
            )
        if self.problem.val is None or all(_merit(entry) > _merit(e) for e in self.history):
            self.best = copy.deepcopy(self.averaged.state_dict())
        self.history.append(entry)

    def _train(self, epoch: int) -> float:
        group = self.group
        # Every random draw follows from the seed and the epoch, so a resumed run is the same.
        self._seed_torch(epoch, group.rank)
        self.model.train()
        step = (epoch - 1) * self.steps_per_epoch
        total = torch.zeros(1, dtype=torch.double, device=self.device)
        for grid, part in self.problem.train.feed(self._parts(epoch)):
            with group.accumulate(self.wrapped, more_follows=not part.is_last):
                supervised, loss = self._loss(grid, part, step)
                (loss * group.size).backward()  # DDP takes the mean over processes.
            total += supervised.detach()
            if part.is_last:
                self._update(step)
                step += 1
        return group.sum(total)[0] / len(self.problem.train)

    def _parts(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, Part]]:
        s, train, pool = self.settings, self.problem.train, self.problem.unlabelled
        device = train.nodes.device
        shared = torch.Generator(device).manual_seed(self._derive(epoch, 0, 1))
        own = torch.Generator(device).manual_seed(self._derive(epoch, self.group.rank, 2))
        for batch in torch.randperm(len(train), generator=shared, device=device).split(
            s.batch_size
        ):
            labelled, extra = self.group.shard(batch), batch[:0]
            if len(pool) > 0:
                size = (s.consistency_nodes,)
                extra = torch.randint(len(pool), size, generator=shared, device=device)
                extra = self.group.shard(extra)
            # Batch normalisation needs the batch in one piece.
            count = math.ceil((len(labelled) + len(extra)) * self.views / train.feed.pass_size)
            count = 1 if s.batch_norm else max(count, 1)
            pieces = zip(labelled.tensor_split(count), extra.tensor_split(count), strict=True)
            for i, (rows, others) in enumerate(pieces):
                nodes = torch.cat([train.nodes[rows], pool.nodes[others]] * self.views)
                table = torch.cat([train.neighbors[rows], pool.neighbors[others]] * self.views)
                table = drop_neighbors(table, s.k, s.neighbor_dropout, own)
                yield nodes, table, Part(rows, len(batch), i == count - 1)

    def _loss(self, grid: LazyGrid, part: Part, step: int) -> tuple[Tensor, Tensor]:
        s = self.settings
        grid = drop_features(drop_nodes(grid, s.node_dropout), s.feature_dropout, self.views)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=s.autocast):
            logits = self.wrapped(grid)
        logits = logits.float().view(self.views, len(logits) // self.views, logits.size(1))

        y = self.problem.train.y[part.rows.to(self.device, non_blocking=True)]
        labelled = logits[:, : len(y)].flatten(0, 1)
        supervised = label_loss(labelled, torch.cat([y] * self.views), s.label_smoothing)
        supervised = supervised / self.views
        loss = supervised / part.batch_size
        if s.consistency > 0:
            weight = s.consistency * min((step + 1) / max(s.consistency_warmup, 1), 1)
            spread = consistency_loss(logits, s.temperature, self.problem.multi_label)
            loss = loss + spread * (weight / (part.batch_size + s.consistency_nodes))
        if part.is_last and s.attention_decay > 0:
            loss = loss + self.model.attention_penalty() * (s.attention_decay / self.group.size)
        return supervised, loss

    @torch.no_grad()
    def _update(self, step: int) -> None:
        s = self.settings
        factor = 1.0
        if s.schedule == 'cosine':
            done = (step + 0.5) / (s.epochs * self.steps_per_epoch)
            factor = min(done / 0.02, 0.5 + 0.5 * math.cos(math.pi * done))  # With a warm-up.
        for parameters in self.optimizer.param_groups:
            parameters['lr'] = s.lr * factor
        self.optimizer.step()
        self.optimizer.zero_grad()

        if self.averaged is not self.model:
            share = 1 - min(s.averaging, (1 + step) / (10 + step))
            for mean, new in zip(_tensors(self.averaged), _tensors(self.model), strict=True):
                mean.lerp_(new, share)
        if self.device.type == 'cpu' and step % FLUSH_STEPS == FLUSH_STEPS - 1:
            self._flush_tiny_values()

    def _flush_tiny_values(self) -> None:
        """Weight decay drives unused weights to denormal numbers, on which a CPU can crawl."""
        for weight in self.model.parameters():
            weight.copy_(F.hardshrink(weight, 1e-12))
            for moment in self.optimizer.state.get(weight, {}).values():
                moment.copy_(F.hardshrink(moment, 1e-32))

    def _validate(self, val: NodeSet) -> tuple[float, float]:
        nodes, neighbors, y = map(self.group.shard, (val.nodes, val.neighbors, val.y))
        sums = torch.zeros(3, dtype=torch.double, device=self.device)
        for logits, rows in infer(self.averaged, val.feed, nodes, neighbors):
            sums[0] += label_loss(logits, y[rows])
            sums[1:] += score_terms(logits, y[rows])
        loss, right, total = self.group.sum(sums)
        return loss / len(val), right / max(total, 1)

    def _derive(self, epoch: int, rank: int = 0, stream: int = 0) -> int:
        return int(np.random.SeedSequence([epoch, rank, stream, self.seed]).generate_state(1)[0])

    def _seed_torch(self, epoch: int, rank: int = 0) -> None:
        seed = self._derive(epoch, rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == 'cuda':
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs besides `best` and `history`."""
        parts = {'model': self.model, 'averaged': self.averaged, 'optimizer': self.optimizer}
        return {name: part.state_dict() for name, part in parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state['model'])
        self.averaged.load_state_dict(state['averaged'])
        self.optimizer.load_state_dict(state['optimizer'])


@torch.no_grad()
def infer(
    model: Node2GridsNet, feed: Feed, nodes: Tensor, neighbors: Tensor
) -> Iterator[tuple[Tensor, slice]]:
    """Yields float32 logits a pass at a time, each with the rows that they belong to."""
    model.eval()
    passes = (slice(i, i + feed.pass_size) for i in range(0, len(nodes), feed.pass_size))
    for grid, rows in feed((nodes[rows], neighbors[rows], rows) for rows in passes):
        with torch.autocast(feed.device.type, torch.bfloat16, enabled=feed.settings.autocast):
            logits = model(grid)
        yield logits.float(), rows


def _merit(entry: dict[str, float]) -> tuple[float, float]:
    return entry['val_score'], -entry['val_loss']


def _tensors(model: Node2GridsNet) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
