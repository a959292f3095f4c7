"""`read_tables`, on real files and a real server."""

import datetime
import os
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from decimal import Decimal

import pytest

from pyg_node2grids import describe_tables, from_tables, read_tables

pd = pytest.importorskip('pandas')
sql = pytest.importorskip('sqlalchemy')

BIG = 2**60 + 1
SHOP = f"""
create table "house holds" (id bigint primary key, "odd "" 100%" text, since date);
create table "order" (
    id integer primary key, "Home" bigint references "house holds" (id), placed timestamp,
    price decimal(8, 2), paid boolean);
create table "a.b; drop" (
    "order" integer references "order" (id), line integer, primary key ("order", line));
create table notes (
    o integer, l integer, foreign key (o, l) references "a.b; drop" ("order", line));
create table nothing_yet (id integer primary key, "order" integer references "order" (id));
create view everything as select * from "order";
insert into "house holds" values ({BIG}, 'a', '2020-01-02'), ({BIG + 1}, null, null);
insert into "order" values (1, {BIG + 1}, '2025-01-01 10:00:00', 1.25, true),
    (2, null, '2025-01-02 00:00:00.5', null, false), (3, {BIG}, '2025-01-03', 7, null);
insert into "a.b; drop" values (1, 1), (3, 1), (3, 2);
insert into notes values (3, 2), (1, 1);
"""


def sqlite_file(folder, script=SHOP):
    path = folder / 'my shop?#%.db'
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def duckdb_file(folder):
    with pytest.importorskip('duckdb').connect(folder / 'shop.db') as connection:
        connection.execute(SHOP)
    return folder / 'shop.db'


@pytest.fixture
def postgres():
    """Gives a function from a script to the URL of a new database."""
    if not (server := os.environ.get('NODE2GRIDS_POSTGRES')):
        pytest.skip('NODE2GRIDS_POSTGRES does not name a server')
    name = f'test_{uuid.uuid4().hex}'
    url = sql.make_url(server).set(database=name)

    def run(url, script):
        engine = sql.create_engine(url, isolation_level='AUTOCOMMIT', poolclass=sql.NullPool)
        with engine.connect() as connection:
            connection.exec_driver_sql(script.replace('%', '%%'))
        return url

    run(server, f'create database {name}')
    yield lambda script: run(url, script)
    run(server, f'drop database {name}')  # It fails if a connection was left open.


def check_shop(source):
    tables, links = read_tables(source)
    assert list(tables) == ['a.b; drop', 'house holds', 'notes', 'nothing_yet', 'order']
    assert links == {
        'order': {'Home': 'house holds'},
        'a.b; drop': {'order': 'order'},
        'notes': {('o', 'l'): 'a.b; drop'},
        'nothing_yet': {'order': 'order'},
    }
    assert tables['house holds'].index.tolist() == [BIG, BIG + 1]
    assert list(tables['house holds']) == ['odd " 100%', 'since']
    assert tables['house holds'].since.iloc[0] == pd.Timestamp('2020-01-02')
    assert tables['order'].placed[2] == pd.Timestamp('2025-01-02 00:00:00.5')
    assert tables['order'].price.dropna().tolist() == [1.25, 7]
    data = from_tables(tables, links, time=dict.fromkeys(tables) | {'order': 'placed'})
    assert data['order', 'Home', 'house holds'].edge_index.tolist() == [[0, 2], [1, 0]]
    assert data['notes', 'o+l', 'a.b; drop'].edge_index.tolist() == [[0, 1], [2, 0]]
    assert dict(data['order'].column_kinds.tolist()) == {'price': 'number', 'paid': 'number'}


@pytest.mark.parametrize('rows', [1, 1000])
def test_sqlite(tmp_path, monkeypatch, rows):
    monkeypatch.setattr('pyg_node2grids.databases.sql.CHUNK_ROWS', rows)
    path = sqlite_file(tmp_path)
    before = path.read_bytes()
    url = sql.URL.create('sqlite', database=str(path))
    for source in (path, str(path), url, sql.create_engine(url)):
        check_shop(source)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_duckdb(tmp_path):
    path = duckdb_file(tmp_path)
    before = path.read_bytes()
    check_shop(path)
    check_shop(f'duckdb:///{path}')
    assert path.read_bytes() == before


