"""Times as users keep them: read rightly, or refused with the cause."""

import copy
import datetime

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from coins import (
    DAY,
    LINKS,
    START,
    TIME,
    accuracy,
    coins,
    days,
    fitted,
    is_chance,
    linked,
    of_payments,
    payments,
)
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_score
from torch_geometric.data import Data
from typed_helpers import assert_equal, classifier, papers

from pyg_node2grids import GridEncoder, from_tables, split_nodes

pd = pytest.importorskip('pandas')
WITH_LEFT = TIME | {'users': [None, 'left']}


def with_times(tables, change):
    return tables | {
        name: tables[name].assign(**{c: change(tables[name][c])}) for name, c in TIME.items()
    }


def as_pyg(data):
    del data['linked_tables']
    return data


def test_the_past_is_read_and_the_future_is_not():
    assert accuracy(linked(coins(-DAY))) > 0.95
    for lag in (DAY, pd.Timedelta(1, 'ns')):
        assert is_chance(linked(coins(lag)))
    assert is_chance(as_pyg(linked(coins())))
    assert is_chance(T.ToUndirected()(linked(coins())))


def test_rows_at_exactly_the_time():
    data = linked(coins(0 * DAY))
    assert is_chance(data) and accuracy(data, include_cutoff=True) > 0.95
    data = as_pyg(data)
    assert accuracy(data) > 0.95 and is_chance(data, include_cutoff=False)
    tables = coins(0 * DAY)
    tables['events'] = tables['events'].query('v == 1')
    with pytest.raises(ValueError, match=r"Most rows of 'events'.*include_cutoff"):
        fitted(linked(tables))


def test_a_day_and_a_period_are_known_when_they_end():
    tables = coins(0 * DAY)
    at_nine = tables | {'asked': tables['asked'].assign(as_of=lambda t: t.as_of + 0.375 * DAY)}
    assert is_chance(linked(at_nine), include_cutoff=True)
    with pytest.raises(ValueError, match='dated by day'):
        fitted(linked(tables), include_cutoff=True).predict(linked(at_nine))
    tables['events']['at'] = tables['events']['at'].dt.to_period('M')
    assert is_chance(linked(tables), include_cutoff=True)


@pytest.mark.parametrize(
    'form',
    [
        lambda dates: dates.dt.strftime('%Y-%m-%d'),
        lambda dates: dates.dt.strftime('%Y-%m-%dT%H:%M:%S').fillna(''),
        lambda dates: dates.astype('category'),
        lambda dates: dates.dt.date,
        lambda dates: pd.Series(list(dates.to_numpy('datetime64[D]')), dtype=object),
    ],
)
def test_dates_in_any_form(form):
    tables = coins()
    asked = tables['asked']
    tables['users']['left'] = (asked.as_of + 3 * DAY).where(asked.y == 1)
    other = with_times(tables, form) | {
        'users': tables['users'].assign(left=form(tables['users'].left))
    }
    data, other = (linked(t, time=WITH_LEFT) for t in (tables, other))
    assert_equal(fitted(other).predict_proba(other), fitted(data).predict_proba(data))
    assert is_chance(other)


def test_examples_do_not_read_each_other():
    tables = coins()
    tables['products'] = pd.DataFrame({'a': np.arange(9.0)})
    asked = tables['asked'].assign(product=lambda t: t.user % 9)
    siblings = asked[asked.y == 1].assign(product=0)
    tables['asked'] = pd.concat([asked, siblings], ignore_index=True)
    links = LINKS | {'asked': {'user': 'users', 'product': 'products'}}
    for examples in (None, False):
        clf = fitted(data := linked(tables, links, examples=examples), label_delay='1D')
        alone = linked(tables | {'asked': tables['asked'].drop(index=len(asked))}, links)
        first = torch.tensor(siblings.index[:1])
        assert_equal(clf.predict_proba(alone, first), clf.predict_proba(data, first))


def to_numbers(unit):
    return lambda dates: dates.dt.as_unit(unit).astype('int64')


def changed(name, column, change):
    tables = coins()
    return tables | {name: tables[name].assign(**{column: change(tables)})}


