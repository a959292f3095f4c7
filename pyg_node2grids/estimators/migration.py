"""Reads models and checkpoints of format version 1."""

import zlib
from typing import Any

import torch

from ..training.prepare import Problem


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """The same content in the current format."""
    if saved['version'] > 1:
        return saved
    weights = saved['weights']
    encoder = dict.fromkeys(['schema', 'gaps', 'describer', 'profile'])
    encoder |= {'scaler': saved['scaler'], 'width': weights['conv.weight'].size(1), 'labels': 0}
    encoder['is_weighted'] = False
    task = {
        'kind': 'MultiLabel' if saved['multi_label'] else 'Classes',
        'fields': {'out_channels': len(weights['lin2.weight'])},
    }
    content = {
        'members': [{key: saved[key] for key in ('settings', 'weights', 'history')}],
        'encoder': encoder,
        'task': task,
        'params': {'preset': 'default/v1', **saved['settings']},
    }
    if 'training' in saved:
        content['training'] = saved['training'] | {'released_presets': True}
    return content


def fingerprint_v1(problem: Problem) -> int:
    """A checksum of the nodes, their slots and labels, and 16 rows of features."""
    train, val, count = problem.train, problem.val, problem.num_labelled
    nodes, ids = train.nodes[:count], train.slots.ids[:count].cpu()
    crc = zlib.crc32(train.x.take(nodes[:16]).dense().detach().float().cpu().numpy().tobytes())
    if problem.origin is not None:
        nodes, ids = problem.origin[nodes], torch.where(ids < 0, ids, problem.origin[ids].int())
    tensors: list[Any] = [nodes, ids, None if train.y is None else train.y[:count]]
    for tensor in tensors + ([] if val is None else [val.nodes, val.slots.ids, val.y]):
        crc = zlib.crc32(tensor.cpu().numpy().tobytes(), crc)
    return crc
