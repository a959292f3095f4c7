"""The import, the command line and the examples."""

import re

import pytest
from helpers import finish, python, run_script

from pyg_node2grids.__main__ import main


def test_import_is_light():
    script = """
import sys, threading
import torch_geometric
before, threads, events = set(sys.modules), threading.active_count(), []
sys.addaudithook(lambda event, args: event.startswith('socket.') and events.append(event))
import pyg_node2grids, pyg_node2grids.datasets, pyg_node2grids.plot
added = {name.split('.')[0] for name in set(sys.modules) - before}
print(sorted(added & {'ogb', 'numba', 'triton', 'matplotlib', 'sklearn', 'pandas'}), events)
assert threading.active_count() == threads
"""
    assert finish(python('-c', script)).splitlines()[-1] == '[] []'


def test_a_broken_torch_sparse_warns_once(tmp_path):
    (tmp_path / 'torch_sparse.py').write_text("raise OSError('undefined symbol')")
    script = """
import torch, pyg_node2grids
print(pyg_node2grids.select_neighbors(torch.tensor([[0], [1]]), 1).tolist())
"""
    output = finish(python('-c', script, cwd=tmp_path))
    assert output.count('undefined symbol') == 1 and '[[-1], [0]]' in output


def printed_score(capsys):
    return float(re.search(r'test \S+ ([\d.]+)%', capsys.readouterr().out)[1])


def test_command_line(capsys):
    main(['--epochs', '10'])
    assert printed_score(capsys) > 60
    with pytest.raises(SystemExit):
        main(['--preset', 'finest'])
    assert 'tuned/cora' in capsys.readouterr().err


@pytest.mark.parametrize('name', ['Cora', 'Photo', 'PPI'])
def test_command_line_on_real_data(root, name, capsys):
    main(['--dataset', name, '--root', root, '--epochs', '1' if name == 'PPI' else '10'])
    assert printed_score(capsys) > 35


@pytest.mark.parametrize(
    ('script', 'options', 'floor'),
    [
        ('planetoid', ['--epochs=10'], 0.7),
        ('ppi', ['--epochs=2'], 0.55),
        ('amazon', ['--epochs=6'], 0.8),
        ('amazon', ['--epochs=7', '--dataset=Computers'], 0.75),
        ('replace_gcn', ['--epochs=60'], 0.7),
    ],
)
def test_examples(root, script, options, floor):
    assert run_script(f'examples/{script}.py', f'--root={root}', *options)['test_score'] > floor


def test_growing_graph_example():
    found = run_script('examples/growing_graph.py', '--nodes=2000', '--arrivals=100')
    assert found['test_score'] > 0.7
