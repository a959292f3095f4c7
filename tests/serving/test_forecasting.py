"""`forecast`: from a saved model and a later database to scores by id."""

import copy
import datetime
import sqlite3
from contextlib import closing
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest
import torch
from helpers import small_task
from served import CHURN, DAY, END, LINKS, START, TIME, graph, served, shop, until
from typed_helpers import classifier, regressor

from pyg_node2grids import Forecast, Node2GridsClassifier, read_tables
from pyg_node2grids.databases.streams.expressions import Field, Stream, Window

pd = pytest.importorskip('pandas')


def latest(model, data):
    return model.predict_frame(data, 'latest_mask', check=False).droplevel(-1)


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_index_type=False, atol=1e-5, rtol=1e-4)


def test_a_saved_model_scores_a_later_file(tmp_path):
    pytest.importorskip('sqlalchemy')
    served()[2].save(tmp_path / 'model.pt')
    later = shop(days=620)
    with closing(sqlite3.connect(tmp_path / 'shop.sqlite')) as connection:
        for name, table in (later | {'junk': pd.DataFrame({'size': ['1,100']})}).items():
            table.to_sql(name, connection, index=name == 'customers')

    model = Node2GridsClassifier.load(tmp_path / 'model.pt')
    scores = model.forecast(tmp_path / 'shop.sqlite')
    assert scores.attrs['at'] == later['orders'].placed.max() + pd.Timedelta('1s')
    assert scores.index.tolist() == later['customers'].index[:-1].tolist()
    assert_same(scores, latest(model, graph(later, replace(CHURN, at=None))))
    tables, _ = read_tables(tmp_path / 'shop.sqlite', keys={'customers': 'id'})
    assert_same(model.forecast(tables), scores)


def test_an_earlier_at_reads_nothing_later():
    tables, _, clf = served()
    at = START + 450 * DAY
    scores = clf.forecast(tables, at=at)
    assert scores.attrs['at'] == at
    assert_same(scores, clf.forecast(until(tables, at), at=str(at)))
    assert not np.allclose(scores['any'], clf.forecast(tables, at=END)['any'], atol=0.1)


@pytest.mark.parametrize(
    'form', [list, np.array, pd.Series, pd.Index, torch.tensor, iter, lambda ids: 2 * ids]
)
def test_entities_are_ids_in_the_order_given(form):
    tables, _, clf = served()
    found = clf.forecast(tables, entities=form([1007, 1002]))
    assert_same(found, clf.forecast(tables).loc[[1007, 1002]])


def test_one_entity_alone_or_without_any_event():
    tables, _, clf = served()
    own = {
        name: t[t.customer == 1007] if 'customer' in t else t.loc[[1007]]
        for name, t in tables.items()
    }
    assert clf.forecast(own, at=END, check=False).index.tolist() == [1007]
    assert 1199 not in clf.forecast(tables).index
    assert clf.forecast(tables, entities=1199).index.tolist() == [1199]


@pytest.mark.parametrize(
    ('entities', 'message'),
    [
        ([7], r"\[7\], which 'customers' lacks"),
        (['1007'], 'lacks'),
        ([], 'some ids'),
        ([True], 'mask'),
    ],
)
def test_entities_that_are_no_ids(entities, message):
    tables, _, clf = served()
    with pytest.raises(ValueError, match=message):
        clf.forecast(tables, entities=entities)


def test_integers_are_not_taken_for_rows_of_examples():
    _, data, clf = served()
    for nodes in ([1007], np.array([7])):
        with pytest.raises(ValueError, match='ids of entities, or rows'):
            clf.predict_frame(data, nodes)
    assert clf.predict_frame(data, [(1007, END)]).index.tolist() == [(1007, END)]
    assert len(clf.predict_frame(data, torch.tensor([7]))) == 1


