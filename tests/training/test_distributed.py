"""Two gloo processes on loopback. Run as a script, this file is one of them."""

import os
import socket
import sys

import helpers
import pytest
import torch
from helpers import REPO, classifier, finish, python, small_task
from internals import prepared
from test_work_dir import graph, make_pieces_small
from torch.testing import assert_close
from torch_geometric.utils import scatter
from typed_helpers import papers

from pyg_node2grids import devices, workspace
from pyg_node2grids.training import linear
from pyg_node2grids.training.group import Group, backend_for
from pyg_node2grids.training.loop import Trainer

QUIET = helpers.QUIET | {'act': 'elu', 'attention_decay': 0.01, 'consistency': 0}
# There are 101 training nodes and 49 for validation.
CASES = {
    'uneven': QUIET | {'batch_size': 33},
    # Under seed 0 a unit lands on the kink of ReLU, where rounding decides its gradient.
    'an empty shard': QUIET | {'batch_size': 50, 'seed': 1},
    'consistency': QUIET | {'batch_size': 50, 'consistency': 1, 'consistency_nodes': 31},
    'stops early': QUIET | {'epochs': 100, 'patience': 1},
}
DIVIDED = {'statistics', 'runs', 'buckets', 'columns', 'means'}
LOOPBACK = {'GLOO_SOCKET_IFNAME': 'lo' if sys.platform == 'linux' else 'lo0'}


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


def start_ranks(job, folder):
    env = {'MASTER_ADDR': '127.0.0.1', 'MASTER_PORT': free_port(), 'WORLD_SIZE': '2'}
    env |= LOOPBACK | {'OMP_NUM_THREADS': '1'}
    return [python(__file__, job, folder, env=env | {'RANK': str(rank)}) for rank in range(2)]


def train(folder, rank):
    results = {}
    for name, options in CASES.items():
        clf = classifier(progress=True, **options).fit(small_task())
        results[name] = clf.model.state_dict(), clf.history
    clf.save(f'{folder}/saved_by_{rank}.pt')

    results['typed'] = classifier(**QUIET).fit(papers()).model.state_dict()

    noisy = {'seed': None, 'batch_norm': True, 'batch_size': 50, 'feature_dropout': 0.1}
    for epochs in (2, 4):
        clf = classifier(epochs=epochs, **noisy).fit(small_task(), checkpoint=f'{folder}/run.pt')
    results['resumed'] = clf.model.state_dict(), clf.history
    torch.save(results, f'{folder}/results_{rank}.pt')


def prepare(folder, rank):
    make_pieces_small()
    made, piece, unmet = [], workspace._piece, set(DIVIDED)

    def recorded_piece(path, make, *rest):
        def make_beside_the_other():
            """A rank waits within its first piece of a kind, so that it cannot make them all."""
            made.append(path.name)
            if (kind := path.name.split('-')[0]) in unmet:
                unmet.remove(kind)
                torch.distributed.barrier()
            return make()

        return piece(path, make_beside_the_other, *rest)

    def discard_together(self, name):
        """Such a small graph may be joined before the other rank has opened the last bucket."""
        torch.distributed.barrier()
        discard(self, name)

    workspace._piece = recorded_piece
    discard, workspace.WorkDir.discard = workspace.WorkDir.discard, discard_together
    clf = classifier(net='context', work_dir=f'{folder}/work', **QUIET).fit(graph())
    torch.save((made, clf.model.state_dict()), f'{folder}/prepared_{rank}.pt')


def directed_graph():
    """Only the outgoing neighbours tell the label."""
    data = graph('directed')
    source, target = data.edge_index = torch.randint(600, (2, 2400))
    largest = scatter(data.x[target, 0], source, dim_size=600, reduce='max')
    data.y, data.x = (largest > largest.median()).long(), data.x[:, :2]
    data.train_mask = torch.arange(600) < 400
    data.val_mask = ~data.train_mask
    return data


def blend(folder, rank):
    widths, fit_ridge = [], linear.fit_ridge
    linear.fit_ridge = lambda x, *rest: widths.append(x.size(1)) or fit_ridge(x, *rest)
    coefficients = prepared(classifier(), small_task(), is_distributed=True).linear
    linear.fit_ridge = fit_ridge
    flow = classifier(epochs=40).fit(directed_graph()).settings['flow']
    torch.save((widths, coefficients, flow), f'{folder}/blend_{rank}.pt')