def test_postgres(postgres):
    url = postgres(SHOP)
    check_shop(url.render_as_string())
    engine = sql.create_engine(url)
    check_shop(engine)
    with engine.begin() as connection:  # The user's engine may still write.
        connection.exec_driver_sql('delete from notes')
    engine.dispose()


def test_what_only_postgres_has(postgres):
    script = """
    create schema other; create table other.users (id int primary key);
    create type mood as enum ('glad', 'sad');
    create table users (
        id uuid primary key, mood mood, tags text[], twin int references other.users);
    create table visits (who uuid references users, at timestamptz) partition by range (at);
    create table early partition of visits for values from (minvalue) to ('2025-05-01');
    create table late partition of visits default;
    insert into users values (gen_random_uuid(), 'glad', '{a,b}', null);
    insert into visits select id, at::timestamptz from users,
        unnest(array['2025-01-01 12:00+01', '2025-07-01 12:00+02']) at;
    """
    tables, links = read_tables(postgres(script))
    assert list(tables) == ['users', 'visits', 'other.users']
    assert links == {'visits': {'who': 'users'}, 'users': {'twin': 'other.users'}}
    assert tables['visits']['at'].dt.tz_convert('UTC').dt.hour.tolist() == [11, 10]
    data = from_tables(tables, links, time={'visits': 'at', 'users': None})
    assert data['visits', 'who', 'users'].num_edges == 2


def test_keys_as_people_declare_them(tmp_path):
    script = """
    create table Users (ID integer primary key, mail text unique);
    create table tags (name text unique, weight real);
    create table posts (
        author references users, reader references USERS (mail), tag references tags (NAME),
        old references gone (id), written datetime);
    insert into Users values (5, 'a@b'), (6, 'c@d'), (7, null), (8, null);
    insert into tags values ('x', 1);
    insert into posts values (5, 'c@d', 'x', 1, 1700000000), (6, null, null, 2, 1700000001);
    """
    tables, links = read_tables(sqlite_file(tmp_path, script))
    assert links == {'posts': {'author': 'Users', 'reader': 'Users', 'tag': 'tags'}}
    assert tables['posts'].reader.dropna().tolist() == [6]
    assert tables['posts'].written.tolist() == [1700000000, 1700000001]
    assert tables['tags'].index.tolist() == ['x']


def test_frames_and_parquet(tmp_path):
    polars, pyarrow = pytest.importorskip('polars'), pytest.importorskip('pyarrow')
    columns = {'id': [3, 4], 'user': [BIG, None], 'kind': ['a', 'b']}
    arrow = pyarrow.table(columns)
    frame = arrow.to_pandas(integer_object_nulls=True)
    frame.to_parquet(tmp_path / 'one.parquet')
    frame.to_parquet(tmp_path / 'parts', partition_cols=['kind'])
    frame.set_index('id').to_parquet(tmp_path / 'indexed.parquet')
    (tmp_path / 'notes.txt').write_text('no table')
    frames = {'pandas': frame, 'arrow': arrow, 'polars': polars.DataFrame(columns)}
    frames['lazy'] = frames['polars'].lazy()
    for source, names in ((frames, list(frames)), (tmp_path, ['indexed', 'one', 'parts'])):
        tables, links = read_tables(source, keys=dict.fromkeys(names, 'id'))
        assert list(tables) == names and links == {}
        for table in tables.values():
            assert table.index.tolist() == [3, 4] and table.kind.tolist() == ['a', 'b']
            assert table.user.dropna().tolist() == [BIG]
    assert list(frame) == list(columns)


def test_a_missing_path_creates_no_file(tmp_path):
    path = tmp_path / 'none.db'
    for source in (
        path,
        f'sqlite:///{path}',
        f'duckdb:///{path}',
        sql.create_engine(f'sqlite:///{path}'),
    ):
        with pytest.raises(FileNotFoundError, match=r'none\.db'):
            read_tables(source)
    assert list(tmp_path.iterdir()) == []


