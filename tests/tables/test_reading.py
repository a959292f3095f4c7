"""`read_tables`, on real files and a real server."""

import os
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing

import pytest

from pyg_node2grids import from_tables, read_tables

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
    data = from_tables(tables, links, time={'order': 'placed'})
    assert data['order', 'Home', 'house holds'].edge_index.tolist() == [[0, 2], [1, 0]]
    assert data['notes', 'o+l', 'a.b; drop'].edge_index.tolist() == [[0, 1], [2, 0]]
    assert dict(data['order'].column_kinds.tolist()) == {'price': 'number', 'paid': 'number'}


@pytest.mark.parametrize('rows', [1, 1000])
def test_sqlite(tmp_path, monkeypatch, rows):
    monkeypatch.setattr('pyg_node2grids.databases.connections.CHUNK_ROWS', rows)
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
    assert list(tables) == ['users', 'visits'] and links == {'visits': {'who': 'users'}}
    assert tables['visits']['at'].dt.tz_convert('UTC').dt.hour.tolist() == [11, 10]
    data = from_tables(tables, links, time={'visits': 'at'})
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