def fail(folder, rank):
    data = small_task()
    data.x[3, 0] = torch.nan if rank == 1 else 0
    with pytest.raises((ValueError, RuntimeError), match='row 3'):
        classifier().fit(data)

    data.x[3, 0] = rank
    cases = [({}, data), ({'lr': 0.1 + rank}, small_task()), ({'theta': rank}, small_task())]
    for options, given in cases:
        with pytest.raises(ValueError, match='different data or settings'):
            classifier(**options).fit(given)

    run_epoch = Trainer.run_epoch
    Trainer.run_epoch = lambda t: os._exit(7) if rank and len(t.history) == 2 else run_epoch(t)
    classifier().fit(small_task(), checkpoint=f'{folder}/run.pt')


def test_two_processes_equal_one(tmp_path):
    outputs = [finish(process) for process in start_ranks('train', tmp_path)]
    assert ['val_score' in output for output in outputs] == [True, False]
    assert [path.name for path in tmp_path.glob('saved_by*')] == ['saved_by_0.pt']

    first, second = (torch.load(tmp_path / f'results_{rank}.pt') for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert len(first['stops early'][1]) < 100
    assert [entry['member'] for entry in first['resumed'][1]] == [0, 0, 1, 1, 1, 1]
    for name, options in CASES.items():
        clf = classifier(**options).fit(small_task())
        assert_close(first[name], (clf.model.state_dict(), clf.history), atol=1e-3, rtol=1e-3)
    alone = classifier(**QUIET).fit(papers()).model.state_dict()
    assert_close(first['typed'], alone, atol=1e-3, rtol=1e-3)


def test_two_ranks_divide_the_preparation(tmp_path):
    for process in start_ranks('prepare', tmp_path):
        finish(process)
    (first, weights), (second, _) = (torch.load(tmp_path / f'prepared_{i}.pt') for i in range(2))
    assert not set(first) & set(second)
    for made in (first, second):
        assert {name.split('-')[0] for name in made} >= DIVIDED
    alone = classifier(net='context', **QUIET).fit(graph()).model.state_dict()
    assert_close(weights, alone, atol=1e-3, rtol=1e-3)


def test_two_ranks_divide_the_ridges_and_agree_on_a_direction(tmp_path):
    for process in start_ranks('blend', tmp_path):
        finish(process)
    alone = prepared(classifier(), small_task()).linear
    for rank in range(2):
        widths, coefficients, flow = torch.load(tmp_path / f'blend_{rank}.pt')
        assert len(widths) == 4  # There are eight inputs.
        assert_close(coefficients, alone, atol=1e-4, rtol=1e-3)
        assert flow == 'target_to_source'


def test_a_failed_rank(tmp_path):
    survivor, failed = start_ranks('fail', tmp_path)
    finish(failed, expected=7)
    assert 'Rank 0 lost contact with another rank' in finish(survivor, expected=1)
    assert len(classifier().load(tmp_path / 'run.pt').history) == 2


def test_example_under_torchrun(tmp_path):
    torchrun = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--master-addr=127.0.0.1']
    example = [REPO / 'examples/distributed.py', '--nodes=2000', f'--out={tmp_path}/model.pt']
    env = LOOPBACK | {'CUDA_VISIBLE_DEVICES': ''}
    output = finish(python(*torchrun, f'--master-port={free_port()}', *example, env=env))
    assert output.count('Test accuracy') == 1
    assert len(classifier().load(tmp_path / 'model.pt').history) == 5


@pytest.mark.parametrize(('gpus', 'expected'), [(1, 'gloo'), (2, 'nccl')])
def test_ranks_that_share_a_gpu_use_gloo(gpus, expected, monkeypatch):
    monkeypatch.setenv('LOCAL_WORLD_SIZE', '2')
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: gpus)
    assert backend_for(torch.device('cuda', 0)) == expected


def test_in_the_users_own_group_each_rank_takes_its_gpu(monkeypatch):
    chosen = []
    cuda = {'is_available': True, 'device_count': 4, 'current_device': 0}
    group = {'is_initialized': True, 'get_rank': 6, 'get_world_size': 8}
    for module, answers in ((torch.cuda, cuda), (torch.distributed, group)):
        for name, answer in answers.items():
            monkeypatch.setattr(module, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, 'set_device', chosen.append)
    Group(devices.resolve(None), True)
    assert chosen == [torch.device('cuda', 2)]


if __name__ == '__main__':
    jobs = {'train': train, 'prepare': prepare, 'blend': blend, 'fail': fail}
    jobs[sys.argv[1]](sys.argv[2], int(os.environ['RANK']))