def zoned(tables):
    return with_times(tables, lambda dates: dates.dt.tz_localize('Asia/Tokyo'))


def with_attribute(data, name, **values):
    for key, value in values.items():
        data[name][key] = value(data[name])
    return data


def moved_to(key, *names):
    data = as_pyg(linked(coins()))
    for name in names:
        data[name][key] = data[name].pop('time')
    return data


def one_short_of_a_mirror():
    data = papers()
    data['paper'].input_time = torch.ones(300)
    data['writes'].time = torch.zeros(900)
    data['paper', 'by', 'author'].edge_index = data['writes'].edge_index.flip(0)[:, 3:]
    return data


def customers_by_joining():
    tables = coins()
    users = tables['users'].assign(joined=START - DAY * (1 + np.arange(600)), y=tables['asked'].y)
    tables, time = {'users': users, 'events': tables['events']}, {'users': 'joined', 'events': 'at'}
    return split_nodes(
        from_tables(tables, {'events': LINKS['events']}, y=('users', 'y'), time=time)
    )


REFUSED = {
    r"'events' has the dates.*time=\{'asked': 'as_of', 'events': 'at'\}": lambda: linked(
        coins(), time={'asked': 'as_of'}
    ),
    "'events' has the dates.*'asked' has the dates": lambda: linked(coins(), time=None),
    "In 'events': 't' seems to hold times": lambda: moved_to('t', 'events', 'asked'),
    "In 'events': 'timestamp' seems": lambda: moved_to('timestamp', 'events'),
    'spell dates.*to_datetime': lambda: linked(
        with_times(coins(), lambda t: t.dt.strftime('%Y%m%d').astype(int))
    ),
    'float32': lambda: with_attribute(
        as_pyg(linked(coins())), 'events', time=lambda s: s.time.float()
    ),
    'different units': lambda: with_attribute(
        as_pyg(linked(coins())), 'events', time=lambda s: s.time * 1000
    ),
    'too large for seconds': lambda: with_attribute(
        linked(coins()), 'asked', input_time=lambda s: s.time * 1000
    ),
    "'asked.input_time' dates without": lambda: with_attribute(
        linked(zoned(coins())), 'asked', input_time=lambda s: START + DAY / 2
    ),
    "'users.left' cannot be read: it has dates without": lambda: linked(
        zoned(changed('users', 'left', lambda t: START + DAY / 2)), time=WITH_LEFT
    ),
    "'users.left' cannot be read.*but the times are numbers": lambda: linked(
        with_times(changed('users', 'left', lambda t: START), to_numbers('s')), time=WITH_LEFT
    ),
    "'gap' is the number 30.*'30D'": lambda: linked(coins(), gap=30),
    'no fixed length': lambda: linked(coins(), gap=np.timedelta64(1, 'M')),
    "Pass how far as 'gap'": lambda: linked(coins(), gap=None),
    "'val_mask' are earlier than the last training": lambda: T.RandomNodeSplit(
        num_val=99, num_test=99
    )(linked(coins())),
    'in reverse, but no times': one_short_of_a_mirror,
    r"data\['users'\]\.input_time": customers_by_joining,
    'as many edges as nodes': lambda: split_nodes(
        Data(y=torch.arange(9) % 2, time=torch.arange(9), edge_index=torch.zeros(2, 9).long())
    ),
}


@pytest.mark.parametrize('message', REFUSED)
def test_what_is_ambiguous_is_refused(message):
    with pytest.raises(ValueError, match=message):
        fitted(REFUSED[message]())


def test_durations():
    for delay, message in (
        (30, 'is the number 30'),
        ('7D', "split's 'gap' says"),
        ('1M', 'no fixed'),
    ):
        with pytest.raises(ValueError, match=message):
            fitted(linked(coins(), gap='30D'), label_delay=delay)
    forms = ['30D', 30 * DAY, datetime.timedelta(30), np.timedelta64(720, 'h')]
    assert {GridEncoder(label_delay=form).settings.label_delay for form in forms} == {'2592000.0s'}
    assert GridEncoder(label_delay=np.timedelta64(1, 'ns')).settings.label_delay == '1ns'


