"""Screening finds a planted cause of each kind, whatever comes later or in another order."""

import numpy as np
import pytest
import torch
from coins import DAY, LINKS, START, TIME, accuracy, coins, days, fitted, linked
from torch_geometric.data import Data
from typed_helpers import assert_equal, regressor

from pyg_node2grids import Node2GridsRegressor, from_tables, split_nodes

pd = pytest.importorskip('pandas')


def strongest(clf, data):
    """The name of the column with the largest effects."""
    effects = pd.DataFrame([clf.explain(data, torch.tensor([i])).block_effects for i in range(8)])
    return effects.abs().mean().idxmax()


def with_signal(tables):
    """Without the events that the labels cause, and a signal that tells each user's label."""
    rng = np.random.default_rng(1)
    tables['events'] = tables['events'].query('v == 0')
    return tables['asked'].y + rng.normal(0, 0.1, 600), rng


def test_one_column_among_300_of_a_parent():
    signal, rng = with_signal(tables := coins())
    tables['users'] = pd.DataFrame(rng.random((600, 300))).add_prefix('c').assign(c211=signal)
    clf = fitted(data := linked(tables))
    assert clf.score(data) > 0.95 and 'user.c211' in strongest(clf, data)


def test_no_column_is_a_time_minus_a_count():
    """Here that very difference is the label, and both have the same spread."""
    tables, rng = coins(), np.random.default_rng(0)
    counts, ages = rng.integers(1, 20, size=(2, 600))
    latest = tables['asked'].as_of - ages * DAY
    events = pd.DataFrame({'user': tables['asked'].user, 'at': latest})
    tables['events'] = events.loc[events.index.repeat(counts)].reset_index(drop=True)
    tables['asked']['y'] = (ages > counts).astype(int)
    data = linked(tables)
    names = fitted(data).explain(data, torch.tensor([0])).block_effects
    differences = [name.split(') - (') for name in names if ') - (' in name]
    kinds = [{part.lstrip('(').split()[0] for part in parts} for parts in differences]
    assert 'number of events' in names and {'days', 'number'} not in kinds


def test_one_table_among_34_in_any_order():
    signal, rng = with_signal(tables := coins())
    for i in range(34):
        rows = {'user': range(600), 'at': days(rng.integers(20, size=600))}
        tables[f't{i}'] = pd.DataFrame(rows).assign(v=signal if i == 29 else rng.random(600))
    results = []
    for names in (list(tables), list(tables)[::-1]):
        links = {name: {'user': 'users'} for name in names if name != 'users'}
        data = linked(
            {name: tables[name] for name in names}, links, dict.fromkeys(links, 'at') | TIME
        )
        results.append(fitted(data).predict_proba(data, 'test_mask'))
    assert_equal(*results)
    assert (results[0].argmax(1) == data['asked'].y[data['asked'].test_mask]).float().mean() > 0.95


def test_an_outcome_that_comes_after_its_event():
    signal, _ = with_signal(tables := coins())
    events = tables['events'] = pd.DataFrame({'user': range(600), 'at': START})
    tables['marks'] = pd.DataFrame({'event': events.index, 'at': START + 9 * DAY, 'mark': signal})
    data = linked(tables, LINKS | {'marks': {'event': 'events'}}, TIME | {'marks': 'at'})
    clf = fitted(data)
    assert clf.score(data) > 0.95 and 'marks.mark' in strongest(clf, data)


@pytest.mark.parametrize('form', ['word {}', 'code{}'])
def test_text_and_a_category_among_hundreds_in_a_stream(form):
    signal, rng = with_signal(tables := coins())
    user = np.tile(np.arange(600), 5)
    note = [form.format(f'{i} of many' if ' ' in form else i) for i in rng.integers(1, 400, 3000)]
    events = pd.DataFrame({'user': user, 'at': days(rng.integers(20, size=3000)), 'note': note})
    events.loc[np.flatnonzero(signal > 0.5), 'note'] = form.format('broken')
    clf = fitted(data := linked(tables | {'events': events}))
    assert clf.score(data) > 0.95 and 'broken' in strongest(clf, data)


def test_all_rows_of_a_child_without_times_beside_labels():
    signal, rng = with_signal(tables := coins())
    value = np.repeat(signal.to_numpy(), 100) + rng.normal(0, 2, 60_000)
    tables['parts'] = pd.DataFrame({'user': np.repeat(np.arange(600), 100), 'v': value})
    data = linked(tables, LINKS | {'parts': {'user': 'users'}}, TIME | {'parts': None})
    assert accuracy(data, label_delay='1D') > 0.93


