"""Brings the weights and the pickles of earlier nets to their current form.

Up to release 0.3.0, the paper's net read the sum over its positions, with ELU. Such weights have a
0 in the buffer `positions`. Up to release 0.4.0 its convolution was named `conv`, so by that name
old weights are told from today's parameters without their buffers.
"""

import re
from typing import Any

import torch
from torch import Tensor

from ..selection import Selection

# These patterns map the names in release 0.2.0's context net and mean net to those in `GridNet`.
RENAMED = {
    r'conv\.': 'slots.conv.',
    r'notes$': 'slots.cards',
    r'mix$': 'slots.mix',
    r'center\.(?=weight|bias)': 'center.conv.',
    r'center_degree$': 'center.columns',
    r'(labels|summaries)\.': r'means.\1.lin.',
    r'blocks\.(\d+)\.0\.': r'residuals.\1.norm.',
    r'blocks\.(\d+)\.(\d)\.': r'residuals.\1.lin\2.',
}


def upgrade_weights(net: Any, weights: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Changes the `weights` whose names start with `prefix` in place, before `net` loads them."""
    is_papers = hasattr(net, 'slot_conv')
    marker = f'{prefix}positions'
    if (bias := weights.get(f'{prefix}conv.bias')) is not None:
        names = [name for name in weights if name.startswith(prefix)]
        old = {name.removeprefix(prefix): weights.pop(name) for name in names}
        new = paper_names(old) if is_papers else grid_net_weights(old, net._layout.labels)
        weights.update({prefix + name: value for name, value in new.items()})
        lacks_buffers = isinstance(bias, torch.nn.Parameter) and 'version' not in metadata
        if is_papers and not lacks_buffers:
            weights.setdefault(marker, torch.tensor(0, device=bias.device))
    if is_papers and marker in weights:
        set_form(net, sums=int(weights[marker]) == 0)


def paper_names(named: dict[str, Any]) -> dict[str, Any]:
    """Returns the same values under the names that the paper's net has today."""
    return {re.sub(r'^conv\b', 'slot_conv', name): value for name, value in named.items()}


def set_form(net: Any, sums: bool) -> None:
    """Makes the paper's net read the sum over its positions, or else their mean."""
    count = net.attention.size(1)
    if sums != getattr(net, '_sums', False) and getattr(net, '_act_name', None) == 'auto':
        net.act = torch.nn.ELU() if sums else torch.nn.Tanh()
    net._sums = sums
    net._divisor = 1 if sums and not net.share_slots else count
    net.register_buffer('positions', torch.tensor(0 if sums else count).to(net.attention.device))


def upgrade_pickled_net(net: Any) -> None:
    """Gives the paper's net what its pickle lacked."""
    net._modules = paper_names(net._modules)
    if 'slot_conv' in net._modules:
        state = vars(net)
        state.setdefault('feature_dropout', 0.0)
        # Up to release 0.4.0, only an estimator could set the options below, and did so privately.
        state['fill'] = state.pop('_fill', state.get('fill', 'fuse'))
        if '_selection' in state or 'rank' not in state:
            old = Selection(*state.pop('_selection', None) or [net.k])
            state.update(second_hop=old.second_hop, flow=old.flow, rank=old.rank)
        set_form(net, sums=getattr(net, '_sums', net._buffers.get('positions') is None))


def grid_net_weights(weights: dict[str, Tensor], labels: int) -> dict[str, Tensor]:
    """Returns the weights of a context net or a mean net under the names of `GridNet`.

    Current names pass unchanged.

    Args:
        labels: How many of the columns of the old net's means were labels.
    """
    upgraded = {}
    for name, value in weights.items():
        if name not in ('shift', 'scale'):
            upgraded[renamed(name)] = reshaped(name, value)
            continue
        for block, part in (('labels', value[:, :labels]), ('summaries', value[:, labels:])):
            if part.numel() > 0:
                upgraded[f'means.{block}.standardize.{name}'] = part.clone()
    return upgraded


def renamed(name: str) -> str:
    """Returns the name that a weight of the context net or the mean net has in `GridNet`."""
    for old, new in RENAMED.items():
        if re.match(old, name):
            return re.sub(old, new, name, count=1)
    return name


def reshaped(name: str, value: Tensor) -> Tensor:
    """Returns the old weight `name`, or a moment of it, in the shape that `GridNet` has."""
    return value[:, None] if name == 'center_degree' and value.dim() == 1 else value
