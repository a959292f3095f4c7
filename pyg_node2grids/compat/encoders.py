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
    """A vocabulary from before format 4, in which a word is any run of letters and digits."""

    def split(self, text: str) -> list[str]:
        return re.findall(r'\w+', text.lower()) if self.kind == 'text' else super().split(text)


def upgrade_encoder(state: Stored) -> Stored:
    """Returns the `state_dict` of an encoder in the current format."""
    if state['version'] == 3:
        state = _from_3_to_4(state)
    if state['version'] == 4:
        state = _with_tags(state) | {'version': 5}
        question = state['needs'].pop('forecast', None)
        state |= {'profiles': [], 'trained': None}
        if (source := state['sources'][0])[TAG] == 'streams':
            source |= {'question': question, 'feeds': _feeds(source['extent'])}
            state['trained'] = {TAG: 'trained', 'until': source['extent']['until']}
    return state


def _feeds(extent: Stored) -> Stored:
    """Takes the first times and the pauses out of an `extent`, and returns them as feeds."""
    feeds = {table: {'pause': 3 * pause} for table, pause in extent.pop('quiet').items()}
    for table, first in extent.pop('first').items():
        feeds[table] = {'first': first, 'reach': (extent['until'] - first) / 2}
    return {table: {TAG: 'feed', **fields} for table, fields in feeds.items()}


def _with_tags(item: Any) -> Any:
    """Returns `item` with the name of each class replaced by its tag.

    Format 4 had that name under the key 'class', which may be the name of a user's column too.
    """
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
    """Returns the state of format 4, which has a list of sources in place of one flat record."""
    options = dict(old['options'])
    typed, task = old['typed'], old['task']
    fusion = options.pop('fusion')
    options |= {key: None if typed is None else typed[key] for key in ('node_type', 'time_attr')}
    learned = old['columns']
    scaler = learned['shift'], learned['scale'], learned['norm']
    columns = _columns(old, learned, scaler, learned['basis'])
    channels = _channels(old)

    common = {'columns': columns, 'is_weighted': old['is_weighted']}
    lengths = old['scale_check'] and tuple(old['scale_check'])
    sources = []
    if fusion is not None:
        sources.append({'class': 'PaperGrid', **common, 'channels': {}, 'lengths': lengths})
    elif 'slots' in channels:
        common |= {key: learned[key] for key in ('degree_mean', 'degree_spread', 'counts_words')}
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
    """Returns the arguments of the constructor of a pickled `GridEncoder`."""
    if 'arguments' in pickled:
        return pickled['arguments']
    options = {key: value for key, value in pickled['options'].items() if key != 'fusion'}
    return options | {key: pickled[key] for key in ('backend', 'task', 'device')}


def _needs(old: Stored) -> Stored:
    """Returns the `Needs` of an encoder of format 3."""
    typed = old['typed'] or {'relations': (), 'paths': (), 'known_links': None}
    relations = [typed['relations'][path[-1]] for path in typed['paths']]
    edge_types = tuple(value for relation in typed['relations'] for value in relation['edge_types'])
    attributes: dict[Any, tuple[str, ...]] = {}
    for store in (relation['store'] for relation in relations):
        types = {'edge_type': edge_types, 'node_type': typed['node_types']}
        type_keys = [key for key, values in types.items() if values]
        attributes[store] = (*typed['edge_keys'].get(store, ()), *type_keys)
    if old['is_weighted']:
        attributes[None] = (*attributes.get(None, ()), 'edge_weight')
    known_links = {}
    if (links := typed['known_links']) is not None:
        links = (links & LOW) << 32 | links >> 32 if relations[0]['is_flipped'] else links
        known_links[relations[0]['store']] = links, None
    fields = {'attributes': attributes, 'edge_types': edge_types, 'known_links': known_links}
    return {'class': 'Needs', **fields}


def _task(old: Stored) -> Stored:
    """Returns a task of format 3 in the form of format 4."""
    kind = old.pop('kind')
    if 'loss' in old:
        old['loss_name'] = old.pop('loss')
    return old | {'class': 'Counts' if old.get('loss_name') == 'poisson' else kind}


