"""Finds a class under each internal name that the pickles of earlier releases hold.

`old_names.json` lists them. A class that only moved stands for itself. One that is gone gets a
stand-in, which takes its fields, and turns into today's class if users ever hold one.
"""

import json
import pkgutil
import sys
from dataclasses import replace
from functools import partial
from importlib import resources
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module

from ..encoding import Block, Channels, Grids
from ..encoding.dense import Layout
from ..encoding.storage import StoredTable, grids_of
from ..features import as_features, concatenate
from ..features.matrix import LazyFeatures, map_rows
from ..graph.ids import restore_index
from ..nn import GridNet
from .encoders import plain_channels
from .nets import grid_net_weights

PACKAGE = 'pyg_node2grids'
OLD_NAMES = json.loads(resources.files(__package__).joinpath('old_names.json').read_text())
OLD_RESTORE_INDEX = 'pyg_node2grids.data.names.restore_index'  # `weights_only` must allow it.


class Fields:
    """A stand-in that takes the attributes of a pickled object."""


class Values(tuple[Any, ...]):
    """A stand-in that takes the values of a pickled named tuple."""

    def __new__(cls, *values: Any) -> 'Values':
        return super().__new__(cls, values)


def _become(old: Any, new: Any) -> None:
    """Turns the object `old` into `new` in place, since the unpickler already holds `old`."""
    old.__class__ = type(new)
    vars(old).update(vars(new))


class OldNet(Module):
    """A stand-in for the context net or the mean net, which becomes a `GridNet`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = Module()
        old.__setstate__(state)
        features, labels, summaries = state['layout'][:3]
        weights = grid_net_weights(old.state_dict(keep_vars=True), labels)
        settings = {key: state[key] for key in ('theta', 'heads', 'dropout', 'conv_dropout')}
        settings |= {'feature_dropout': 0.0, 'node_dropout': 0.0, 'label_dropout': 0.0}
        settings['conv_channels'] = state['_modules']['conv'].out_channels
        settings['depth'] = len(state['_modules'].get('blocks', ()))
        settings['batch_norm'] = 'norm.running_mean' in weights
        settings['pool_first'] = 'slots.mix' not in weights
        blocks = plain_channels(features, labels, summaries, state['k'])
        channels = {name: Channels(**block) for name, block in blocks.items()}
        with torch.device('meta'):
            net = GridNet(channels, state['hidden_channels'], state['out_channels'], **settings)
        net.load_state_dict(weights, assign=True)
        net.act = state['_modules']['act']
        _become(self, net.train(state['training']))


class OldBatch:
    """A stand-in for the grids of a batch that was not written out, which become `Grids`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        blocks: dict[str, Block] = {}
        if (context := state.get('context')) is not None:
            labels = context.notes.size(2) - 1
            means = torch.zeros(*context.notes.shape[:2], context.means[0].numel())
            means[:, 0] = context.means.flatten(1)
            grid = torch.cat([context.notes, means, context.shares], dim=2)
            _, blocks = Layout(0, labels, context.means.size(2) - labels).read_grid(grid)
        fusion = None if blocks else state['fusion']
        grids = Grids(state['x'], state['centers'], state['slots'].ids, fusion, blocks=blocks)
        _become(self, grids)


class OldTable:
    """A stand-in for the grids of a `GridDataset` of release 0.2.0, which become `Grids`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        table = StoredTable(state['x'], state['offset'], state['fusion'], state.get('layout'))
        if table.layout is not None:
            x, rest = table.x.dense().tensor_split([table.layout.features], dim=1)
            table = table._replace(x=as_features(x), columns=rest, share=state['shares'])
        _become(self, grids_of([table]))


class OldGrids:
    """A stand-in for the grids of a `GridDataset` of release 0.3.0, which become `Grids`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        grids = Grids(state['x'], state['nodes'], state['slots'], state['fusion'])
        _become(self, replace(grids, blocks=state['blocks'] | state['cards']))


class OldFeatures(LazyFeatures):
    """A stand-in for rows that were mapped as they were read, or were those of several graphs."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if 'parts' in state:
            _become(self, concatenate(state['parts']))
        else:
            _become(self, map_rows(state['x'], state['function'], state['width']))


class OldModules(MetaPathFinder, Loader):
    """Makes a module that is gone, or the folder of one, when a pickle asks for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_old = any(f'{PACKAGE}.{old}.'.startswith(f'{name}.') for old in OLD_NAMES)
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)['__getattr__'] = partial(_find, module.__name__)


def _find(module: str, name: str) -> Any:
    """Returns today's object for the `name` of an old `module`, as the module's `__getattr__`."""
    place = OLD_NAMES.get(module.removeprefix(f'{PACKAGE}.'), {}).get(name)
    if place is None:
        raise AttributeError(f'module {module!r} has no attribute {name!r}')
    return pkgutil.resolve_name(f'{PACKAGE}.{place}')


def register() -> None:
    """Lets pickles find the old names, also in modules that still exist."""
    finder = OldModules()
    sys.meta_path.append(finder)  # The finder comes last, so it is asked only for what is gone.
    for name in OLD_NAMES:
        if (module := sys.modules.get(f'{PACKAGE}.{name}')) is not None:
            finder.exec_module(module)
    torch.serialization.add_safe_globals([(restore_index, OLD_RESTORE_INDEX)])
