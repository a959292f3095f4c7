"""Brings the state of an encoder of format 3 or 4 to the current form."""

import re
from typing import Any

from ..encoding.blocks import PLAIN
from ..features.tokens import Vocabulary
from ..files import TAG, stored_as
from ..graph import LOW
from ..typing import Stored


@stored_as('vocabulary_of_runs')
class VocabularyOfRuns(Vocabulary):
    """Before format 4, a word was any run of letters and digits."""

    def split(self, text: str) -> list[str]:
        return re.findall(r'\w+', text.lower()) if self.kind == 'text' else super().split(text)


def upgrade_encoder(state: Stored) -> Stored:
    if state['version'] == 3:
        state = _from_3_to_4(state)
    if state['version'] == 4:
        state = _with_tags(state) | {'version': 5}
        question = state['needs'].pop('forecast', None)
        if state['sources'][0][TAG] == 'streams':
            state['sources'][0]['question'] = question
    return state


def _with_tags(item: Any) -> Any:
    """Format 4 had a class's name under the key 'class', which a user's column may have too."""
    if isinstance(item, (list, tuple)):
        return type(item)(map(_with_tags, item))
    if not isinstance(item, dict):
        return item
    if not isinstance(name := item.get('class'), str):
        return {key: _with_tags(value) for key, value in item.items()}
    fields = {key: value for key, value in item.items() if key != 'class'}
    if name == 'Vocabulary' and not fields.pop('knows_scripts', False):
        name = 'VocabularyOfRuns'
    columns = {'names': fields.pop('names')} if name == 'Schema' else {}
    return {TAG: re.sub(r'\B([A-Z])', r'_\1', name).lower()} | _with_tags(fields) | columns


def _from_3_to_4(old: Stored) -> Stored:
    options, typed, task = dict(old['options']), old['typed'], old['task']
    fusion = options.pop('fusion')
    options |= {key: None if typed is None else typed[key] for key in ('node_type', 'time_attr')}
    own = old['columns']
    columns = _columns(old, own, (own['shift'], own['scale'], own['norm']), own['basis'])
    channels = _channels(old)

    common = {'columns': columns, 'is_weighted': old['is_weighted']}
    lengths = old['scale_check'] and tuple(old['scale_check'])
    sources = []
    if fusion is not None:
        sources.append({'class': 'PaperGrid', **common, 'channels': {}, 'lengths': lengths})
    elif 'slots' in channels:
        common |= {key: own[key] for key in ('degree_mean', 'degree_spread', 'counts_words')}
        common['channels'] = {name: channels.pop(name) for name in PLAIN if name in channels}
        sources.append({'class': 'Neighborhood', **common})
    if typed is not None:
        sources.append(_relations(typed) | {'columns': columns, 'channels': channels})
    return {
        'version': 4,
        'settings': {'class': 'EncoderSettings', **options},
        'fusion': fusion and {'class': 'Fusion', 'theta': fusion[0], 'fill': fusion[1]},
        'task': task and _task(dict(task)),
        'sources': sources,
        'needs': _needs(old),
    }


def encoder_arguments(pickled: Stored) -> Stored:
    """Those of a pickled `GridEncoder`."""
    if 'arguments' in pickled:
        return pickled['arguments']
    options = {key: value for key, value in pickled['options'].items() if key != 'fusion'}
    return options | {key: pickled[key] for key in ('backend', 'task', 'device')}


def _needs(old: Stored) -> Stored:
    typed = old['typed'] or {'relations': (), 'paths': (), 'known_links': None}
    relations = [typed['relations'][path[-1]] for path in typed['paths']]
    edge_types = tuple(value for each in typed['relations'] for value in each['edge_types'])
    attributes: dict[Any, tuple[str, ...]] = {}
    for store in (each['store'] for each in relations):
        of_types = ['edge_type'] * bool(edge_types) + ['node_type'] * bool(typed['node_types'])
        attributes[store] = (*typed['edge_keys'].get(store, ()), *of_types)
    if old['is_weighted']:
        attributes[None] = (*attributes.get(None, ()), 'edge_weight')
    known_links = {}
    if (links := typed['known_links']) is not None:
        links = (links & LOW) << 32 | links >> 32 if relations[0]['is_flipped'] else links
        known_links[relations[0]['store']] = links, None
    found = {'attributes': attributes, 'edge_types': edge_types, 'known_links': known_links}
    return {'class': 'Needs', **found}


