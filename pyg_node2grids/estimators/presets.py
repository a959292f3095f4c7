"""From a preset's name and the user's overrides to the settings of each net that is trained.

An entry of `presets.json` is a recipe, or has `recipes`: for each net that may lead, a list of
changes to the recipe of that net in its `base`, on top of the `changes` that all such nets share.
The presets of earlier releases are in `compat/`.
"""

import json
import math
from dataclasses import fields, replace
from functools import cache
from importlib import resources
from typing import Any

import torch

from ..checks import check_choice
from ..encoding.relations.reading import how_to_read
from ..graph.graph import Graph
from ..graph.masks import Split
from ..tasks import Classes
from .settings import SHAPING, SHARED, Settings

PAPER_ONLY = ('kernel_size', 'fill', 'share_slots')
MIN_PATIENCE, MIN_LONG_PATIENCE = 5, 3  # Epochs.
PATIENCE_STEPS, STEPS_WITHOUT_VALIDATION = 150, 600
STEPS_PER_EPOCH, MAX_BATCH_SIZE = 100, 4096

Candidates = dict[str, list[Settings]]


@cache
def _table(path: str) -> dict[str, Any]:
    return json.loads(resources.files('pyg_node2grids').joinpath(path).read_text())


def all_presets() -> dict[str, Any]:
    return _table('estimators/presets.json') | _table('compat/presets_v2.json')


def candidates(preset: str, overrides: dict[str, Any]) -> Candidates:
    """The recipes that a problem may get, by the net that leads them."""
    presets = all_presets()
    check_choice('preset', preset, presets)
    overrides = _known(overrides)
    entry = presets[preset]
    if _asks_for_papers_net(overrides):
        if 'recipes' in entry or 'net' in entry:
            name = preset.removesuffix('/v2')
            entry = presets.get(f'{name}/v1') or _table('compat/presets_v1.json').get(name)
        if entry is None:
            raise ValueError(f"{list(PAPER_ONLY)} and net='paper' do not apply to '{preset}'")
        overrides['net'] = 'paper'
    if 'recipes' not in entry:
        settings = Settings(**entry | _without_open(overrides))
        return {settings.net: [settings]}

    net = overrides.get('net', 'auto')
    check_choice('net', net, ('auto', 'paper', *entry['recipes']))
    overrides = {key: value for key, value in explicit(overrides).items() if key != 'net'}
    if net != 'auto' or 'epochs' in overrides:  # The call has fixed what is trained.
        overrides.setdefault('try_without_edges', False)
    if 'epochs' in overrides or 'patience' in overrides:  # They count rounds, as is usual.
        overrides.setdefault('epoch_steps', 1)
    found = {}
    bases = {
        name: members[0] | entry.get('changes', {}).get(name, {})
        for name, members in presets[entry.get('base', preset)]['recipes'].items()
    }
    for lead, members in entry['recipes'].items():
        recipes = [bases[member.get('net', lead)] | member for member in members]
        first = Settings(**recipes[0] | overrides)
        shared = {key: getattr(first, key) for key in SHARED}
        found[lead] = [Settings(**recipe | overrides | shared) for recipe in recipes]
    return found if net == 'auto' else {net: found[net]}


def _asks_for_papers_net(overrides: dict[str, Any]) -> bool:
    """By its name, or by a setting that only it has. Beside another name, a default is harmless."""
    given = [key for key in PAPER_ONLY if key in overrides]
    if 'net' not in overrides:
        return len(given) > 0
    return overrides['net'] == 'paper' or any(
        overrides[key] != getattr(Settings, key) for key in given
    )


def of_first_release(preset: str, overrides: dict[str, Any]) -> Settings | None:
    """What the same call meant in release 0.1.0."""
    entry = _table('compat/presets_v1.json').get(preset.removesuffix('/v1'))
    if entry is None:
        return None
    return Settings(**entry | _without_open(_known(overrides)))


def continued(settings: Settings, overrides: dict[str, Any]) -> Settings:
    """The settings of a fitted net, with the overrides that its weights can follow."""
    given = explicit(overrides)
    # These allow, and the first fit has decided.
    for key in ('use_labels', 'summaries', 'use_edge_attr', 'use_edge_type'):
        if given.get(key):
            del given[key]
    changed = replace(settings, **given)
    if differing := [key for key in SHAPING if getattr(changed, key) != getattr(settings, key)]:
        raise ValueError(f"'warm_start' keeps the fitted net, so {differing} cannot change")
    return changed


def _known(overrides: dict[str, Any]) -> dict[str, Any]:
    # Neither of these changes a result of an estimator.
    overrides = {key: v for key, v in overrides.items() if key not in ('materialize', 'cached')}
    names = [field.name for field in fields(Settings)]
    if unknown := sorted(set(overrides) - set(names)):
        raise ValueError(f'Unknown settings {unknown}. The settings are {sorted(names)}')
    return overrides


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == 'auto'


def explicit(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _known(overrides).items() if not _is_auto(value)}


def _without_open(overrides: dict[str, Any]) -> dict[str, Any]:
    """Leaves to the preset what `common_settings` has left open."""
    own = ('weight_decay', 'consistency', 'scaling', 'autocast', 'backend')
    return {key: value for key, value in overrides.items() if key in own or not _is_auto(value)}


def common_settings(options: Candidates) -> dict[str, Any]:
    """The settings of the leading net, with 'auto' for those that depend on the problem."""
    first, *others = (vars(recipes[0]) for recipes in options.values())
    return {
        key: value if all(other[key] == value for other in others) else 'auto'
        for key, value in first.items()
    }


