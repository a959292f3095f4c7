"""Chooses the nets of a fit, and how long they train, from what the graph and its labels show."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..encoding import Grids
from ..encoding.encoder import decided
from ..encoding.registry import choose_sources
from ..features import Features, subset
from ..graph import Split
from ..tasks import Classes
from ..training.loop import rounds_of
from .settings import WITHOUT_CONTEXT, Settings

# Each net has a batch size, and a limit on its epochs or rounds.
BUDGETS = {'context': (384, 400), 'mean': (256, 200), 'paper': (256, 400)}
MIN_PATIENCE, MIN_LONG_PATIENCE = 5, 3  # Both are in epochs.
PATIENCE_STEPS, STEPS_WITHOUT_VALIDATION = 150, 600
STEPS_PER_EPOCH, MAX_BATCH_SIZE = 100, 4096
MIN_GRIDS, MAX_GRIDS = 100, 2048
SLOTS = 8  # The features of at most this many slots of each grid are compared with the centre's.
DIRECTIONS = 32  # Features are compared along this many random directions.
CHANCE = 5.0  # A t-statistic under this may be chance. It is high because most pairs count twice.


def choose(candidates: dict[str, list[Settings]], split: Split) -> list[Settings]:
    """Returns the settings of each net of a new fit, chosen among a preset's `candidates`."""
    graph, task = split.train.graph, split.task
    first = next(iter(candidates.values()))
    sources = choose_sources(graph, first[0], first[0].net == 'paper')
    recipes = candidates.get(sources[-1].recipe(task), candidates.get('context', first))
    recipes = [recipe for recipe in recipes if recipe.net in sources[0].nets]
    if not recipes:
        raise ValueError("The mean net cannot read 'HeteroData' or times: use net='context'")

    mean_reads_all = all('mean' in source.nets for source in sources)
    may_average = 'mean' in sources[0].nets and {'mean', 'context'} <= candidates.keys()
    if may_average and _has_few_labels(split) and not _edges_mislead(split, first[0].flow):
        recipes = candidates['mean']
        if not mean_reads_all and all(recipe.net == 'mean' for recipe in recipes):
            # The mean net suits few labels, but reads no relation. Validation chooses, if it can.
            context = candidates['context'][0]
            rivals = [recipes[0], replace(context, **recipes[0].shared)]
            recipes = rivals if len(split.val.nodes) > 0 else [context]

    chosen = decided(recipes[0], graph, task, sources)
    if recipes[0].metric == 'auto':
        chosen['metric'] = sources[-1].metric(graph, task)
    if all(recipe.net != 'context' for recipe in recipes):
        chosen |= WITHOUT_CONTEXT
    # Nothing could choose between two nets, or the edges may matter by their attributes.
    if len(split.val.nodes) == 0 or not mean_reads_all:
        chosen['try_without_edges'] = False
    return [replace(recipe, **chosen, **_lengths(recipe, split)) for recipe in recipes]


def continued(settings: Settings, overrides: dict[str, Any]) -> Settings:
    """Returns the settings of a fitted net, with the overrides that its weights can follow."""
    # At their defaults, the settings of `WITHOUT_CONTEXT` only permit what the first fit decided.
    given = {
        key: value
        for key, value in overrides.items()
        if not (key in WITHOUT_CONTEXT and value == getattr(Settings, key))
    }
    changed = replace(settings, **given)
    fixed = Settings.noted('is_fixed')
    if differing := [key for key in fixed if getattr(changed, key) != getattr(settings, key)]:
        raise ValueError(f"'warm_start' keeps the fitted net, so {differing} cannot change")
    return changed


def without_edges(lead: Settings, candidates: dict[str, list[Settings]], split: Split) -> Settings:
    """Returns the recipe of a net that reads only each node's own features, in `lead`'s grids."""
    if lead.net == 'context' and 'mean' in candidates and _has_few_labels(split):
        lead = replace(choose({'mean': candidates['mean']}, split)[0], **lead.shared)
    normalizes = lead.batch_norm or lead.net == 'context'  # Batch norm replaces its layer norm.
    return replace(lead, net='mean', theta=1.0, batch_norm=normalizes)


