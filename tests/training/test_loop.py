"""What each setting of the loop does, against values worked out by hand."""

import copy
from functools import partial

import helpers
import internals
import pytest
import torch
import torch.nn.functional as F
from helpers import QUIET, oracle, plain_grid, plain_net, small_task
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.features import cost
from pyg_node2grids.training.loop import Trainer

classifier = partial(helpers.classifier, net='paper', calibrate=False)
trainer = partial(internals.trainer, net='paper')
PLAIN = QUIET | {'consistency': 0, 'label_smoothing': 0, 'scaling': 'none', 'averaging': 0}


def grids_of(data, fill='fuse'):
    return plain_grid(data.x, oracle(data.edge_index, 6, 300), 0.3, fill)


@pytest.mark.parametrize(
    ('fill', 'flow', 'grids'),
    [
        ('fuse', 'source_to_target', [[1, 1], [5, 2]]),
        ('zero', 'source_to_target', [[0, 0], [5, 0]]),
        ('center', 'source_to_target', [[4, 4], [5, 8]]),
        ('fuse', 'target_to_source', [[7, 1], [2, 2]]),
    ],
)
def test_fit_and_predict_follow_fill_and_flow(fill, flow, grids):
    x, edge_index, y = torch.tensor([[4.0], [8.0]]), torch.tensor([[0], [1]]), torch.tensor([0, 1])
    data = Data(x=x, edge_index=edge_index, y=y, train_mask=torch.ones(2, dtype=torch.bool))
    clf = classifier(k=2, theta=0.25, fill=fill, flow=flow, lr=0, epochs=1, **PLAIN).fit(data)
    logits = plain_net(clf.model, torch.tensor(grids).float()[..., None])
    assert clf.history[0]['loss'] == pytest.approx(F.cross_entropy(logits, y).item(), rel=1e-5)
    assert_close(clf.predict_proba(data), logits.softmax(1))


def test_the_cosine_schedule_falls():
    # Steps stand at 1/6, 1/2 and 5/6 of the run.
    run, rates = trainer(small_task(), schedule='cosine', epochs=3, lr=0.1), []
    run.step.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(float(optimizer.param_groups[0]['lr']))
    )
    while not run.is_done:
        run.run_epoch()
    assert rates == pytest.approx([0.0933013, 0.05, 0.0066987], rel=1e-4)


def test_warm_ups_and_the_weights_of_a_short_batch():
    options = {'epochs': 50, 'batch_size': 4, 'lr': 1.0, 'schedule': 'cosine', 'averaging': 0.15}
    options |= {'consistency': 2.0, 'consistency_nodes': 6, 'consistency_warmup': 4}
    weights, rates = trainer(small_task(num_train=6), **options).schedule(1)
    assert_close(weights, torch.tensor([[1 / 4, 2 * 0.25 / 10], [1 / 2, 2 * 0.5 / 8]]))
    assert_close(rates, torch.tensor([[0.25, 0.9], [0.75, 0.85]]))


def test_averaging():
    # The decay is 1/10, then 2/11, and then the setting, which is under 3/12.
    run = trainer(small_task(), averaging=0.2, lr=0.1)
    mean = run.step.model.lin2.weight.detach().clone()
    for decay in (1 / 10, 2 / 11, 0.2, 0.2):
        run.run_epoch()
        mean = decay * mean + (1 - decay) * run.step.model.lin2.weight.detach()
        assert_close(run.step.averaged.lin2.weight, mean)


@pytest.mark.parametrize(
    ('losses', 'scores', 'epochs', 'best'),
    [
        ([5, 4, 3, 3, 3, 1], [9, 1, 1, 1, 1, 1], 5, 1),  # The loss alone keeps it going.
        ([1, 5, 5, 5, 5, 5], [1, 2, 3, 3, 3, 9], 5, 3),  # So does the score.
        ([3, 2, 4, 4, 1, 1], [5, 5, 5, 5, 9, 9], 4, 2),  # The loss breaks a tie.
    ],
)
def test_patience(losses, scores, epochs, best, monkeypatch):
    data, script = small_task(), zip(losses, scores, strict=True)
    monkeypatch.setattr(Trainer, '_validate', lambda *_: next(script))
    clf = classifier(epochs=6, patience=2).fit(data)
    del data.val_mask
    assert len(clf.history) == epochs
    assert_close(clf.model.state_dict(), classifier(epochs=best).fit(data).model.state_dict())


