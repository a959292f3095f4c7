"""Collects the problems of some tables, so that one error tells them all."""

from collections.abc import Iterator
from contextlib import contextmanager


class Problems(list[str]):
    """The messages of all that cannot go on."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Notes an error of the input, and goes on after the block."""
        try:
            yield
        except (ValueError, TypeError) as error:
            self.append(str(error))

    def check(self) -> None:
        """Raises one error with all problems, if there are any."""
        lines = list(dict.fromkeys(self))
        if len(lines) > 1:
            lines.insert(0, f'The tables have {len(lines)} problems:')
        if lines:
            raise ValueError('\n- '.join(lines))
