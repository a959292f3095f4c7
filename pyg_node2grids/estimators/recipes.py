"""Chooses the nets of a fit, and how long they train, from what the graph and its labels show."""

import math
from dataclasses import replace
from typing import Any

from ..encoding.encoder import decided
from ..encoding.registry import choose_sources
from ..encoding.source import Source
from ..graph import Split
from ..tasks import Classes, Regression
from ..training.loop import rounds_of
from .presets import Call
from .settings import WITHOUT_CONTEXT, Settings

# Each net has a batch size, and a limit on its epochs or rounds.
BUDGETS = {'context': (384, 400), 'mean': (256, 200), 'paper': (256, 400)}
MIN_PATIENCE, MIN_LONG_PATIENCE = 5, 3  # Both are in epochs.
PATIENCE_STEPS, STEPS_WITHOUT_VALIDATION = 150, 600
STEPS_PER_EPOCH, MAX_BATCH_SIZE = 100, 4096
MAX_MEAN_LABELS = 500  # With more, the mean net is slow, and adds little to the other members.
FEW_LABELS_PATIENCES = 2.5  # Beside it, the context net trains for this many times its patience.
IGNORED_BY_NET = {
    'context': (),
    'mean': ('conv_channels', 'depth', 'card_channels', 'label_dropout'),
    'paper': ('depth', 'card_channels', 'label_dropout', 'linear', 'try_without_edges'),
}


def choose(call: Call, split: Split, is_new: bool) -> list[Settings]:
    """Returns the settings of each net that a fit may train.

    Args:
        is_new: Whether the fit starts afresh. Only then are settings that cannot act refused.
    """
    graph, task, candidates = split.train.graph, split.task, call.candidates
    first = next(iter(candidates.values()))
    sources = choose_sources(graph, first[0], first[0].net == 'paper')
    recipes = candidates.get(sources[-1].recipe(task), candidates.get('context', first))
    recipes = [recipe for recipe in recipes if recipe.net in sources[0].nets]
    if not recipes:
        raise ValueError("The mean net cannot read 'HeteroData' or times: use net='context'")

    # The mean net joins where it can be afforded. All nets then read its slots.
    means = candidates.get('mean', []) if recipes[0].net == 'context' else []
    has_features = any(part.x or part.strings for part in graph.raw.parts)
    is_cheap = isinstance(task, Classes) and len(split.train.nodes) <= MAX_MEAN_LABELS
    joins = bool(means) and 'mean' in sources[0].nets and has_features and is_cheap
    if joins:
        recipes = [replace(recipe, **means[0].shared) for recipe in recipes] + means
    if is_new:
        _check_that_settings_act(call.overrides, recipes, sources, split)

    chosen = decided(recipes[0], graph, task, sources)
    if recipes[0].metric == 'auto':
        chosen['metric'] = sources[-1].metric(graph, task)
    if all(recipe.net != 'context' for recipe in recipes):
        chosen |= WITHOUT_CONTEXT
    # Nothing could choose between two nets, or the edges may matter by their attributes.
    if len(split.val.nodes) == 0 or not all('mean' in source.nets for source in sources):
        chosen['try_without_edges'] = False
    return [replace(recipe, **chosen, **_lengths(recipe, split, joins)) for recipe in recipes]


def _check_that_settings_act(
    given: dict[str, Any], recipes: list[Settings], sources: list[type[Source]], split: Split
) -> None:
    """Refuses settings that the model would ignore. A value that turns something off may stand."""
    graph = split.train.graph
    idle = set.intersection(*(set(source.ignores) for source in sources))
    idle |= set.intersection(*(set(IGNORED_BY_NET[recipe.net]) for recipe in recipes))
    if graph.node_type is not None:
        idle.add('flow')
    if isinstance(split.task, Regression):
        idle |= {'label_smoothing', 'temperature', 'balance', 'calibrate'}
    if names := sorted(name for name in idle & given.keys() if given[name] or name == 'second_hop'):
        raise ValueError(
            f'The settings {names} have no effect on the {recipes[0].net} net with this graph and '
            'these labels. Leave them out'
        )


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


def without_edges(recipes: list[Settings]) -> Settings:
    """Returns the recipe of a net that reads no edge, made from one of a fit's `recipes`."""
    base = next((recipe for recipe in recipes if recipe.consistency), recipes[0])
    normalizes = base.batch_norm or base.net == 'context'  # In place of its layer norm.
    return replace(base, net='mean', theta=1.0, batch_norm=normalizes)


def _lengths(recipe: Settings, split: Split, has_few_labels: bool) -> dict[str, Any]:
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
    if has_few_labels and recipe.net == 'context':  # Its best epoch then comes early.
        epochs = min(epochs, math.ceil(FEW_LABELS_PATIENCES * patience))
    found = {'batch_size': size, 'patience': patience, 'epochs': epochs}
    return {key: value for key, value in found.items() if getattr(recipe, key) == 'auto'}
