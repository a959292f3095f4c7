"""Says where the arrays lie that are as large as a graph: in memory, or in mapped files.

Long work is cut into numbered pieces. In a `work_dir`, each piece is a file that appears only once
it is whole. A process makes the pieces that no other has locked, so ranks and separate fits divide
the work without talking to each other, and a run that was killed goes on where it stopped.
"""

import errno
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import psutil
import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm.auto import tqdm

from .checks import as_tensor
from .devices import CPU, free_memory
from .files import PathLike, as_bytes

SMALL_BYTES = 2**24  # A smaller array always stays in memory, and needs no look at what is free.
PIECE_ROWS, MAX_PIECES = 2**19, 128  # A piece has so many rows, unless that makes too many files.
CACHE_LINE = 64  # A processor reads this many bytes from memory at a time.
PROGRESS_DELAY = 1  # Work that takes fewer seconds than this shows no progress bar.
Make = Callable[[int], Iterable[Tensor]]  # This yields the values of one piece, in order.


class Workspace:
    """A workspace in memory. Its subclasses put the same arrays into files."""

    is_on_disk = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
        """Returns an array without values, which lasts as long as it is used."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL_BYTES or device != CPU:
            return torch.empty(shape, dtype=dtype, device=device)
        # Random reads are twice as fast from huge pages, which NumPy asks the system for, and
        # faster again if no row straddles two cache lines.
        memory = torch.from_numpy(np.empty(size + CACHE_LINE, np.uint8))
        start = -memory.data_ptr() % CACHE_LINE
        return memory[start : start + size].view(dtype).view(*shape)

    def joined(self, parts: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Returns the first vectors of all `parts` joined, then the second ones, and so on."""
        return [concatenated(same) for same in zip(*parts, strict=True)]

    def pieces(self, name: str, count: int, make: Make, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yields `count` pieces, each as one vector.

        Args:
            name: A word for the work, a hyphen, and a hash of all that the pieces depend on.
        """
        for i in range(count):
            yield self.joined([values.reshape(-1)] for values in make(i))[0]

    def has(self, name: str) -> bool:
        """Whether the first piece of `name` has been made."""
        return False

    def discard(self, name: str) -> None:
        """Frees the pieces of `name`, once they are no longer used."""

    def check_space(self, num_bytes: int, key: str) -> None:
        """Refuses work whose pieces, which have the hash `key`, would not fit on the disk."""


class TemporaryFiles(Workspace):
    """A workspace of files in `folder` that have no name, so that even a kill leaves none."""

    is_on_disk = True

    def __init__(self, folder: Path, progress: bool) -> None:
        self.folder = folder
        self.progress = progress
        self._made: dict[str, list[Tensor]] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL_BYTES:
            return super().empty(shape, dtype)
        self.check_space(size, '')
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.truncate(size)
            if hasattr(os, 'posix_fallocate'):  # Otherwise a full disk would kill the process.
                os.posix_fallocate(file.fileno(), 0, size)
            return _mapped(file, dtype, 'r+').view(*shape)

    def joined(self, parts: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        with ExitStack() as stack:
            files: list[IO[bytes]] = []
            for part in parts:
                dtypes = [values.dtype for values in part]
                for _ in range(len(part) - len(files)):
                    files.append(stack.enter_context(tempfile.TemporaryFile(dir=self.folder)))
                for file, values in zip(files, part, strict=True):
                    file.write(as_bytes(values))
            return [_mapped(file, dtype) for file, dtype in zip(files, dtypes, strict=True)]

    def pieces(self, name: str, count: int, make: Make, dtype: torch.dtype) -> Iterator[Tensor]:
        if name not in self._made:
            self._made[name] = list(
                self._bar(name, super().pieces(name, count, make, dtype), count)
            )
        return iter(self._made[name])

    def has(self, name: str) -> bool:
        return name in self._made

    def discard(self, name: str) -> None:
        self._made.pop(name, None)

    def check_space(self, num_bytes: int, key: str) -> None:
        made = 0
        for path in self.folder.glob(f'*-{key}-*') if key else ():
            with suppress(FileNotFoundError):  # Another process may rename or delete it.
                made += path.stat().st_size
        if num_bytes - made > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                errno.ENOSPC,
                f'Preparing this graph needs {(num_bytes - made) / 1e9:,.1f} GB of disk, but '
                f"'{self.folder}' has {free / 1e9:,.1f} GB free. Pass another 'work_dir'",
            )

    def _bar(self, name: str, items: Iterable[Tensor] | None, count: int) -> tqdm:
        work, hides = f'Preparing {name.partition("-")[0]}', not self.progress
        return tqdm(items, work, count, False, unit='piece', delay=PROGRESS_DELAY, disable=hides)


class WorkDir(TemporaryFiles):
    """A workspace whose pieces are kept in `folder`, for later calls and for other processes."""

    def pieces(self, name: str, count: int, make: Make, dtype: torch.dtype) -> Iterator[Tensor]:
        made: dict[int, Tensor] = {}

        def add_missing(timeout: int, bar: tqdm) -> None:
            """Maps or makes, in order, the pieces whose locks come free within `timeout`."""
            with ExitStack() as previous:  # That piece goes to the disk while the next is made.
                for i in [i for i in range(count) if i not in made]:
                    path = self.folder / f'{name}-{i}'
                    with suppress(Timeout), ExitStack() as current:
                        current.enter_context(FileLock(self.folder / 'locks' / path.name, timeout))
                        made[i] = _piece(path, partial(make, i), dtype, current)
                        previous.close()
                        previous.push(current.pop_all())
                        bar.update()

        with self._bar(name, None, count) as bar:
            add_missing(0, bar)
            add_missing(-1, bar)  # This waits for what others are making.
        return (made[i] for i in range(count))

    def has(self, name: str) -> bool:
        return (self.folder / f'{name}-0').exists()

    def discard(self, name: str) -> None:
        for path in self.folder.glob(f'{name}-*'):
            if not path.suffix:  # An unfinished file belongs to the process that is writing it.
                path.unlink(missing_ok=True)


def row_pieces(num_rows: int) -> list[slice]:
    """Returns the rows of each piece of a matrix. There is always at least one piece."""
    size = max(PIECE_ROWS, math.ceil(num_rows / MAX_PIECES))
    return [slice(start, min(start + size, num_rows)) for start in range(0, max(num_rows, 1), size)]


def concatenated(vectors: Sequence[Tensor]) -> Tensor:
    """Returns `vectors` joined in memory. A single one is not copied."""
    if len(vectors) == 1:
        return vectors[0]
    out = Workspace().empty([sum(map(len, vectors))], vectors[0].dtype, vectors[0].device)
    return torch.cat(list(vectors), out=out)


def choose_workspace(work_dir: PathLike | None, num_bytes: int, progress: bool) -> Workspace:
    """Returns the workspace for work that would take `num_bytes` of memory in each rank."""
    if work_dir is not None:
        folder = Path(work_dir).expanduser().resolve()
        (folder / 'locks').mkdir(parents=True, exist_ok=True)
        return WorkDir(folder, progress)
    num_bytes *= int(os.environ.get('LOCAL_WORLD_SIZE', '1'))
    if num_bytes < 64 * SMALL_BYTES or num_bytes < free_memory(CPU):
        return Workspace()
    for folder in map(Path, (tempfile.gettempdir(), '/var/tmp', '.')):
        if os.access(folder, os.W_OK) and not _is_memory(folder.resolve()):
            return TemporaryFiles(folder, progress)
    raise MemoryError(
        f'Preparing this graph needs {num_bytes / 1e9:,.1f} GB of memory, and the temporary '
        "folders are memory too. Pass a folder on a disk as 'work_dir'"
    )


def check_work_dir(work_dir: object) -> PathLike | None:
    """Returns the argument `work_dir`, which must be a path or `None`."""
    if work_dir is not None and not isinstance(work_dir, (str, os.PathLike)):
        raise TypeError(f"'work_dir' must be the path of a folder, or None (got {work_dir!r:.60})")
    return work_dir


def _piece(
    path: Path, make: Callable[[], Iterable[Tensor]], dtype: torch.dtype, finish: ExitStack
) -> Tensor:
    """Maps the file `path`, which is written first if it is missing. The caller has its lock.

    A thread gives a new file its name once it has reached the disk. Closing `finish` awaits that.
    """
    with suppress(FileNotFoundError), path.open('rb') as file:
        return _mapped(file, dtype)
    unfinished = path.with_suffix('.tmp')
    finish.callback(unfinished.unlink, missing_ok=True)
    new = finish.enter_context(unfinished.open('w+b'))
    for values in make():
        new.write(as_bytes(values))
    new.flush()

    def keep() -> None:
        os.fsync(new.fileno())
        new.close()
        unfinished.replace(path)

    piece = _mapped(new, dtype)
    thread = finish.enter_context(ThreadPoolExecutor(1))
    finish.callback(thread.submit(keep).result)
    return piece


def _is_memory(folder: Path) -> bool:
    """Whether the files in `folder` take memory, as they do in /dev/shm."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in ('tmpfs', 'ramfs')


def _mapped(file: IO[bytes], dtype: torch.dtype, mode: str = 'r') -> Tensor:
    """Returns the open `file` as a vector, which stays valid once it is closed or deleted."""
    if file.seek(0, os.SEEK_END) == 0:
        return torch.empty(0, dtype=dtype)
    return as_tensor('file', np.memmap(file, np.uint8, mode)).view(dtype)  # type: ignore[call-overload]
