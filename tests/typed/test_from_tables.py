import datetime
import warnings

import pytest
import torch
from torch_geometric.nn import GraphSAGE, to_hetero
from typed_helpers import assert_equal, classifier, shop, shop_graph

from pyg_node2grids import from_tables, split_nodes

pd = pytest.importorskip('pandas')


def small(**changes):
    users = pd.DataFrame({'age': [30, 40, 50], 'boss': [None, 'a', 'a']}, index=['a', 'b', 'c'])
    pays = pd.DataFrame({'payer': ['b', 'c'], 'payee': ['a', None]})
    pays['at'] = pd.to_datetime(['1970-01-02 00:00', '1970-01-01 00:01'])
    links = {'users': {'boss': 'users'}, 'pays': {'payer': 'users', 'payee': 'users'}}
    arguments = {'tables': {'users': users, 'pays': pays}, 'links': links}
    arguments['time'] = {'pays': 'at', 'users': None}
    for name, change in changes.items():
        arguments['tables'][name] = change(arguments['tables'][name])
    return arguments


def test_links_times_and_features():
    data = from_tables(**small(), y=('users', 'age'))
    assert {key: index.tolist() for key, index in data.edge_index_dict.items()} == {
        ('users', 'boss', 'users'): [[1, 2], [0, 0]],
        ('users', 'rev_boss', 'users'): [[0, 0], [1, 2]],
        ('pays', 'payer', 'users'): [[0, 1], [1, 2]],
        ('users', 'rev_payer', 'pays'): [[1, 2], [0, 1]],
        ('pays', 'payee', 'users'): [[0], [0]],
        ('users', 'rev_payee', 'pays'): [[0], [0]],
    }
    assert data['pays'].time.tolist() == [86_400, 60] and data['pays'].time.dtype == torch.long
    assert data['users'].y.tolist() == [30, 40, 50] and data['users'].x.tolist() == [[1]] * 3


def test_other_models_take_it_and_it_loads_without_code(tmp_path):
    data = shop_graph(shop())
    model = to_hetero(GraphSAGE((-1, -1), 8, 2), data.metadata())
    assert model(data.x_dict, data.edge_index_dict)['examples'].shape == (720, 8)
    torch.save(data.to_dict(), tmp_path / 'data.pt')
    loaded = type(data).from_dict(torch.load(tmp_path / 'data.pt', weights_only=True))
    clf = classifier().fit(data)
    assert_equal(clf.predict_proba(loaded), clf.predict_proba(data))


@pytest.mark.parametrize(
    ('arguments', 'error'),
    [
        (small() | {'links': {'pay': {}}}, r"'links' names the tables \['pay'\]"),
        (small() | {'links': {'pays': {'payer': 'user'}}}, r"names the tables \['user'\]"),
        (small() | {'links': {'pays': {'from': 'users'}}}, r"'pays' has no column \['from'\]"),
        (small() | {'links': [('pays', 'users')]}, "'links' must be like"),
        (small() | {'time': {'pays': 'when'}}, r"'pays' has no column \['when'\]"),
        (small() | {'y': 'age'}, "'y' must be a 'Forecast', or a table and its column"),
        (small(users=lambda t: t.set_axis(['a', 'b', 'b'])), "'users' has duplicate ids"),
        (
            small(pays=lambda t: t.assign(payer=['z', 'z'])),
            r"2 rows of 'pays' have a 'payer'.*\['z'\]",
        ),
        (small(pays=lambda t: t.assign(payer=[1, 2])), 'numbers in one table and strings'),
        (small(users=lambda t: t.reset_index()), r"users.set_index\('index'\)"),
        (small(pays=lambda t: t.assign(at=['Monday'] * 2)), 'pays.at.*to_datetime'),
        (small(pays=lambda t: t.assign(at=[pd.NaT, t['at'][0]])), "'pays.at' lacks 1 times"),
        (small() | {'time': {'pays': 'at', 'users': 'age'}}, "'users' has numbers"),
        (
            small(users=lambda t: t.assign(at=pd.Timestamp(0, tz='UTC')))
            | {'time': {'pays': 'at', 'users': 'at'}},
            "'users' has dates with a time zone",
        ),
    ],
)
def test_errors_name_their_cause(arguments, error):
    with pytest.raises((ValueError, TypeError), match=error):
        from_tables(**arguments)


def test_times_in_other_forms_are_the_same_times():
    forms = [
        lambda at: at.dt.tz_localize('UTC').dt.tz_convert('Asia/Tokyo'),
        lambda at: at.dt.as_unit('s'),
        lambda at: at.astype(object),
    ]
    for form in forms:
        data = from_tables(**small(pays=lambda t, form=form: t.assign(at=form(t['at']))))
        assert data['pays'].time.tolist() == [86_400, 60]


def test_learns_a_window_and_scores_next_months_rows_alone():
    tables = shop(150, 2500)
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        data = shop_graph(tables)
        clf = classifier(epochs=25, metric='roc_auc').fit(data)
    assert clf.score(data, 'test_mask') > 0.88

    asked = tables['examples'].drop(columns='dear').tail(3)
    expected = clf.predict_frame(data, asked.index)
    new = pd.DataFrame({'as_of': asked.as_of.max(), 'customer': ['new']}, index=[9999])
    customers = pd.concat([tables['customers'].head(1).set_axis(['new']), tables['customers']])
    later = tables | {'examples': pd.concat([asked, new]), 'customers': customers.assign()}
    found = clf.predict_frame(shop_graph(later, split=False))
    assert found.index.tolist() == [*asked.index, 9999]
    pd.testing.assert_frame_equal(found.head(3), expected, atol=1e-5, check_index_type=False)


def test_a_table_of_events_reads_its_own_history():
    orders = shop(40, 2000)['orders'][['customer', 'placed', 'price']].sort_values('placed')
    orders['placed'] += pd.to_timedelta(range(2000), 's')
    orders['y'] = (orders.groupby('customer').price.shift() > 0).astype(int)
    tables = {'orders': orders, 'customers': pd.DataFrame(index=orders.customer.unique())}
    links = {'orders': {'customer': 'customers'}}
    data = from_tables(tables, links, y=('orders', 'y'), time={'orders': 'placed'})
    data = split_nodes(data, by='time', gap=datetime.timedelta(days=1))
    assert classifier(epochs=40, metric='roc_auc').fit(data).score(data, 'test_mask') > 0.75