def test_named_entities_still_read_the_labels_of_the_others():
    tables, data, clf = served()
    clf, label = copy.deepcopy(clf), Field('label')
    source = clf.encoder.sources[0]
    overall = Window(Stream('examples', (), label), 'sum', label, span=90 * 86_400.0)
    clf.encoder.sources[0] = replace(source, kept=(overall, *source.kept[1:]))
    found = clf.encoder.sources[0].latest_examples(tables, END, [1003], check=False)
    ours, theirs = (clf.feature_frame(each, [(1003, END)], check=False) for each in (found, data))
    assert ours.iloc[0, 0] > 20
    assert_same(ours, theirs)


def test_an_extract_is_refused_where_customers_read_each_others_rows():
    tables, rng = shop(), np.random.default_rng(0)
    tables['customers']['town'] = tables['customers'].index % 5
    orders = tables.pop('visits').drop(columns='minutes')
    is_busy = rng.random((5, 6)) < 0.5
    keeps = is_busy[orders.customer % 5, (orders.placed - START).dt.days // 100]
    orders = orders[rng.random(len(orders)) < np.where(keeps, 0.2, 0.03)]
    tables |= {'orders': orders, 'towns': None}
    links = {'orders': LINKS['orders'], 'customers': {'town': 'towns'}}
    data = graph(tables, CHURN, links, {'orders': 'placed', 'customers': None})
    clf = classifier(epochs=2).fit(data)
    assert_same(clf.forecast(tables, at=END, entities=[1003]), latest(clf, data).loc[[1003]])
    with pytest.raises(ValueError, match="'orders' seems to be an extract"):
        clf.forecast(tables | {'orders': orders[orders.customer < 1030]}, at=END)


def test_a_model_that_reads_days_is_asked_at_midnight():
    tables = shop(size=40)
    tables['visits']['placed'] = tables['visits'].placed.dt.normalize()
    clf = classifier(epochs=1).fit(graph(tables))
    assert clf.forecast(tables).attrs['at'] == END - DAY


def test_only_the_tables_and_columns_that_are_read_must_be_there():
    tables = shop() | {'notes': pd.DataFrame({'customer': [], 'placed': pd.to_datetime([])})}
    tables['orders']['updated_at'] = tables['orders'].placed + 3 * DAY
    data = graph(tables, CHURN, LINKS | {'notes': LINKS['orders']}, TIME | {'notes': 'placed'})
    clf, later = classifier(epochs=1).fit(data), shop()
    later['orders']['new'] = '1,100'
    assert_same(clf.forecast(later, at=END), latest(clf, data))
    with pytest.raises(ValueError, match='visits'):
        clf.forecast({name: later[name] for name in ('customers', 'orders')})
    with pytest.raises(ValueError, match='minutes'):
        clf.forecast(later | {'visits': later['visits'].drop(columns='minutes')})


@pytest.mark.parametrize(
    ('column', 'values', 'wanted'),
    [
        ('void', [0, 1], False),
        ('rate', [0.5, 0.25], Decimal('0.5')),
        (
            'rate',
            [Decimal('0.1234567890123456789012'), Decimal(1)],
            Decimal('0.1234567890123456789012'),
        ),
        ('batch', pd.to_datetime(['2020-01-01', '2020-01-02']), datetime.date(2020, 1, 1)),
        ('status', ['paid', 'open', None], ['paid', None]),
    ],
)
def test_a_model_keeps_its_where(column, values, wanted, tmp_path):
    tables = shop(size=40)
    tables['orders'][column] = pd.Series(values).iloc[tables['orders'].index % len(values)].array
    question = replace(CHURN, aggregate='sum', column='amount', where={column: wanted})
    model = regressor(epochs=1).fit(data := graph(tables, question))
    model.save(tmp_path / 'model.pt')
    assert_same(
        type(model).load(tmp_path / 'model.pt').forecast(tables, at=END), latest(model, data)
    )


def test_false_and_zero_are_one_question():
    tables = shop(size=40)
    tables['orders']['void'] = (tables['orders'].index % 9 == 0).astype(int)
    first, second = (graph(tables, replace(CHURN, where={'void': value})) for value in (False, 0))
    clf = classifier(epochs=1).fit(first)
    assert_same(latest(clf, second), latest(clf, first))
    with pytest.raises(ValueError, match='matches no event'):
        clf.forecast(tables | {'orders': tables['orders'].assign(void=1)})


def test_one_flat_table_with_text_ids_and_a_zone():
    orders = shop()['orders']
    orders = orders.assign(
        customer='c' + orders.customer.astype(str),
        placed=orders.placed.dt.tz_localize('UTC').dt.tz_convert('Asia/Tokyo'),
    )
    question = Forecast('customers', 'orders', '30D')
    data = graph(
        {'customers': None, 'orders': orders},
        question,
        {'orders': LINKS['orders']},
        {'orders': 'placed'},
    )
    clf = classifier(epochs=1).fit(data)
    assert_same(clf.forecast({'orders': orders}), latest(clf, data))
    scores = clf.forecast({'customers': None, 'orders': orders}, entities=['new', 'c1002'])
    assert scores.index.tolist() == ['new', 'c1002'] and str(scores.attrs['at'].tz) == 'Asia/Tokyo'
    with pytest.raises(ValueError, match='lacks'):
        clf.forecast({'orders': orders}, entities=[1002])


def test_a_mistyped_year_does_not_move_at():
    tables, _, clf = served()
    orders = tables['orders'].copy()
    orders.loc[orders.index[-50], 'placed'] += 365 * DAY
    with pytest.raises(ValueError, match="as 'at'"):
        clf.forecast(tables | {'orders': orders})


def test_a_model_without_a_forecast_names_predict_frame():
    with pytest.raises(ValueError, match='predict_frame'):
        classifier(epochs=1).fit(small_task()).forecast({})


@pytest.mark.parametrize('active_in', ['orders', 'customers'])
def test_who_redeems_a_first_coupon(active_in):
    tables = shop()
    orders = tables['orders']
    coupons = tables['visits'] = orders[
        (orders.customer % 3 == 0) & (orders.placed < END - 9 * DAY)
    ][::9]
    question = Forecast('customers', 'visits', '30D', every='30D', active_in=active_in)
    data = graph(tables, question)
    at = data['examples'].node_names[-1][1]
    assert active_in == 'customers' or at == orders.placed.max() + pd.Timedelta('1s')

    time = at - 90 * DAY
    labels = pd.Series(data['examples'].y.numpy(), data['examples'].node_names).xs(time, level=1)
    asked = (
        orders.customer[orders.placed < time]
        if active_in == 'orders'
        else tables['customers'].index
    )
    assert set(labels.index) == set(asked)
    redeemed = coupons.customer[(coupons.placed >= time) & (coupons.placed < time + 30 * DAY)]
    assert set(labels.index[labels == 0]) == set(redeemed)
    clf = classifier(epochs=1).fit(data)
    assert_same(clf.forecast(tables, check=False), latest(clf, data))


@pytest.mark.parametrize(
    'arguments',
    [
        {'where': 'amount > 20'},
        {'where': {'amount': lambda amount: amount > 20}},
        {'where': {'amount': '> 20'}},
        {'where': {'amount': ('>', 20)}},
        {'where': {'amount > 20': True}},
        {'aggregate': 'sum', 'column': 'amount * 2'},
    ],
)
def test_a_comparison_is_told_to_add_a_column(arguments):
    with pytest.raises((TypeError, ValueError), match='add a column'):
        classifier().fit(graph(served()[0], replace(CHURN, **arguments)))


def test_an_error_about_a_label_names_the_entity():
    tables = shop(size=40)
    tables['orders'].loc[tables['orders'].customer == 1007, 'amount'] = -1
    with pytest.raises(ValueError, match=r'\(1007, 2024-'):
        regressor(loss='poisson').fit(
            graph(tables, replace(CHURN, aggregate='sum', column='amount'))
        )