def test_splits_follow_the_times():
    data = linked(coins(), gap='30D')
    store = data['asked']
    last, first = store.time[store.train_mask].max(), store.time[store.val_mask].min()
    assert last + 30 * 86_400 <= first
    x, y = np.arange(600)[store.time.argsort(), None], store.y[store.time.argsort()].numpy()
    bound = classifier(epochs=1).bind(data)
    store = bound.fit(x, y).graph_['asked']
    assert store.time[store.train_mask].max() + 30 * 86_400 <= store.time[store.val_mask].min()
    cross_val_score(bound, x, y, cv=TimeSeriesSplit(2, gap=90), error_score='raise')
    with pytest.raises(ValueError, match='TimeSeriesSplit'):
        cross_val_score(bound, x, y, cv=KFold(2), scoring='accuracy', error_score='raise')
    random = split_nodes(data, by='class', seed=0)
    cross_val_score(classifier(epochs=1).fit(random).bind(random), x, y, cv=2, error_score='raise')


def test_the_padding_of_to_homogeneous_is_no_time():
    results = []
    for shift in (-1000, 1000):
        data = papers()
        del data['venue'], data['in']
        data['author'].x = data['author'].x[:, :3]
        data['paper'].time = torch.arange(300) + shift
        data = T.ToUndirected()(split_nodes(data)).to_homogeneous()
        results.append(fitted(data).predict_proba(data, 'test_mask'))
    assert_equal(*results)


def test_a_model_of_events_needs_their_history():
    pays = payments()
    clf = fitted(data := split_nodes(of_payments(pays)), epochs=25)
    assert clf.score(data) > 0.9
    with pytest.raises(ValueError, match="earlier rows of 'pays'"):
        clf.predict(of_payments(pays.tail(40)))
    with pytest.raises(ValueError, match="times 'time'"):
        clf.predict(from_tables({'pays': pays.drop(columns='at')}, {}))

    events = pays[['user', 'at']].assign(y=pays.user % 2 == 0, v=0.0)
    clf = fitted(split_nodes(of_payments(events)), label_delay='1D')
    for later in (
        events.drop(columns='y'),
        events.assign(y=events.y.astype(object).where(events.index > 1450)),
    ):
        with pytest.raises(ValueError, match="earlier labels of 'pays'"):
            clf.predict(of_payments(later))


def test_payments_stay_events_beside_another_table():
    pays = payments()
    pays['at'] = days(pays.index // 12)
    pays['y'] = (
        pays.v
        > pays.groupby(['user', 'at'])
        .v.mean()
        .groupby('user')
        .shift()
        .reindex(pays[['user', 'at']])
        .to_numpy()
    )
    data = split_nodes(of_payments(pays, calls=pd.DataFrame({'user': [0], 'at': [START]})))
    assert accuracy(data, epochs=25) > 0.9


def test_a_later_graph_in_another_unit_or_with_a_stale_table():
    tables = coins(-DAY)
    clf = fitted(linked(with_times(tables, to_numbers('ns'))))
    with pytest.raises(ValueError, match='another unit'):
        clf.predict(linked(with_times(tables, to_numbers('us'))))
    with pytest.raises(ValueError, match='were numbers in training, but are dates'):
        clf.predict(linked(tables))
    clf, events = fitted(linked(tables)), tables['events']
    with pytest.raises(ValueError, match="'events' seem to have stopped"):
        clf.predict(linked(tables | {'events': events[events['at'] < START + 200 * DAY]}))


def test_a_link_that_has_become_several_is_refused():
    tables = coins(-DAY)
    tables['events'] = tables['events'].query('v == 1')
    data = as_pyg(linked(tables))
    clf, later = fitted(data), copy.copy(data)
    edges = data['asked', 'user', 'users'].edge_index
    later['asked', 'user', 'users'].edge_index = torch.cat([edges, torch.tensor([[0], [5]])], 1)
    with pytest.raises(ValueError, match='some have several'):
        clf.predict(later)
