"""Brings the content of a model or checkpoint of an earlier format to the current format."""

import json
import zlib
from importlib import resources
from typing import TYPE_CHECKING

import torch

from ..features import ScaledFeatures
from ..graph import Split
from ..typing import Stored
from .calls import RETIRED, upgrade_call
from .encoders import upgrade_encoder
from .nets import grid_net_weights, paper_names, renamed, reshaped

BUFFERS = ('shift', 'scale', 'running_mean', 'running_var', 'num_batches_tracked')
# An encoder behaved as with these values in the formats that lacked the setting.
ENCODER_OPTIONS = {
    'k': 16,
    'rank': 'degree',
    'second_hop': True,
    'flow': 'source_to_target',
    'scaling': 'auto',
    'missing': 'auto',
    'use_labels': False,
    'summaries': False,
    'card_channels': 0,
    'split': 0,
    'use_edge_attr': False,
    'use_edge_type': False,
}
if TYPE_CHECKING:
    from ..estimators.run import Run


def upgrade(saved: Stored) -> Stored:
    """Returns the content of a file in the current format, by one migration after another."""
    migrations = {1: _from_1_to_2, 2: _from_2_to_3, 3: _from_3_to_4, 4: _from_4_to_5}
    while saved['version'] in migrations:
        saved = migrations[saved['version']](saved)
    return saved


def _from_1_to_2(saved: Stored) -> Stored:
    """Makes the one net of format 1 a member, beside an encoder and a task."""
    weights = saved['weights']
    width = paper_names(weights)['slot_conv.weight'].size(1)
    encoder = dict.fromkeys(['schema', 'gaps', 'describer', 'profile'])
    encoder |= {'scaler': saved['scaler'], 'width': width, 'labels': 0, 'is_weighted': False}
    fields = {'out_channels': len(weights['lin2.weight']), 'names': None, 'prior': ()}
    task = {'kind': 'MultiLabel' if saved['multi_label'] else 'Classes', 'fields': fields}
    member = {key: saved[key] for key in ('settings', 'weights', 'history')}
    content = {'version': 2, 'members': [member], 'encoder': encoder, 'task': task}
    content['params'] = {'preset': 'default/v1', **saved['settings']}
    if 'training' in saved:  # The file does not say which call wrote it.
        content['training'] = saved['training'] | {'call': {}}
    return content


def _from_2_to_3(saved: Stored) -> Stored:
    """Gives the weights the names of `GridNet`, and moves the task into the encoder."""
    labels = saved['encoder']['labels']
    members = []
    for member in saved['members']:
        weights = member['weights']
        if _has_blocks(member['settings']):
            weights = grid_net_weights(weights, labels)
        members.append(member | {'weights': weights, 'score': None})
    encoder = _encoder(saved)
    content = {'version': 3, 'members': members, 'encoder': encoder, 'params': saved['params']}
    if 'training' in saved:
        content['training'] = _training(saved)
    return content


def _has_blocks(settings: Stored) -> bool:
    """Whether the net of these `settings` reads blocks, as all but the paper's do."""
    return settings.get('net', 'paper') != 'paper'


def _encoder(saved: Stored) -> Stored:
    """Returns the encoder of a model of format 2 in the form of format 3."""
    old, settings = saved['encoder'], saved['members'][0]['settings']
    options = {key: settings.get(key, default) for key, default in ENCODER_OPTIONS.items()}
    options['use_labels'] = old['labels'] > 0
    options['fusion'] = None if _has_blocks(settings) else (settings['theta'], settings['fill'])
    describer = old['describer'] or {'basis': None, 'degree_mean': 0.0, 'degree_spread': 1.0}
    schema = old['schema']
    inputs = {'gaps': old['gaps'], 'tails': None, 'center': None}
    return {
        'options': options,
        'typed': None,
        'width': old['width'],
        'schema': None if schema is None else (schema['names'], schema['columns']),
        'vocabularies': [],
        'columns': {**inputs, **old['scaler'], **describer, 'counts_words': False},
        'task': {'kind': saved['task']['kind'], **saved['task']['fields']},
        'is_weighted': old['is_weighted'],
        'scale_check': old['profile'],
        'block_scales': _block_scales(saved),
    }


def _block_scales(saved: Stored) -> Stored:
    """Returns the shift and the scale of each block of means, which format 2 kept in the nets."""
    scales = {}
    for member in saved['members']:
        weights = grid_net_weights(member['weights'], saved['encoder']['labels'])
        for name in ('labels', 'summaries'):
            if f'means.{name}.standardize.shift' in weights:
                parts = (weights[f'means.{name}.standardize.{key}'] for key in ('shift', 'scale'))
                scales[name] = tuple(tuple(part.flatten().tolist()) for part in parts)
    return scales