def choose(options: Candidates, split: Split, overrides: dict[str, Any]) -> list[Settings]:
    """Picks the recipes from what the training labels and the graph show."""
    graph = split.train.graph
    recipes = next(iter(options.values()))
    reading = how_to_read(graph, recipes[0].encoder_options())
    if reading.is_alone:  # Only the context net has a layer for each block.
        recipes = [s for s in options.get('context', recipes) if s.net == 'context']
        if not recipes:
            raise ValueError("The mean net cannot read 'HeteroData' or times: use net='context'")
    elif len(options) > 1:
        edges = graph.edges(recipes[0].flow)
        has_few = _has_few_labels(split) and edges.flaw_of_weights() is None
        is_mean = has_few and not _edges_mislead(split, edges.source, edges.target)
        recipes = options['mean' if is_mean else 'context']
        if reading.is_typed and all(recipe.net == 'mean' for recipe in recipes):
            recipes = _with_context_net(recipes[0], options['context'][0], split)
    has_labels = recipes[0].encoder_options().gives_labels(graph, split.task)
    given = set(explicit(overrides))
    # Nothing could choose between two nets, or the edges may matter by their attributes.
    if len(split.val.nodes) == 0 or reading.is_typed:
        recipes = [replace(recipe, try_without_edges=False) for recipe in recipes]
    return [
        replace(s, use_labels=s.use_labels and has_labels, **_lengths(s, split, given))
        for s in for_graph(recipes, graph)
    ]


def _with_context_net(mean: Settings, context: Settings, split: Split) -> list[Settings]:
    """The mean net suits few labels, but reads no typed block. Validation chooses, if it can."""
    if len(split.val.nodes) == 0:
        return [context]
    return [mean, replace(context, **{key: getattr(mean, key) for key in SHARED})]


def without_edges(
    lead: Settings, options: Candidates, split: Split, overrides: dict[str, Any]
) -> Settings:
    """The recipe of a net that reads each node's own features alone, from the grids of `lead`."""
    if lead.net == 'context' and 'mean' in options and _has_few_labels(split):
        shared = {key: getattr(lead, key) for key in SHARED}
        lead = replace(choose({'mean': options['mean']}, split, overrides)[0], **shared)
    normalizes = lead.batch_norm or lead.net == 'context'  # In place of its layer norm.
    return replace(lead, net='mean', theta=1.0, batch_norm=normalizes)


def for_graph(recipes: list[Settings], graph: Graph) -> list[Settings]:
    """Decides what needs no label: the ranking, and whether any net reads means and cards."""
    lead = recipes[0]
    chosen: dict[str, Any] = {}
    if not any(recipe.net == 'context' for recipe in recipes):
        chosen = {'use_labels': False, 'summaries': False, 'card_channels': 0}
        chosen |= {'use_edge_attr': False, 'use_edge_type': False}
    if lead.rank == 'auto':
        chosen['rank'] = graph.suitable_rank(lead.flow)
    return [replace(recipe, **chosen) for recipe in recipes]


def _has_few_labels(split: Split) -> bool:
    """Too few to train the context net, and too thinly spread to be of use as input."""
    graph = split.train.graph
    count = len(split.train.nodes)
    if not isinstance(split.task, Classes) or not graph.inputs.has_features:
        return False
    per_class, rate = count / len(split.train.y.unique()), count / graph.num_nodes
    return per_class < 50 and rate < 0.2


def _edges_mislead(split: Split, source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether enough edges join training nodes to show that they seldom share a class."""
    y = torch.full((split.train.graph.num_nodes,), -1).index_put_(
        (split.train.nodes,), split.train.y
    )
    is_labelled = (y >= 0).to(source.device)
    y = y.to(source.device)
    both = is_labelled[source] & is_labelled[target] & (source != target)
    source = source[both].long()
    target = target[both].long()
    pairs = (source.minimum(target) << 32 | source.maximum(target)).unique()
    agree = (y[pairs >> 32] == y[pairs & 2**32 - 1]).double().mean()
    chance = sum(share**2 for share in split.task.prior)
    return len(pairs) >= 15 and bool(agree - chance < 0.2 * (1 - chance))


def _lengths(recipe: Settings, split: Split, given: set[str]) -> dict[str, Any]:
    """Our nets learn in a number of steps, however many of them make an epoch."""
    if recipe.net == 'paper' or recipe.patience is None:
        return {}
    count = len(split.train.nodes)
    size = recipe.batch_size
    if 'batch_size' not in given:
        size = min(max(size, count // STEPS_PER_EPOCH), MAX_BATCH_SIZE)
    rounds = replace(recipe, batch_size=size).rounds(count)
    steps = rounds * math.ceil(count / size)
    patience = max(math.ceil(PATIENCE_STEPS / steps), MIN_PATIENCE)
    if recipe.epoch_steps > 1:  # Its patience is in epochs of that length.
        patience = max(math.ceil(recipe.patience * recipe.epoch_steps / steps), MIN_LONG_PATIENCE)
    found = {'batch_size': size, 'patience': patience, 'epochs': math.ceil(recipe.epochs / rounds)}
    if len(split.val.nodes) == 0:
        found['epochs'] = min(max(STEPS_WITHOUT_VALIDATION // steps, 20), found['epochs'])
    return {key: value for key, value in found.items() if key not in given}