def _task(old: Stored) -> Stored:
    kind = old.pop('kind')
    if 'loss' in old:
        old['loss_name'] = old.pop('loss')
    return old | {'class': 'Counts' if old.get('loss_name') == 'poisson' else kind}


def _columns(inputs: Stored, steps: Stored, scaler: Any, basis: Any, offset: Any = None) -> Stored:
    names = inputs['schema'] and dict(zip(*inputs['schema'], strict=True))
    vocabularies = tuple(
        {'class': 'Vocabulary', 'column': column, 'kind': kind, 'tokens': tokens}
        for column, kind, tokens in inputs['vocabularies']
    )
    return {
        'class': 'Columns',
        'schema': {
            'class': 'Schema',
            'width': inputs['width'],
            'names': names,
            'vocabularies': vocabularies,
        },
        'gaps': steps['gaps'] and {'class': 'Gaps', **steps['gaps']},
        'tails': steps['tails'] and {'class': 'Tails', **steps['tails']},
        'center': steps['center'],
        'scaler': {'class': 'Scaler', **dict(zip(('shift', 'scale', 'norm'), scaler, strict=True))},
        'basis': basis,
        'offset': offset,
    }


def _relations(typed: Stored) -> Stored:
    dropped = 'node_type', 'time_attr', 'label_delay', 'is_alone', 'known_links'
    found = {key: value for key, value in typed.items() if key not in dropped}
    for key in ('nodes', 'edges'):
        found[key] = {
            name: _columns(old, old['steps'], old['scaler'], old['basis'], old['offset'])
            for name, old in typed[key].items()
        }
    relations = [{'class': 'Relation', **old} for old in typed['relations']]
    found['spans'] = tuple(relation.pop('spans') for relation in relations)
    found['relations'] = tuple(relations)
    found['identities'] = {
        name: {'class': 'Identities', **old} for name, old in typed['identities'].items()
    }
    if typed['time_attr'] is not None:
        return found | {'class': 'TimedRelations'}
    of_times = 'spans', 'has_examples', 'dates', 'timed', 'are_dates', 'has_input_time'
    return {key: found[key] for key in found if key not in of_times} | {'class': 'Relations'}


def _channels(old: Stored) -> Stored:
    """Format 3 worked those of a plain graph out from the options."""
    options, own, typed = old['options'], old['columns'], old['typed']
    names, columns = old['schema'] or (range(old['width']), ())
    flags = {
        f'{name} is missing' for name, column in zip(names, columns, strict=False) if name == column
    }
    features = max(sum(name not in flags for name in names), 1)
    features += sum(len(tokens) for *_, tokens in old['vocabularies'])
    for step, key in (('gaps', 'flagged'), ('tails', 'flagged'), ('tails', 'columns')):
        features += len(own[step][key]) if own[step] else 0

    is_alone = typed is not None and typed['is_alone']
    labels = old['task']['out_channels'] + 1 if options['use_labels'] and not is_alone else 0
    summaries = 0 if own['basis'] is None else 1 + own['counts_words'] + len(own['basis'])
    found = plain_channels(features, labels, summaries, options['k'], options['card_channels'])
    found['center']['is_bag'] = own['norm'] > 0
    if is_alone:
        del found['slots']
    found |= {} if typed is None else typed['channels']
    scales = {
        name: {'shift': pair[0], 'scale': pair[1]} for name, pair in old['block_scales'].items()
    }
    return {
        name: {'class': 'Channels', **block, **scales.get(name, {})}
        for name, block in found.items()
    }


def plain_channels(features: int, labels: int, summaries: int, k: int, cards: int = 0) -> Stored:
    """The fields of each block's `Channels`."""
    means = min(cards, summaries)
    own = {'features': features, 'columns': max(means, 1)}
    on_cards = {'columns': max(means, 1) + means, 'labels': 2 * labels if cards else labels}
    found = {
        'center': {'kind': 'center', 'rows': 1, **own},
        'slots': {'kind': 'slots', 'rows': k, **own, **on_cards},
    }
    if labels:
        found['labels'] = {'kind': 'labels', 'rows': 2, 'labels': labels}
    if summaries:
        found['summaries'] = {'kind': 'means', 'rows': 2, 'columns': summaries}
    return found