def _training(saved: Stored) -> Stored:
    """Returns the state of training of a checkpoint of format 2 in the form of format 3."""
    old, members = saved['training'], saved['members']
    has_blocks = _has_blocks(members[-1]['settings'])

    # The optimiser knew the parameters by their position, with the attention last.
    names = [name for name in old['model'] if name.rpartition('.')[2] not in BUFFERS]
    names.sort(key=lambda name: name == 'attention')
    moments = {}
    for position, state in old['optimizer']['state'].items():
        name = names[position]
        new_name = renamed(name) if has_blocks else name
        moments[new_name] = {key: reshaped(name, value) for key, value in state.items()}

    step = {'moments': moments, 'class_shares': old.get('shares')}
    for key in ('model', 'averaged'):
        step[key] = old[key]
        if has_blocks:
            step[key] = grid_net_weights(old[key], saved['encoder']['labels'])
    return {
        'call': old.get('call', saved['params']),
        'recipes': _recipes(saved),
        'num_finished': len(members) - 1,
        'seed': old['seed'],
        'data': old['data'],
        'step': step,
    }


def _recipes(saved: Stored) -> list[Stored]:
    """Returns the settings of all nets of a run of format 2.

    That format has the settings of only the nets that were begun. The others are those that the
    preset 'best' had then.
    """
    recipes = [member['settings'] for member in saved['members']]
    if len(recipes) == saved['training'].get('num_members', 1):
        return recipes
    lead = recipes[0]
    best = json.loads(resources.files(__package__).joinpath('best_of_format_2.json').read_text())
    kept = [*ENCODER_OPTIONS, 'neighbor_dropout', 'inductive', 'metric', 'class_weight']
    kept += ['batch_size', 'epochs', 'patience', *(key for key in saved['params'] if key != 'net')]
    shared = {key: value for key, value in lead.items() if key in kept}
    return recipes + [recipe | shared for recipe in best[lead['net']][len(recipes) :]]


def _from_3_to_4(saved: Stored) -> Stored:
    """Spells out the settings and the presets that format 3 left to the defaults of its release."""
    members = [member | {'settings': _explicit(member['settings'])} for member in saved['members']]
    content = saved | {'version': 4, 'lacks_metric': False, 'members': members}
    content['encoder'] = saved['encoder'] | {'version': 3}
    content['params'] = upgrade_call(saved.get('params', {}))
    if (training := saved.get('training')) is not None:
        call = upgrade_call(training['call'])
        if training['call'].get('preset') in RETIRED:  # Any preset may go on with its recipes.
            kept = call.keys() - {'preset'}
            call = {key: value for key, value in training['call'].items() if key in kept}
        recipes = list(map(_explicit, training['recipes']))
        content['training'] = training | {'call': call, 'recipes': recipes}
    return content


def _explicit(settings: Stored) -> Stored:
    """Returns a net's settings with all those of the encoder, and with `consistency` a number."""
    settings = ENCODER_OPTIONS | settings
    if settings.get('consistency') is True:
        settings['consistency'] = 1.0
    return settings


def _from_4_to_5(saved: Stored) -> Stored:
    """Tags the encoder's classes, renames the optimiser's moments, and adds the seed."""
    content = saved | {'version': 5, 'encoder': upgrade_encoder(saved['encoder'])}
    content |= {'seed': None, 'mix': None}
    if (training := saved.get('training')) is not None:
        step = training['step'] | {'moments': paper_names(training['step']['moments'])}
        content['training'] = training | {'step': step, 'weights': None}
        content['seed'] = training['seed']
    return content


def is_same_data(stored: str | int, run: 'Run', split: Split) -> bool:
    """Whether `run` reads the data whose fingerprint a checkpoint has `stored`."""
    if isinstance(stored, str):
        return stored == run.fingerprint

    # Format 1 has a checksum of the nodes, their slots and labels, and 16 rows of features.
    train = run.train.grids[: len(run.train.y)]
    assert isinstance(train.x, ScaledFeatures)
    slots = train.slots.cpu()
    if run.recipes[0].inductive:
        slots = torch.where(slots < 0, slots, split.train.masked[slots].int())
    rows = train.x.x.take(train.centers[:16]).dense().detach().float()
    tensors = [rows, split.train.nodes, slots, run.train.y]
    if run.val is not None:
        tensors += [run.val.grids.centers, run.val.grids.slots, run.val.y]
    return stored == zlib.crc32(b''.join(t.cpu().numpy().tobytes() for t in tensors))
