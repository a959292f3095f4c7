"""Runs the Python snippets of some pages, and writes their output and pictures into the manual.

A `text` block right after a snippet is that snippet's output. A picture that a snippet saves goes
to docs/images. `NODE2GRIDS_DATA` names the folder that holds Cora.
"""

import contextlib
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).resolve().parent
SNIPPET = re.compile(r'```python\n(?P<code>.*?)```(\n\n```text\n(?P<shown>.*?)```)?', re.DOTALL)


def outputs(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Runs the snippets of a page in one namespace, and yields each with what it has printed."""
    namespace: dict[str, object] = {}
    for snippet in SNIPPET.finditer(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(snippet['code'], namespace)
        yield snippet, re.sub(r' +\n', '\n', printed.getvalue())


def write_shop(text: str) -> None:
    """Writes the database of the guide to databases, if the page `text` goes on from that."""
    if 'shop.sqlite' in text and 'create table' not in text:
        next(outputs((DOCS / 'databases.md').read_text()))


def refresh(page: Path) -> None:
    """Runs `page` in an empty folder, and replaces the output and the pictures that it shows."""
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path('data').symlink_to(os.environ['NODE2GRIDS_DATA'])
        write_shop(text)
        for snippet, printed in reversed(list(outputs(text))):
            if snippet['shown'] is not None:
                text = text[: snippet.start('shown')] + printed + text[snippet.end('shown') :]
        for picture in Path(folder).glob('*.png'):
            shutil.copy(picture, DOCS / 'images')
    page.write_text(text)


if __name__ == '__main__':
    for path in [Path(name).resolve() for name in sys.argv[1:]]:
        refresh(path)