def test_refusals(tmp_path):
    (tmp_path / 'a.csv').write_text('a,b\n1,2\n')
    for source in (tmp_path, tmp_path / 'a.csv'):
        with pytest.raises(ValueError, match='read_csv'):
            read_tables(source)
    frames = {'a': pd.DataFrame({'id': [1, 1]})}
    for keys, message in [
        ({'b': 'id'}, 'names the tables'),
        ({'a': 'x'}, 'no column'),
        ({'a': 'id'}, 'duplicate'),
    ]:
        with pytest.raises(ValueError, match=message):
            read_tables(frames, keys=keys)
    with pytest.raises(TypeError, match='must be a path'):
        read_tables(3)


def test_a_missing_driver_is_named(tmp_path, monkeypatch):
    files = {'duckdb': duckdb_file(tmp_path), 'sqlalchemy': sqlite_file(tmp_path)}
    for name, source in (
        {'pg8000': f'postgresql+pg8000://me@/db?unix_sock={tmp_path}/s'} | files
    ).items():
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(ImportError, match=name):
            read_tables(source)


def test_too_large_a_table_is_refused_unread(tmp_path, monkeypatch):
    script = """create table big as with recursive n(i) as
        (select 1 union all select i + 1 from n where i < 5000)
        select case when i < 1000 then hex(zeroblob(5000)) end as text from n"""
    monkeypatch.setattr('pyg_node2grids.devices.free_memory', lambda device: 10**7)
    monkeypatch.setattr('pyg_node2grids.databases.reading._read', None)
    with pytest.raises(MemoryError, match="'big' of 5,000 rows"):
        read_tables(sqlite_file(tmp_path, script))


def test_a_long_read_shows_progress(tmp_path, monkeypatch, capsys):
    path = sqlite_file(tmp_path)
    read_tables(path)
    assert capsys.readouterr().err == ''
    monkeypatch.setattr('pyg_node2grids.databases.reading.PROGRESS_DELAY', 0)
    read_tables(path)
    assert 'row/s' in capsys.readouterr().err


def test_the_programs_own_locks_on_a_file_stay(tmp_path):
    """Without them, another process takes itself for the last, and deletes the log of commits."""
    path = tmp_path / 'shop.sqlite'
    script = 'import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.executescript(sys.argv[2])'

    def elsewhere(statement):
        subprocess.run(
            [sys.executable, '-S', '-c', f'{script}; c.close()', path, statement], check=True
        )

    with closing(sqlite3.connect(path, isolation_level=None)) as own:
        own.executescript('pragma journal_mode=wal; create table t(v); insert into t values (1)')
        read_tables(path)
        elsewhere('select count(*) from t')
        own.execute('insert into t values (2)')
        elsewhere('insert into t values (3)')
        own.execute('insert into t values (4)')
    assert read_tables(path)[0]['t'].v.tolist() == [1, 2, 3, 4]


def test_categories_of_polars():
    polars = pytest.importorskip('polars')
    frame = polars.DataFrame({'c': polars.Series(['x', 'y', None], dtype=polars.Categorical)})
    assert read_tables({'a': frame})[0]['a'].c.tolist()[:2] == ['x', 'y']


def test_sqlite_values_come_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr('pyg_node2grids.databases.sql.CHUNK_ROWS', 2)
    script = f"""
    create table t (n integer, word text, photo blob, day date, julian datetime, big);
    insert into t values (1, cast(x'5afc' as text), x'ffd8', '2024-01-05', 2460000.5, {BIG}),
        (2, cast(x'5ae4' as text), null, '', null, null), ('', '', x'', null, null, '');
    """
    tables, links = read_tables(sqlite_file(tmp_path, script))
    found = {name: column.dropna().tolist() for name, column in tables['t'].items()}
    assert found == {
        'n': [1, 2],
        'word': ['Z\\xfc', 'Z\\xe4', ''],
        'photo': [b'\xff\xd8', b''],
        'day': [pd.Timestamp('2024-01-05')],
        'julian': [2460000.5],
        'big': [BIG],
    }
    kinds = describe_tables(from_tables(tables, links)).kind.tolist()
    assert kinds == ['number', 'category', 'other', 'date', 'unread date', 'number']