def _columns(inputs: Stored, steps: Stored, scaler: Any, basis: Any, offset: Any = None) -> Stored:
    """Returns the `Columns` of one type, whose parts format 3 kept apart.

    Args:
        inputs: The record with the schema, the width and the vocabularies.
        steps: The record with the gaps, the tails and the centre.
        scaler: The shift, the scale and the norm.
    """
    names = inputs['schema'] and dict(zip(*inputs['schema'], strict=True))
    vocabularies = tuple(
        {'class': 'Vocabulary', 'column': column, 'kind': kind, 'tokens': tokens}
        for column, kind, tokens in inputs['vocabularies']
    )
    schema = {'width': inputs['width'], 'names': names, 'vocabularies': vocabularies}
    return {
        'class': 'Columns',
        'schema': {'class': 'Schema', **schema},
        'gaps': steps['gaps'] and {'class': 'Gaps', **steps['gaps']},
        'tails': steps['tails'] and {'class': 'Tails', **steps['tails']},
        'center': steps['center'],
        'scaler': {'class': 'Scaler', **dict(zip(('shift', 'scale', 'norm'), scaler, strict=True))},
        'basis': basis,
        'offset': offset,
    }


def _relations(typed: Stored) -> Stored:
    """Returns the source for the typed part of format 3: `TimedRelations`, or `Relations`."""
    dropped = 'node_type', 'time_attr', 'label_delay', 'is_alone', 'known_links'
    source = {key: value for key, value in typed.items() if key not in dropped}
    for key in ('nodes', 'edges'):
        source[key] = {
            name: _columns(old, old['steps'], old['scaler'], old['basis'], old['offset'])
            for name, old in typed[key].items()
        }
    relations = [{'class': 'Relation', **old} for old in typed['relations']]
    source['spans'] = tuple(relation.pop('spans') for relation in relations)
    source['relations'] = tuple(relations)
    identities = typed['identities'].items()
    source['identities'] = {name: {'class': 'Identities', **old} for name, old in identities}
    if typed['time_attr'] is not None:
        return source | {'class': 'TimedRelations'}
    time_keys = 'spans', 'has_examples', 'dates', 'timed', 'are_dates', 'has_input_time'
    return {key: source[key] for key in source if key not in time_keys} | {'class': 'Relations'}


def _channels(old: Stored) -> Stored:
    """Returns each block's `Channels`. Format 3 derived a plain graph's from the options."""
    options, learned, typed = old['options'], old['columns'], old['typed']
    names, columns = old['schema'] or (range(old['width']), ())
    pairs = zip(names, columns, strict=False)
    flags = {f'{name} is missing' for name, column in pairs if name == column}
    features = max(sum(name not in flags for name in names), 1)
    features += sum(len(tokens) for *_, tokens in old['vocabularies'])
    for step, key in (('gaps', 'flagged'), ('tails', 'flagged'), ('tails', 'columns')):
        features += len(learned[step][key]) if learned[step] else 0

    is_alone = typed is not None and typed['is_alone']
    labels = old['task']['out_channels'] + 1 if options['use_labels'] and not is_alone else 0
    basis = learned['basis']
    summaries = 0 if basis is None else 1 + learned['counts_words'] + len(basis)
    blocks = plain_channels(features, labels, summaries, options['k'], options['card_channels'])
    blocks['center']['is_bag'] = learned['norm'] > 0
    if is_alone:
        del blocks['slots']
    blocks |= {} if typed is None else typed['channels']
    for name, (shift, scale) in old['block_scales'].items():
        if name in blocks:
            blocks[name] = blocks[name] | {'shift': shift, 'scale': scale}
    return {name: {'class': 'Channels', **block} for name, block in blocks.items()}


def plain_channels(features: int, labels: int, summaries: int, k: int, cards: int = 0) -> Stored:
    """Returns the fields of the `Channels` of each of a plain graph's blocks."""
    means = min(cards, summaries)
    center = {'features': features, 'columns': max(means, 1)}
    on_cards = {'columns': max(means, 1) + means, 'labels': 2 * labels if cards else labels}
    blocks = {
        'center': {'kind': 'center', 'rows': 1, **center},
        'slots': {'kind': 'slots', 'rows': k, **center, **on_cards},
    }
    if labels:
        blocks['labels'] = {'kind': 'labels', 'rows': 2, 'labels': labels}
    if summaries:
        blocks['summaries'] = {'kind': 'means', 'rows': 2, 'columns': summaries}
    return blocks
