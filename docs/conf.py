"""Sphinx's settings. `make docs` reads the pages where they are, with the README as the first."""

import posixpath

import pyg_node2grids

project = 'pyg_node2grids'
release = pyg_node2grids.__version__
extensions = ['myst_parser', 'sphinx.ext.autodoc', 'sphinx.ext.napoleon']
root_doc = 'README'
include_patterns = ['README.md', 'CHANGELOG.md', 'docs/*.md', 'docs/*.rst']
myst_heading_anchors = 3
autodoc_member_order = 'bysource'
autodoc_typehints = 'none'
autodoc_inherit_docstrings = False
html_theme = 'furo'
html_static_path = ['static']
html_css_files = ['manual.css']
toc_object_entries_show_parents = 'hide'
html_show_copyright = False

PARTS = {
    "The paper's method": 'paper pyg paper-details',
    'Estimators on graphs': (
        'graphs tables typed-graphs choosing explaining large-graphs serving method'
    ),
    'Databases': 'databases reading questions production time',
    'Reference': 'api reference results speed ../CHANGELOG contributing',
}


def add_contents(app, name, source):
    """The README is also read outside the site, so it cannot hold Sphinx's table of contents."""
    if name != root_doc:
        return
    for caption, pages in PARTS.items():
        paths = [posixpath.normpath(f'docs/{page}') for page in pages.split()]
        lines = ['', '```{toctree}', ':hidden:', f':caption: {caption}', *paths, '```']
        source[0] += '\n'.join(lines)


def setup(app):
    app.connect('source-read', add_contents)