def test_keys_match_as_in_the_database_and_orphans_are_counted(tmp_path):
    script = """
    create table u (id integer primary key, mail text collate nocase unique);
    create table m (a text collate nocase, b text, primary key (a, b));
    create table o (u text references u, mail references u (mail), a, b integer,
        foreign key (a, b) references m);
    insert into u values (1, 'Ann@x'), (2, 'Bob@x');
    insert into m values ('Ann', '01'), ('Ann', '1');
    insert into o values (2, 'bob@X', 'ann', 1), (1, 'ANN@x', 'ANN', 1), (3, 'cy@x', 'cy', 1),
        ('', null, null, 1);
    """
    data = from_tables(*read_tables(sqlite_file(tmp_path, script)))
    found = {key[1]: data[key].edge_index.tolist() for key in data.edge_types if key[0] == 'o'}
    assert found == {'u': [[0, 1], [1, 0]], 'mail': [[0, 1], [1, 0]], 'a+b': [[0, 1], [1, 1]]}
    assert describe_tables(data).query("table == 'o'").orphans.tolist() == [1, 1, 1, 1]


def test_duckdb_values_and_an_open_connection():
    with pytest.importorskip('duckdb').connect() as connection:
        connection.execute(f"""create table t as select {BIG}::decimal(38, 0) id, 1.10 price,
            0.1234567890123456789::decimal(30, 20) rate, {2**70}::hugeint huge, [1, 2] tags,
            'infinity'::date "valid to", timetz '10:30:00+01' opens""")
        connection.execute('begin; insert into t (id) values (1)')
        table = read_tables(connection)[0]['t']
        assert table.id.tolist() == [BIG, 1] and table['valid to'].isna().all()
        assert table.iloc[0, 1:4].tolist() == [1.1, Decimal('0.1234567890123456789'), 2**70]
        assert from_tables({'t': table[['opens']]}, {})['t'].x[0, 0] == 10.5
        connection.rollback()  # The user's transaction is still open.
        assert len(read_tables(connection)[0]['t']) == 1
        connection.begin()  # None was left open.


@pytest.mark.parametrize('is_wrapped', [False, True])
def test_an_open_sqlite_connection_keeps_its_transaction_and_settings(is_wrapped):
    with closing(sqlite3.connect(':memory:')) as driver:
        driver.executescript(SHOP)
        source = sql.create_engine('sqlite://', creator=lambda: driver).connect()
        source = source if is_wrapped else driver
        run = source.exec_driver_sql if is_wrapped else source.execute
        check_shop(source)
        assert not driver.in_transaction
        driver.row_factory = sqlite3.Row
        run('insert into notes values (3, 1)')
        assert len(read_tables(source)[0]['notes']) == 3
        assert (driver.text_factory, driver.row_factory) == (str, sqlite3.Row)
        assert driver.in_transaction and len(run('select * from notes').fetchall()) == 3


def test_an_engine_is_read_from_one_snapshot(tmp_path):
    script = 'pragma journal_mode=wal; create table a (n); create table b (n)'
    engine = sql.create_engine(
        sql.URL.create('sqlite', database=str(path := sqlite_file(tmp_path, script)))
    )

    @sql.event.listens_for(engine, 'before_cursor_execute')
    def write(*_):
        with closing(sqlite3.connect(path)) as other:
            other.executescript('insert into a values (1); insert into b values (1)')

    tables, _ = read_tables(engine)
    assert len(tables['a']) == len(tables['b']) > 0


SCHEMAS = """
create schema "web shop"; create table "web shop".users (id int primary key);
create table "web shop".orders (who int references "web shop".users (id));
create view "web shop".recent as select 1 as n; create table users (n int);
"""


@pytest.mark.parametrize('kind', ['duckdb', 'postgres'])
def test_tables_of_other_schemas_and_views(kind, request, tmp_path):
    if kind == 'postgres':
        source, default = request.getfixturevalue('postgres')(SCHEMAS), 'public'
    else:
        source, default = tmp_path / 'a.db', 'main'
        with pytest.importorskip('duckdb').connect(source) as connection:
            connection.execute(SCHEMAS)
    assert list(read_tables(source)[0]) == ['users']
    names = ['web shop.orders', 'web shop.users', 'web shop.recent', f'{default}.users']
    tables, links = read_tables(source, tables=iter(names))
    assert list(tables) == names and links == {'web shop.orders': {'who': 'web shop.users'}}
    assert tables['web shop.recent'].n.tolist() == [1]
    with pytest.raises(ValueError, match=r"no table \['orders; drop'\].*'web shop.orders'"):
        read_tables(source, tables=['orders; drop'])