def test_a_growing_amount_is_followed_past_all_of_training():
    _, rng = with_signal(tables := coins())
    asked = tables['asked']
    asked['last_sales'] = (asked.as_of - START).dt.days + rng.normal(0, 10, 600)
    asked['y'] = asked.last_sales + rng.normal(size=600)
    data = linked(tables, examples=True)
    reg = regressor(epochs=20, epoch_steps=4).fit(data)
    assert -reg.score(data, metric='neg_mean_absolute_error') < 2
    effects = reg.explain(data, torch.tensor([3])).block_effects
    distance = asked.last_sales[3] - asked.last_sales[data['asked'].train_mask.numpy()].median()
    assert effects['last_sales'] == pytest.approx(distance, abs=3)


def sales(effect):
    """Tables in which mild weather adds `effect(last_sales)`, and the rows that have it."""
    _, rng = with_signal(tables := coins())
    asked = tables['asked']
    asked['last_sales'] = rng.lognormal(3, 1, 600)
    asked['weather'] = rng.choice([1.0, 2.0, 3.0], 600) + rng.normal(0, 0.05, 600)
    is_mild = asked.weather.round() == 2  # No straight line follows that.
    asked['y'] = asked.last_sales + is_mild * effect(asked.last_sales)
    return tables, is_mild


def test_a_share_of_a_large_amount_is_followed_too(tmp_path):
    tables, is_mild = sales(lambda last: 0.4 * last)
    reg = regressor(epochs=12, epoch_steps=40, loss='absolute_error')
    reg.fit(linked(tables, examples=True)).save(tmp_path / 'model.pt')
    reg = Node2GridsRegressor.load(tmp_path / 'model.pt', device='cpu')

    tables['asked']['last_sales'] = 800.0  # More than any of training.
    predicted = reg.predict(linked(tables, examples=True), check=False).numpy()
    assert predicted[is_mild].mean() - predicted[~is_mild].mean() == pytest.approx(320, rel=0.4)


def test_errors_of_one_size_do_not_widen_with_the_level():
    tables, _ = sales(lambda last: 15)
    reg = regressor(epochs=1, loss='absolute_error').fit(linked(tables, examples=True))
    assert not reg.model.channels['level'].widens


def test_a_labelled_table_whose_only_other_column_is_a_date():
    tables = coins()
    asked = tables['asked']
    asked['joined'] = asked.as_of - DAY * (1 + 50 * asked.y + asked.user % 9)
    assert accuracy(linked(tables)) > 0.95


def test_later_categories_and_the_order_of_tied_rows_change_nothing():
    rng = np.random.default_rng(0)
    tables = coins(-DAY)
    events = pd.concat([tables['events']] * 10, ignore_index=True)
    tables['events'] = events.assign(
        v=rng.random(len(events)), kind=rng.integers(190, size=len(events))
    )
    tables['events']['kind'] = 'k' + tables['events'].kind.astype(str)
    data = linked(tables)
    later = pd.DataFrame(
        {'user': 0, 'at': START + 900 * DAY, 'v': 9.0, 'kind': [f'new{i}' for i in range(30)]}
    )
    other = linked(tables | {'events': pd.concat([tables['events'], later], ignore_index=True)})
    clf = fitted(data)
    assert_equal(fitted(other).predict_proba(other), clf.predict_proba(data))
    shuffled = linked(tables | {'events': tables['events'].sample(frac=1, random_state=0)})
    assert_equal(clf.predict_proba(shuffled), clf.predict_proba(data))


def test_each_edge_type_is_a_stream_whatever_later_edges_are():
    y, source = torch.randint(2, (600,)), torch.randint(600, (3000,))
    target, time = torch.arange(3000) % 600, torch.arange(3000) // 5
    data = Data(y=y, edge_index=torch.stack([source, target]), edge_time=time % 100, num_nodes=600)
    data.edge_type = torch.where(torch.arange(3000) < 600, y[target], 2)
    data.input_time = 100 + torch.arange(600)
    data = split_nodes(data)
    other = data.clone()
    other.edge_index = data.edge_index.repeat(1, 2)
    other.edge_time = torch.cat([data.edge_time, data.edge_time + 900])
    other.edge_type = torch.cat([data.edge_type, 1 + torch.arange(3000) % 30])
    clf = fitted(data)
    assert clf.score(data) > 0.95
    assert_equal(fitted(other).predict_proba(other), clf.predict_proba(data))


def test_without_validation_the_latest_labels_tell_how_long_to_train():
    tables = coins()
    data = from_tables(tables, LINKS, y=('asked', 'y'), time=TIME)
    whole = split_nodes(data, 0, 0, gap='9D')
    held = fitted(split_nodes(data, 0.2, 0, gap='9D'), epochs='auto')
    best = max(held.history, key=lambda entry: (entry['val_score'], -entry['val_loss']))
    clf = fitted(whole, epochs='auto')
    assert len(clf.history) == clf.settings['epochs'] == best['epoch']
    assert 'val_score' not in clf.history[0]
