"""Brings the arguments and the pickled state of an earlier estimator to their current form.

The objects in such a state are the stand-ins of `pickles.py`, which have only their fields.
"""

from typing import Any

from ..typing import Stored

WITHOUT_CARDS = {'card_channels': 0, 'use_edge_attr': False, 'use_edge_type': False}
# Each preset that is gone stands for a current one with some overrides.
RETIRED: dict[str, Stored] = {
    'default/v1': {'preset': 'default', 'net': 'paper'},
    'default/v2': {'preset': 'default', **WITHOUT_CARDS},
    'best/v2': {'preset': 'best', **WITHOUT_CARDS},
}
PAPER_DEFAULTS = {'kernel_size': 2, 'fill': 'fuse', 'share_slots': False}
PUBLIC_ATTRIBUTES = ('seed', 'device', 'progress')
OLD_ATTRIBUTES = ('_params', '_candidates', '_preset', '_chosen', '_result', *PUBLIC_ATTRIBUTES)


def upgrade_call(params: Stored) -> Stored:
    """Returns an earlier estimator's arguments as they are written today.

    A retired preset is spelled out, and so is the net that the paper's settings used to imply.
    """
    params = {key: value for key, value in params.items() if key not in ('materialize', 'cached')}
    if params.get('consistency') is True:
        params['consistency'] = 1.0
    given = {key: params[key] for key in PAPER_DEFAULTS if key in params}
    if (given and 'net' not in params) or PAPER_DEFAULTS | given != PAPER_DEFAULTS:
        params['net'] = 'paper'
    now = RETIRED.get(params.get('preset', ''), {})
    return params | {key: value for key, value in now.items() if key != 'net' or key not in params}


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a pickled estimator's state in the form that `Estimator.__getstate__` gives."""
    if '_settings' in state:
        state = _of_first_release(state)
    elif '_params' in state:
        state = _of_second_release(state)
    return state if 'version' in state else state | {'params': upgrade_call(state['params'])}


def _of_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of an estimator that kept one `Settings`, with a model of format 1."""
    params = {key: state[key] for key in PUBLIC_ATTRIBUTES}
    params |= {'preset': 'default/v1', **vars(state['_settings'])}
    result = state['_result']
    model = None
    if result is not None:
        model = vars(result) | {'version': 1, 'weights': result.model.state_dict()}
        model |= {'settings': vars(result.settings), 'scaler': vars(result.scaler)}
    return {'params': params, 'model': model, 'live': {}, 'is_changed': False, 'others': {}}


def _of_second_release(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of an estimator that kept its arguments, with a model of format 2."""
    result = state.get('_result')
    model = None
    live = {}
    if result is not None:
        model = _model_of_format_2(result)
        live = {'metric': result.settings.metric, 'backend': result.settings.backend}
    return {
        'params': state['_params'] | {key: state[key] for key in ('seed', 'progress')},
        'model': model,
        'live': live,
        'is_changed': state['_chosen'] is None,
        'others': {key: value for key, value in state.items() if key not in OLD_ATTRIBUTES},
    }


def _model_of_format_2(result: Any) -> dict[str, Any]:
    """Returns what a file of format 2 would hold of the pickled model `result`."""
    members = [
        {'settings': vars(settings), 'weights': net.state_dict(), 'history': history}
        for settings, net, history in result.members
    ]
    old = result.encoder
    width, schema = old.inputs
    parts = {'schema': schema, 'gaps': old.gaps, 'scaler': old.scaler, 'describer': old.describer}
    encoder: Stored = {name: None if part is None else vars(part) for name, part in parts.items()}
    encoder |= {'width': width, 'profile': old.profile}
    encoder |= {'labels': old.labels, 'is_weighted': old.is_weighted}
    task = {'kind': type(result.task).__name__, 'fields': vars(result.task)}
    return {'version': 2, 'members': members, 'encoder': encoder, 'task': task, 'params': {}}