def test_the_types_and_heirs_of_postgres(postgres):
    script = f"""
    create table t (id numeric(30) primary key, paid money, opens time, tags int[], doc jsonb,
        valid_to timestamptz, rate numeric, photo bytea, wait interval, span int4range);
    insert into t values ({BIG}, 1234.5, '13:30', '{{1,2}}', '{{"a": 1}}', 'infinity',
        0.1234567890123456789, '\\xff', '36 hours', '[1,3)');
    create table bills (n int); create table old_bills () inherits (bills);
    create table towns (n int); create table capitals (state text) inherits (towns);
    insert into bills values (1); insert into old_bills values (2);
    insert into towns values (1); insert into capitals values (2, 'a');
    create table padded (code char(4) primary key);
    create table uses (code varchar references padded);
    insert into padded values ('a'); insert into uses values ('a');
    """
    tables, links = read_tables(postgres(script))
    row = tables['t'].loc[BIG]
    assert row[:4].tolist() == [1234.5, datetime.time(13, 30), [1, 2], {'a': 1}]
    assert pd.isna(row.valid_to) and row.rate == Decimal('0.1234567890123456789')
    rows = {name: table.n.tolist() for name, table in tables.items() if 'n' in table}
    assert rows == {'bills': [1, 2], 'towns': [1], 'capitals': [2]}
    assert from_tables(tables, links)['uses', 'code', 'padded'].edge_index.tolist() == [[0], [0]]
    data = from_tables({'t': tables['t']}, {})
    features = dict(zip(data['t'].feature_names, data['t'].x[0].tolist(), strict=True))
    assert [features[name] for name in ('paid', 'opens', 'wait')] == [1234.5, 13.5, 1.5]


@pytest.mark.parametrize('autocommit', [False, True])
def test_an_open_connection_of_postgres(postgres, autocommit):
    options = {'isolation_level': 'AUTOCOMMIT'} if autocommit else {}
    engine = sql.create_engine(postgres(SHOP), poolclass=sql.NullPool, **options)
    with engine.connect() as connection:
        driver = connection.connection.driver_connection
        for source in (connection, driver):
            check_shop(source)
            assert not driver.info.transaction_status and driver.autocommit == autocommit
        connection.exec_driver_sql('delete from notes')
        for source in (connection, driver):
            assert len(read_tables(source)[0]['notes']) == 0
        connection.rollback()
    assert len(read_tables(engine)[0]['notes']) == (0 if autocommit else 2)


def test_parquet_keeps_all_files_columns_and_zeros(tmp_path):
    pytest.importorskip('pyarrow')
    (tmp_path / 'parts').mkdir()
    pd.DataFrame({'n': [1], 'coupon': [None]}).to_parquet(tmp_path / 'parts/0.parquet')
    pd.DataFrame({'n': [2.5], 'coupon': ['a'], 'new': [BIG]}).to_parquet(
        tmp_path / 'parts/1.parquet'
    )
    zips = pd.DataFrame({'n': [1, 2], 'zip': ['02134', '94110'], 'year': [2024, 2025]})
    zips.to_parquet(tmp_path / 'zips', partition_cols=['year', 'zip'])
    zips.to_parquet(tmp_path / 'one.parquet.gzip', compression='gzip')
    tables, _ = read_tables(tmp_path)
    found = {name: {c: v.dropna().tolist() for c, v in t.items()} for name, t in tables.items()}
    parts = {'n': [1, 2.5], 'coupon': ['a'], 'new': [BIG]}
    assert found == {'one': zips.to_dict('list'), 'zips': zips.to_dict('list'), 'parts': parts}
    (tmp_path / 'parts/_delta_log').mkdir()
    for folder in (tmp_path, tmp_path / 'parts'):
        with pytest.raises(ValueError, match="parts' is a table of Delta"):
            read_tables(folder)
    assert list(read_tables(tmp_path, tables='one')[0]) == ['one']
