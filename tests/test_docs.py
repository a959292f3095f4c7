"""The snippets of each page run in order, in one namespace."""

import doctest
import re
import sys

import pytest
from helpers import REPO, run_script

import pyg_node2grids
from pyg_node2grids import Node2GridsClassifier

PAGES = [REPO / 'README.md', *sorted((REPO / 'docs').glob('*.md'))]


def snippets(page):
    return '\n'.join(re.findall(r'```python\n(.*?)```', page.read_text(), re.DOTALL))


@pytest.mark.parametrize('page', [p for p in PAGES if snippets(p)], ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch, request):
    code = snippets(page)
    for package in ('pandas', 'onnxruntime', 'optuna'):
        if f'import {package}' in code:
            pytest.importorskip(package)
    if 'Planetoid(' in code:
        (tmp_path / 'data').symlink_to(request.getfixturevalue('root'))
    monkeypatch.chdir(tmp_path)
    if 'shop.sqlite' in code:
        pytest.importorskip('sqlalchemy')
        run_script('examples/make_shop.py', '--customers=200')
    exec(compile(code, page.name, 'exec'), {})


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
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, page.read_text())]
    assert links
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_api_page_is_complete():
    text = (REPO / 'docs/api.md').read_text()
    assert [name for name in pyg_node2grids.__all__ if f'{name}(' not in text] == []
    assert [name for name in Node2GridsClassifier().settings if f'`{name}`' not in text] == []
