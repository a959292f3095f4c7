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
# What the encoder's settings were before they had a name.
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
    from ..estimators.fit import Run


def upgrade(saved: Stored) -> Stored:
    if saved['version'] == 1:
        saved = _from_1_to_2(saved)
    if saved['version'] == 2:
        saved = _from_2_to_3(saved)
    if saved['version'] == 3:
        saved = _from_3_to_4(saved)
    if saved['version'] == 4:
        saved = _from_4_to_5(saved)
    return saved


def _from_1_to_2(saved: Stored) -> Stored:
    weights = saved['weights']
    width = paper_names(weights)['slot_conv.weight'].size(1)
    encoder = dict.fromkeys(['schema', 'gaps', 'describer', 'profile'])
    encoder |= {'scaler': saved['scaler'], 'width': width, 'labels': 0}
    encoder['is_weighted'] = False
    task = {
        'kind': 'MultiLabel' if saved['multi_label'] else 'Classes',
        'fields': {'out_channels': len(weights['lin2.weight']), 'names': None, 'prior': ()},
    }
    content = {
        'version': 2,
        'members': [{key: saved[key] for key in ('settings', 'weights', 'history')}],
        'encoder': encoder,
        'task': task,
        'params': {'preset': 'default/v1', **saved['settings']},
    }
    if 'training' in saved:  # The file does not say which call wrote it.
        content['training'] = saved['training'] | {'call': {}}
    return content


def _from_2_to_3(saved: Stored) -> Stored:
    labels = saved['encoder']['labels']
    members = []
    for member in saved['members']:
        weights = member['weights']
        if _has_blocks(member['settings']):
            weights = grid_net_weights(weights, labels)
        members.append(member | {'weights': weights, 'score': None})
    content = {
        'version': 3,
        'members': members,
        'encoder': _encoder(saved),
        'params': saved['params'],
    }
    if 'training' in saved:
        content['training'] = _training(saved)
    return content


def _has_blocks(settings: Stored) -> bool:
    return settings.get('net', 'paper') != 'paper'


def _encoder(saved: Stored) -> Stored:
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
    """They were kept in the net."""
    scales = {}
    for member in saved['members']:
        weights = grid_net_weights(member['weights'], saved['encoder']['labels'])
        for name in ('labels', 'summaries'):
            if f'means.{name}.standardize.shift' in weights:
                parts = (weights[f'means.{name}.standardize.{key}'] for key in ('shift', 'scale'))
                scales[name] = tuple(tuple(part.flatten().tolist()) for part in parts)
    return scales


def _training(saved: Stored) -> Stored:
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
    """Format 2 has the settings of only the nets that were begun. The others are of 'best'."""
    recipes = [member['settings'] for member in saved['members']]
    if len(recipes) == saved['training'].get('num_members', 1):
        return recipes
    lead = recipes[0]
    table = json.loads(resources.files(__package__).joinpath('best_of_format_2.json').read_text())
    kept = [*ENCODER_OPTIONS, 'neighbor_dropout', 'inductive', 'metric', 'class_weight']
    kept += ['batch_size', 'epochs', 'patience', *(key for key in saved['params'] if key != 'net')]
    shared = {key: value for key, value in lead.items() if key in kept}
    return recipes + [recipe | shared for recipe in table[lead['net']][len(recipes) :]]


def _from_3_to_4(saved: Stored) -> Stored:
    def explicit(settings: Stored) -> Stored:
        return (
            ENCODER_OPTIONS
            | settings
            | ({'consistency': 1.0} if settings.get('consistency') is True else {})
        )

    content = saved | {
        'version': 4,
        'lacks_metric': False,
        'members': [
            member | {'settings': explicit(member['settings'])} for member in saved['members']
        ],
        'encoder': saved['encoder'] | {'version': 3},
        'params': upgrade_call(saved.get('params', {})),
    }
    if (training := saved.get('training')) is not None:
        call = upgrade_call(training['call'])
        if training['call'].get('preset') in RETIRED:  # Any preset may go on with its recipes.
            call = {
                key: value
                for key, value in training['call'].items()
                if key in call and key != 'preset'
            }
        content['training'] = training | {
            'call': call,
            'recipes': list(map(explicit, training['recipes'])),
        }
    return content


def _from_4_to_5(saved: Stored) -> Stored:
    content = saved | {'version': 5, 'encoder': upgrade_encoder(saved['encoder']), 'seed': None}
    if (training := saved.get('training')) is not None:
        step = training['step'] | {'moments': paper_names(training['step']['moments'])}
        content |= {'training': training | {'step': step}, 'seed': training['seed']}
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