def _lengths(recipe: Settings, split: Split) -> dict[str, Any]:
    """Returns values for those of `batch_size`, `patience` and `epochs` that are 'auto'.

    The nets learn in a number of steps, however many of them make an epoch.
    """
    count = len(split.train.nodes)
    size, most_rounds = BUDGETS[recipe.net]
    size = min(max(size, count // STEPS_PER_EPOCH), MAX_BATCH_SIZE)
    size = size if recipe.batch_size == 'auto' else recipe.batch_size
    rounds = rounds_of(recipe.epoch_steps, count, size)
    steps = rounds * math.ceil(count / size)
    if recipe.epoch_steps > 1:  # The recipe's patience is in epochs of that many steps.
        patience = max(
            math.ceil(recipe.auto_patience * recipe.epoch_steps / steps), MIN_LONG_PATIENCE
        )
    else:
        patience = max(math.ceil(PATIENCE_STEPS / steps), MIN_PATIENCE)
    # The mean net's consistency training seldom runs out of patience.
    epochs = math.ceil(most_rounds / rounds) if recipe.net == 'mean' else most_rounds
    if len(split.val.nodes) == 0:
        epochs = min(max(STEPS_WITHOUT_VALIDATION // steps, 20), math.ceil(most_rounds / rounds))
    found = {'batch_size': size, 'patience': patience, 'epochs': epochs}
    return {key: value for key, value in found.items() if getattr(recipe, key) == 'auto'}


def _has_few_labels(split: Split) -> bool:
    """Whether labels are too few to train the context net, and too sparse to serve as input."""
    graph = split.train.graph
    count = len(split.train.nodes)
    if not isinstance(split.task, Classes) or not any(
        part.x or part.strings for part in graph.raw.parts
    ):
        return False
    per_class, rate = count / len(split.train.y.unique()), count / graph.num_nodes
    return per_class < 50 and rate < 0.2


def _edges_mislead(split: Split, flow: str) -> bool:
    """Whether enough edges join training nodes to show that the graph has little homophily."""
    source, target, num_nodes, *_ = split.train.graph.edges(flow)
    y = torch.full((num_nodes,), -1).index_put_((split.train.nodes,), split.train.y)
    is_labelled = (y >= 0).to(source.device)
    y = y.to(source.device)
    both = is_labelled[source] & is_labelled[target] & (source != target)
    source = source[both].long()
    target = target[both].long()
    pairs = (source.minimum(target) << 32 | source.maximum(target)).unique()
    agree = (y[pairs >> 32] == y[pairs & 2**32 - 1]).double().mean()
    chance = sum(share**2 for share in split.task.prior)
    return len(pairs) >= 15 and bool(agree - chance < 0.2 * (1 - chance))


@torch.no_grad()
def edges_look_random(training: Grids, validation: Grids) -> bool:
    """Whether the centres seem unrelated to their slots, by features and by known labels.

    Where `training` has few grids, those of `validation` may serve. It is `False` if there are too
    few to tell, or if no feature varies.
    """
    grids = training if len(training) >= 2 * MIN_GRIDS else max(training, validation, key=len)
    sample = grids[:: math.ceil(len(grids) / MAX_GRIDS)]
    cards = sample.blocks['slots']
    if cards.cards.labels is not None:
        labels = cards.cards.labels.cpu()
        centers, slots = labels[cards.centers.cpu()], labels[cards.slots.cpu()]
        is_pair = (cards.slots.cpu() >= 0) & (slots[..., -1] > 0) & (centers[:, -1:] > 0)
        if _likeness(centers[:, :-1], slots[..., :-1], is_pair) > CHANCE:
            return False

    nodes = torch.cat([sample.centers.cpu()[:, None], sample.slots[:, :SLOTS].cpu()], dim=1)
    sketch = _sketch(sample.x, nodes.clamp(min=0))
    return _likeness(sketch[:, 0], sketch[:, 1:], nodes[:, 1:] >= 0) < CHANCE


def _likeness(centers: Tensor, slots: Tensor, is_pair: Tensor) -> float:
    """Returns the size of the t-statistic of the covariance of centres and slots.

    The result is NaN if too few centres have a slot that counts.

    Args:
        centers: The values of the centres, of shape `[n, d]`.
        slots: The values of their slots, of shape `[n, k, d]`.
        is_pair: A mask of the slots that count, of shape `[n, k]`.
    """
    has_pairs = is_pair.any(1)
    if has_pairs.sum() < MIN_GRIDS:
        return math.nan
    own = centers[has_pairs].double()
    weights = is_pair[has_pairs, :, None].double()
    around = (slots[has_pairs] * weights).sum(1) / weights.sum(1)
    products = ((own - own.mean(0)) * (around - around.mean(0))).sum(1)
    standard_error = products.std() / math.sqrt(len(products))
    return float(products.mean().abs() / standard_error)


def _sketch(x: Features, nodes: Tensor) -> Tensor:
    """Returns a fixed random projection of the features, as `[*nodes.shape, DIRECTIONS]`."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(DIRECTIONS, x.width, generator=generator, dtype=torch.float)
    distinct, at = nodes.unique(return_inverse=True)
    parts = [part.project(directions.to(x.device)) for _, part in subset(x, distinct).chunks()]
    return torch.cat(parts).cpu()[at]
