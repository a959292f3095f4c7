"""The file that holds a saved model or a checkpoint."""

import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch

FORMAT = 'pyg_node2grids'
VERSION = 1


def write(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Replaces `path` in one step, so that it always holds a whole file."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.{path.name}.{uuid.uuid4().hex[:8]}.tmp')
    try:
        with partial.open('xb') as file:
            torch.save({'format': FORMAT, 'version': VERSION, **content}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    problem = f"'{path}' is damaged, or is not a Node2Grids model of format version {VERSION}"
    with open(path, 'rb') as file:
        try:
            with zipfile.ZipFile(file) as archive:  # `torch.load` does not verify checksums.
                if (name := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"wrong checksum for '{name}'")
            file.seek(0)
            content = torch.load(file, map_location='cpu', weights_only=True)
        except Exception as error:  # Bad bytes raise many kinds.
            raise ValueError(problem) from error
    if not isinstance(content, dict) or content.get('format') != FORMAT:
        raise ValueError(problem)
    if content.get('version') != VERSION:
        raise ValueError(
            f"'{path}' has format version {content.get('version')}, but this release reads "
            f'version {VERSION}: upgrade pyg_node2grids'
        )
    return content
