"""The names of columns: short, and never the same for two."""

from pyg_node2grids.databases.streams.expressions import Field, Key, Pair, Stream, Window
from pyg_node2grids.databases.streams.layout import Link
from pyg_node2grids.databases.streams.names import Namer

PARENTS = {
    'asked': {'user': 'users'},
    'users': {'town': 'towns'},
    'towns': {},
    'orders': {'user': 'users'},
    'lines': {'order': 'orders'},
    'mails': {'sender': 'users', 'receiver': 'users'},
}
LINKS = {
    table: {name: Link(parent, None, 1) for name, parent in parents.items()}
    for table, parents in PARENTS.items()
}
QTY, LABEL, WEEK = Field('number', (), 'qty'), Field('label'), 7 * 86_400


def stream(table, *theirs, own=('user',), column='', event=None):
    return Stream(table, (Key(own, theirs, column),), event)


def test_names_leave_out_only_what_goes_without_saying():
    orders = Window(stream('orders', 'user'), 'count')
    expected = {
        orders: 'number of orders',
        Window(stream('lines', 'order', 'user'), 'sum', QTY, WEEK): 'sum of lines.qty, last week',
        Window(stream('orders', 'user'), 'age', latest=1): 'days since the latest of orders',
        Window(stream('mails', 'sender'), 'count'): 'number of mails with this sender',
        Window(stream('mails', 'receiver'), 'count'): 'number of mails with this receiver',
        Window(Stream('orders', ()), 'count'): 'number of orders overall',
        Window(stream('orders', 'user', 'town', own=('user', 'town')), 'count'): (
            'number of orders with the same town'
        ),
        Window(stream('orders', 'user', column='plan'), 'count'): (
            'number of orders with the same plan'
        ),
        Window(stream('asked', 'user', event=LABEL), 'mean', LABEL): 'mean of earlier label',
        Pair(orders, QTY, '/'): '(number of orders) / (qty)',
        Field('tokens', ('user',), 'plan', ('free',)): 'user.plan=free',
    }
    assert Namer(LINKS, 'asked', True).names(list(expected)) == list(expected.values())


def test_two_columns_never_share_a_name():
    scores = [Field('tokens', ('user',), 'plan', ('a', 'b'), (1.0, last)) for last in (2.0, 3.0)]
    names = Namer(LINKS, 'asked', True).names(scores)
    assert names == ['score of user.plan', 'score of user.plan (2)']
