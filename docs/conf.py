"""Sphinx's settings. `make docs` reads the pages where they are, with the README as the first."""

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
html_show_copyright = False

PAGES = 'choosing tables types-and-time production pyg serving large-graphs method results speed'
PAGES += ' api reference'


def add_contents(app, name, source):
    """The README is also read outside the site, so it cannot hold Sphinx's table of contents."""
    if name == root_doc:
        pages = [*(f'docs/{page}' for page in PAGES.split()), 'CHANGELOG', 'docs/contributing']
        source[0] += '\n'.join(['', '```{toctree}', ':hidden:', *pages, '```'])


def setup(app):
    app.connect('source-read', add_contents)
