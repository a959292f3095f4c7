"""The file format of models, checkpoints and neighbour tables.

A file is an archive of `torch.save` that holds only tensors and built-in types, so opening it runs
no code. It has a version and a checksum, and is replaced atomically.
"""

import io
import os
import stat
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from .typing import Stored

FORMAT = 'pyg_node2grids'
VERSION = 5  # `compat/` upgrades the files of earlier versions.
TAG = ('class',)  # The key of a stored object's tag. As a tuple, it cannot clash with a column.
ZIP_FOLDER = 0x10  # The bit of a ZIP entry's attributes that marks a folder.

PathLike = str | os.PathLike[str]
Kind = TypeVar('Kind', bound=type)

_tags: dict[type, str] = {}


def stored_as(tag: str) -> Callable[[Kind], Kind]:
    """Lets files hold a dataclass. They name it by `tag`, so the class may be renamed or moved.

    The tag and the names of the fields are part of the format.
    """

    def register(kind: Kind) -> Kind:
        _tags[kind] = tag
        return kind

    return register


def checksum(content: Any) -> str:
    """Returns a hash of nested tensors and plain values, whatever their device or strides."""
    digest = xxhash.xxh3_128()

    def add(item: Any) -> None:
        if isinstance(item, Tensor):
            digest.update(f'{item.dtype}{list(item.shape)}'.encode())
            digest.update(as_bytes(item))
        elif isinstance(item, (dict, list, tuple)):
            digest.update(f'[{len(item)}]'.encode())
            for part in item.items() if isinstance(item, dict) else item:
                add(part)
        else:
            digest.update(f'{item!a};'.encode())

    add(content)
    return digest.hexdigest()


def plain(item: Any) -> Any:
    """Returns `item` in CPU tensors and built-in types, which `weights_only` can load.

    A dataclass with a tag from `stored_as` becomes a dict of its fields and its tag.
    """
    if item is None or isinstance(item, bool):
        return item
    if isinstance(item, Tensor):
        return item.cpu()
    if type(item) in _tags:
        item = {TAG: _tags[type(item)]} | {f.name: getattr(item, f.name) for f in fields(item)}
    if isinstance(item, dict):
        return {plain(key): plain(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return (list if isinstance(item, list) else tuple)(map(plain, item))
    if isinstance(item, str):
        return str.__str__(item)  # `str` of an enum would give the member's name.
    if isinstance(item, Integral):
        return int(item)
    if isinstance(item, Real):
        return float(item)
    if isinstance(item, np.bool_):
        return bool(item)
    raise TypeError(f'{item!r:.60} cannot be saved: pass a number or a string in its place')


def restored(item: Any) -> Any:
    """Undoes `plain`. The only classes that it instantiates are those that have a tag."""
    if isinstance(item, (list, tuple)):
        return type(item)(map(restored, item))
    if not isinstance(item, dict):
        return item.to('cpu', copy=True) if isinstance(item, Tensor) else item
    values = {key: restored(value) for key, value in item.items()}
    if TAG not in values:
        return values
    classes = {tag: kind for kind, tag in _tags.items()}
    return classes[values.pop(TAG)](**values)


def as_bytes(tensor: Tensor) -> Any:
    """Returns the elements of `tensor` in row-major order, as a NumPy array of bytes."""
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride() != (1,):  # `contiguous` leaves the stride of one element or none as it is.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def locate(path: PathLike) -> Path:
    """Returns the absolute path, and refuses one that exists but is no regular file."""
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        error = IsADirectoryError if path.is_dir() else OSError
        raise error(f"'{path}' is not a regular file: choose another path")
    return path


@contextmanager
def _temporary_beside(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Opens a temporary file beside `path`. It is removed at the end, unless it was renamed."""
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"'{path}' is read-only")
    temporary = path.with_name(f'.{path.name[:50]}.{uuid.uuid4().hex[:8]}.tmp')
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open('xb') as file:
            if path.exists():
                temporary.chmod(stat.S_IMODE(path.stat().st_mode))
            yield temporary, file
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: PathLike) -> None:
    """Raises the error that writing to `path` would, so that it comes before any long work."""
    try:
        with _temporary_beside(locate(path)):
            pass
    except OSError as error:
        raise type(error)(f"'{path}' cannot be written: {error}") from error


def write(path: PathLike, content: Stored) -> None:
    """Writes `content` to `path` atomically, so that `path` always holds a whole file."""
    content = plain({'format': FORMAT, 'version': VERSION, **content})
    # torch's writer turns an interrupt or a full disk into other errors, so it gets no real file.
    buffer = io.BytesIO()
    path = locate(path)
    torch.save({**content, 'checksum': checksum(content)}, buffer)
    with _temporary_beside(path) as (temporary, file):
        file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())
        file.close()
        temporary.replace(path)


def read(path: PathLike, kind: str) -> Stored:
    """Returns the verified content of a file, which must hold the `kind` 'model' or 'table'."""
    problem = f"'{path}' is damaged, or is not a Node2Grids {kind} of format version 1 to {VERSION}"
    with locate(path).open('rb') as file:
        try:
            _check_archive(file)
            content = _load(file)
        except Exception as error:  # Bad bytes raise many kinds of error.
            raise ValueError(problem) from error
    if not isinstance(content, dict) or content.get('format') != FORMAT:
        raise ValueError(problem)
    if (version := content.get('version')) not in range(1, VERSION + 1):
        raise ValueError(
            f"'{path}' has format version {version}, but this release reads versions 1 to "
            f'{VERSION}: upgrade pyg_node2grids'
        )
    stored_checksum = content.pop('checksum', None)
    if stored_checksum != (None if version == 1 else checksum(content)):
        raise ValueError(f'{problem}: its content does not match its checksum')
    if (stored_kind := content.get('kind', 'model')) != kind:
        raise ValueError(f"'{path}' holds a {stored_kind}, not a {kind}")
    return content


def _check_archive(file: BinaryIO) -> None:
    """Raises an error if the ZIP archive is damaged.

    `torch.load` verifies no CRC, and would not read an entry that is marked as a folder.
    """
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        has_checksums = any(entry.CRC for entry in entries)  # torch can be told to write none.
        if has_checksums and (name := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"wrong checksum for '{name}'")
        if any(entry.external_attr & ZIP_FOLDER for entry in entries):
            raise zipfile.BadZipFile('an entry is a folder')


def _load(file: BinaryIO) -> Any:
    """Returns the content of an archive, without running any code that it holds."""
    # Format 2 may hold a preset's name as a NumPy string.
    strings: list[Any] = [np.str_('').__reduce__()[0], np.dtype, type(np.dtype(str))]
    allowed = torch.serialization.get_safe_globals()
    file.seek(0)
    with torch.serialization.safe_globals([item for item in strings if item not in allowed]):
        return torch.load(file, map_location='cpu', weights_only=True, mmap=False)
