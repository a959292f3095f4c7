"""Brings the pickled state of an estimator of release 0.1.0 or 0.2.0 to its current form.

The objects in such a state are the stand-ins of `pickles.py`, which have only their fields.
"""

from typing import Any

ATTRIBUTES = (
    '_params',
    '_candidates',
    '_preset',
    '_chosen',
    '_result',
    'seed',
    'device',
    'progress',
)


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """As from `Estimator.__getstate__`."""
    if '_settings' in state:
        return _of_first_release(state)
    if '_params' in state:
        return _of_second_release(state)
    return state


def _of_first_release(state: dict[str, Any]) -> dict[str, Any]:
    params = {key: state[key] for key in ('seed', 'device', 'progress')}
    params |= {'preset': 'default/v1', **vars(state['_settings'])}
    result = state['_result']
    model = None
    if result is not None:
        model = vars(result) | {'version': 1, 'weights': result.model.state_dict()}
        model |= {'settings': vars(result.settings), 'scaler': vars(result.scaler)}
    return {'params': params, 'model': model, 'live': {}, 'is_changed': False, 'others': {}}


def _of_second_release(state: dict[str, Any]) -> dict[str, Any]:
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
        'others': {key: value for key, value in state.items() if key not in ATTRIBUTES},
    }


def _model_of_format_2(result: Any) -> dict[str, Any]:
    members = [
        {'settings': vars(settings), 'weights': net.state_dict(), 'history': history}
        for settings, net, history in result.members
    ]
    old = result.encoder
    width, schema = old.inputs
    parts = {'schema': schema, 'gaps': old.gaps, 'scaler': old.scaler, 'describer': old.describer}
    encoder: dict[str, Any] = {
        name: None if part is None else vars(part) for name, part in parts.items()
    }
    encoder |= {'width': width, 'profile': old.profile}
    encoder |= {'labels': old.labels, 'is_weighted': old.is_weighted}
    task = {'kind': result.task.kind, 'fields': vars(result.task)}
    return {'version': 2, 'members': members, 'encoder': encoder, 'task': task, 'params': {}}
