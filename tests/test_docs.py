"""The snippets of each page run in order, in one namespace, and print what the page shows."""

import doctest
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
from helpers import REPO, run_script

import pyg_node2grids
from pyg_node2grids import Node2GridsClassifier

PAGES = [REPO / 'README.md', *sorted((REPO / 'docs').glob('*.md'))]
NEEDS = {
    'pandas': 'pandas',
    'onnxruntime': 'import onnxruntime',
    'optuna': 'import optuna',
    'matplotlib': 'pyg_node2grids.plot',
    'sqlalchemy': "read_tables('",
}
GUIDES = ('paper.md', 'graphs.md', 'databases.md')
runner = SimpleNamespace(**runpy.run_path(str(REPO / 'docs/run_guides.py')))


def first_words(output):
    """The first line without its numbers, which differ a little from machine to machine."""
    return re.sub(r'\d+', '0', output.partition('\n')[0]).split()


@pytest.mark.parametrize(
    'page', [page for page in PAGES if '```python' in page.read_text()], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch, request):
    text = page.read_text()
    for package, sign in NEEDS.items():
        if sign in text:
            pytest.importorskip(package)
    if 'Planetoid(' in text:
        (tmp_path / 'data').symlink_to(request.getfixturevalue('root'))
    monkeypatch.chdir(tmp_path)
    if page.name == 'README.md':
        run_script('examples/make_shop.py', '--customers=200')
    else:
        runner.write_shop(text)

    for snippet, printed in runner.outputs(text):
        if page.name != 'README.md':
            assert first_words(printed) == first_words(snippet['shown'] or '')
    assert page.name not in GUIDES or any(tmp_path.glob('*.png'))


@pytest.mark.parametrize('name', pyg_node2grids.__all__)
def test_each_public_name_has_an_example_that_runs(name):
    public = getattr(pyg_node2grids, name)
    if 'import pandas' in public.__doc__:
        pytest.importorskip('pandas')
    names = vars(sys.modules[public.__module__]).copy()
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert failed == 0 < attempted


def anchors(page):
    titles = re.findall(r'^#+ (.*)', page.read_text(), re.MULTILINE)
    return [re.sub(r'[^\w -]', '', title).lower().replace(' ', '-') for title in titles]


def test_links():
    pattern = r'\]\((?!http)([^)#]*)#?([^)]*)\)'
    pages = [*PAGES, REPO / 'CHANGELOG.md']
    links = [(page, *link) for page in pages for link in re.findall(pattern, page.read_text())]
    assert links
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_api_page_is_complete():
    text = (REPO / 'docs/api.md').read_text()
    assert [name for name in pyg_node2grids.__all__ if f'{name}(' not in text] == []
    assert [name for name in Node2GridsClassifier().settings if f'`{name}`' not in text] == []