def test_batch_norm_learns_its_statistics_in_every_epoch():
    data = small_task()
    run = trainer(data, batch_norm=True, lr=0, **PLAIN)
    model = run.step.model
    h = F.conv1d(
        grids_of(data)[data.train_mask].transpose(1, 2), model.conv.weight, model.conv.bias
    )
    h = model.lin1(
        (F.elu(h) * (1 + model.attention.mean(0))).transpose(1, 2).flatten(1) / h.size(2)
    )
    for kept in (0.9, 0.81):
        run.run_epoch()
        assert_close(model.norm.running_mean, (1 - kept) * h.mean(0))
        assert_close(model.norm.running_var, kept + (1 - kept) * h.var(0))


@pytest.mark.parametrize('name', ['Adam', 'AdamW', 'NAdam', 'RMSprop'])
def test_equals_a_plain_loop(name):
    data, penalties = small_task(), {'weight_decay': 0.1, 'attention_decay': 0.01}
    run = trainer(
        data, optimizer=name.lower(), lr=1e-3, **PLAIN | penalties | {'label_smoothing': 0.2}
    )
    model, grid = copy.deepcopy(run.step.model), grids_of(data)[data.train_mask]
    weights = [p for p in model.parameters() if p is not model.attention]
    groups = [{'params': weights, 'weight_decay': 0.1}, {'params': [model.attention]}]
    optimizer = getattr(torch.optim, name)(groups, lr=1e-3, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(plain_net(model, grid), data.y[data.train_mask], label_smoothing=0.2)
        (loss + 0.01 * model.attention.square().sum()).backward()
        optimizer.step()
        run.run_epoch()
        assert run.history[-1]['loss'] == pytest.approx(loss.item(), rel=1e-4)
    assert_close(run.step.model.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_padding_counts_for_nothing():
    data, weights = small_task(), torch.tensor([0.5, 2.0])
    step = trainer(data, **PLAIN | {'consistency': 1}).step
    step.accumulate(weights, torch.tensor([3, ~7, 101 + 20, ~0]))  # Node 20, from the pool.

    node = int(data.train_mask.nonzero()[3])
    logits = plain_net(step.model, grids_of(data)[[node, 20]])
    label_loss, p = F.cross_entropy(logits[0], data.y[node]), logits.softmax(1)
    loss = 0.5 * label_loss + 2 * (p - F.normalize(p.detach() ** 2, 1)).square().sum()
    assert_close(
        [p.grad for p in step.parameters], list(torch.autograd.grad(loss, step.parameters))
    )
    assert step.label_loss.item() == pytest.approx(label_loss.item(), rel=1e-5)


def test_a_long_epoch_equals_several_short_ones():
    data, options = small_task(), PLAIN | {'batch_size': 101, 'patience': None}
    del data.val_mask
    long = classifier(epochs=2, epoch_steps=3, **options).fit(data)
    short = classifier(epochs=6, **options).fit(data)
    helpers.assert_same_weights(long, short, 1e-4)
    losses = [entry['loss'] for entry in short.history]
    assert long.history[1]['loss'] == pytest.approx(sum(losses[3:]) / 3, rel=1e-4)


def test_each_round_of_an_epoch_has_every_node_once():
    run, seen = trainer(small_task(), batch_size=60, epoch_steps=3, **PLAIN), []
    run.accumulate = lambda weights, rows: seen.append((float(weights[0]), rows))
    run.run_epoch()
    assert [weight for weight, _ in seen] == pytest.approx([1 / 60, 1 / 41] * 2)
    first, second = torch.cat([rows for _, rows in seen]).chunk(2)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(101))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ('given', 'expected'),
    [({}, (4, 25, 10)), ({'epochs': 7}, (4, 7, 10)), ({'patience': 9}, (4, 25, 9))],
)
def test_passing_one_length_changes_no_other(given, expected):
    clf = Node2GridsClassifier(progress=False, **given).fit(small_task(), callback=lambda _: True)
    assert tuple(clf.settings[key] for key in ('epoch_steps', 'epochs', 'patience')) == expected


@pytest.mark.parametrize('name', ['adamw', 'nadam', 'rmsprop'])
def test_weights_that_lie_by_feature_learn_and_resume_the_same(name, tmp_path, monkeypatch):
    data = small_task(num_features=200)
    data.x = (data.x > 1.5).float()
    options = QUIET | {'optimizer': name, 'consistency': 0, 'lr': 1e-4}
    assert trainer(data, **options).step.layout.by_feature
    classifier(epochs=2, **options).fit(data, checkpoint=tmp_path / 'run.pt')
    monkeypatch.setattr(cost, 'stores_sparse', lambda *_: False)
    expected = classifier(epochs=4, **options).fit(data)
    monkeypatch.undo()
    resumed = classifier(epochs=4, **options).fit(data, checkpoint=tmp_path / 'run.pt')
    helpers.assert_same_weights(resumed, expected, 1e-4)
    assert all(weight.is_contiguous() for weight in resumed.model.parameters())
