"""The rule of imports, and that a further source needs no change in the frame."""

import ast
import inspect
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import resolve_name
from typing import ClassVar

import pytest
import torch
from helpers import REPO, small_task
from torch.testing import assert_close

from pyg_node2grids import GridEncoder, Node2GridsClassifier, Node2GridsRegressor
from pyg_node2grids.encoding import Block, registry
from pyg_node2grids.encoding.effects import Named
from pyg_node2grids.encoding.needs import Needs
from pyg_node2grids.encoding.paper import PaperGrid
from pyg_node2grids.encoding.source import BlockLayer, Source
from pyg_node2grids.estimators.presets import all_presets
from pyg_node2grids.files import stored_as

PACKAGE = REPO / 'pyg_node2grids'
FILES = sorted(PACKAGE.rglob('*.py'))
# Each part imports only those before it, and `compat`.
ORDER = [
    'typing',
    'checks',
    'devices',
    'files',
    'workspace',
    'compiled',
    'features',
    'tasks',
    'graph',
    'tables',
    'selection',
    'encoding',
]
ORDER += [
    'databases',
    'nn',
    'training',
    'estimators',
    'transform',
    'loader',
    'datasets',
    'plot',
    '__main__',
]


def imports(path):
    """The modules and names of the package that a file imports, anywhere in it."""
    package = '.'.join(path.relative_to(REPO).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            module = resolve_name('.' * node.level + (node.module or ''), package)
            yield from (f'{module}.{alias.name}'.split('.')[1:] for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix('.py')


def test_each_part_imports_only_those_before_it():
    upward = {
        (str(path.relative_to(PACKAGE)), name[0])
        for path in FILES
        if part_of(path) not in ('compat', '__init__')
        for name in imports(path)
        if name[0] != 'compat' and ORDER.index(name[0]) > ORDER.index(part_of(path))
    }
    assert upward == {('encoding/registry.py', 'databases')}


def test_only_the_list_of_sources_knows_databases():
    users = {path for path in FILES if any(name[0] == 'databases' for name in imports(path))}
    users = {path for path in users if part_of(path) not in ('databases', 'compat', '__init__')}
    assert users == {PACKAGE / 'encoding/registry.py'}


@pytest.mark.parametrize('source', [PaperGrid, *registry.SOURCES], ids=lambda kind: kind.__name__)
def test_nets_and_estimators_name_no_source(source):
    folder = source.__module__.removesuffix('.source').split('.')[1:]
    for path in (path for path in FILES if part_of(path) in ('nn', 'estimators', 'training')):
        assert source.__name__ not in path.read_text()
        assert not any(name[: len(folder)] == folder for name in imports(path))


def test_importing_the_package_makes_up_no_module():
    script = 'import sys, pyg_node2grids as p; print(*(name for name, m in sys.modules.items()'
    script += " if name.startswith(p.__name__) and not hasattr(m, '__file__')))"
    assert subprocess.check_output([sys.executable, '-c', script], cwd=REPO).split() == []


@pytest.mark.parametrize('kind', [Node2GridsClassifier, Node2GridsRegressor, GridEncoder])
def test_signatures_name_the_usual_settings(kind):
    parameters = inspect.signature(kind).parameters
    assert {'k', 'flow', 'scaling', 'time_attr', 'label_delay', 'split'} <= set(parameters)
    if kind is not GridEncoder:
        assert set(kind().get_params()) == set(parameters) - {'settings'}


class Gain(BlockLayer):
    def __init__(self, channels):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.empty(channels.width))

    def reset_parameters(self, generator=None):
        torch.nn.init.constant_(self.gain, 3)

    def forward(self, block):
        return block.values[:, 0] * self.gain


@stored_as('heights of the tests')
@dataclass(frozen=True)
class Heights(Source):
    """Reads the attribute `height` of a `Data`."""

    mean: float

    presets: ClassVar = {
        'default': {'heights': [all_presets()['default']['context'][0] | {'lr': 0.02}]}
    }
    layers: ClassVar = {'heights': Gain}

    @classmethod
    def reads(cls, graph, settings):
        return graph.target.has('height')

    @classmethod
    def recipe(cls, task):
        return 'heights'

    @classmethod
    def check_split(cls, split, settings):
        if len(split.val.nodes) == 0:
            raise ValueError('Heights need validation')

    @classmethod
    def fit(cls, request):
        return cls(None, {}, float(cls.heights(request).mean()))

    @staticmethod
    def heights(request):
        return request.graph.target.stores[0]['height'][request.nodes, None]

    def blocks(self, request, grids):
        block = Block(self.heights(request)[:, None] - self.mean)
        return replace(grids, blocks=grids.blocks | {'height': block})

    def measured(self, request, training):
        channels = replace(training.blocks['height'].channels(), kind='heights')
        return replace(self, channels={'height': channels})

    def needs(self, graph):
        return Needs()

    def exact_inputs(self, request, grids, later):
        return [self.heights(request), *later]

    def named_effects(self, request, gradients, left):
        yield Named(['height in metres'], self.heights(request), left.pop('height')[:, 0])


def test_a_fifth_source_is_one_class_and_one_entry(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, 'SOURCES', [*registry.SOURCES, Heights])
    data = small_task(num_train=200)
    data.height = torch.randn(300) + 5
    data.y = (data.height > 5).long()
    clf = Node2GridsClassifier(seed=0, device='cpu', progress=False, epochs=10)
    clf.fit(data, checkpoint=tmp_path / 'run.pt')
    assert clf.settings['lr'] == 0.02 and clf.score(data) > 0.85

    tallest = int(data.height.argmax())
    (reason,) = clf.reasons(data, [tallest], top=1).itertuples()
    assert (reason.column, reason.value) == ('height in metres', data.height[tallest])
    effects = clf.explain(data, tallest).block_effects
    assert max(effects, key=effects.get) == 'height'
    assert_close(clf.model(clf.transform(data)).softmax(1), clf.predict_proba(data))
    for again in (
        type(clf).load(tmp_path / 'run.pt', device='cpu'),
        pickle.loads(pickle.dumps(clf)),
    ):
        assert_close(again.predict_proba(data), clf.predict_proba(data))
    del data.val_mask
    with pytest.raises(ValueError, match='Heights need validation'):
        clf.fit(data)
