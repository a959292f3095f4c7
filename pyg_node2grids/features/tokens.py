"""Text, tags and large categories as sparse features: one for each of their commonest tokens."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .matrix import Features, LazyFeatures, SparseFeatures

TOKEN_KINDS = ('large category', 'text', 'tags')
MAX_TOKENS = 2**14  # Of one column.
SAMPLE_TEXTS = 2**17  # Words are counted in so many different texts at most.


TAG_SEPARATOR = '\x1f'
TOKENS_PER_ROW = 16  # A guess, by which it is read in parts.


class Strings(NamedTuple):
    codes: np.ndarray  # For each row a position in `distinct`, or -1 where it has no value.
    distinct: np.ndarray  # Of `str` objects.

    @classmethod
    def of(cls, values: Any) -> 'Strings':
        import pandas as pd

        codes, found = pd.factorize(values)
        texts = np.array([as_text(value) for value in found], object)
        position, distinct = pd.factorize(texts)  # The number 1 and the string '1' are one value.
        return cls(np.append(position, -1)[codes], distinct)

    def sorted(self) -> 'Strings':
        order = self.distinct.argsort()
        return Strings(np.append(order.argsort(), -1)[self.codes], self.distinct[order])

    @classmethod
    def joined(cls, parts: Sequence['Strings']) -> 'Strings':
        """The rows of one after another. A value that several have stands several times."""
        starts = accumulate((len(part.distinct) for part in parts), initial=0)
        codes = [
            np.where(p.codes < 0, -1, p.codes + at) for p, at in zip(parts, starts, strict=False)
        ]
        return cls(np.concatenate(codes), np.concatenate([part.distinct for part in parts]))


def as_text(value: object) -> str:
    """Whole numbers turn into floats when a value is missing, and keep their names."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(frozen=True)
class Vocabulary:
    column: str
    kind: str
    tokens: tuple[str, ...]

    @classmethod
    def fit(cls, column: str, kind: str, strings: Strings) -> 'Vocabulary':
        """Keeps the commonest of the tokens that two rows or more have."""
        split = _splitter(kind)
        counts: Counter[str] = Counter()
        uses = np.bincount(strings.codes[strings.codes >= 0], minlength=len(strings.distinct))
        used = np.flatnonzero(uses)
        stride = -(-len(used) // SAMPLE_TEXTS) if kind == 'text' else 1
        for i in used[:: max(stride, 1)]:
            counts.update(dict.fromkeys(split(strings.distinct[i]), int(uses[i])))
        ranked = sorted((-count, token) for token, count in counts.items() if count > 1)
        return cls(column, kind, tuple(sorted(token for _, token in ranked[:MAX_TOKENS])))

    def names(self) -> list[str]:
        joint = '=' if self.kind == 'large category' else ' has '
        return [f'{self.column}{joint}{token}' for token in self.tokens]


def _splitter(kind: str) -> Callable[[str], list[str]]:
    from sklearn.feature_extraction.text import CountVectorizer

    if kind == 'text':
        return CountVectorizer(token_pattern=r'\w+').build_analyzer()
    if kind == 'tags':
        return lambda text: text.split(TAG_SEPARATOR) if text else []
    return lambda text: [text]


class Tokens:
    """The tokens of one column, for each node. A few nodes' are found without reading all."""

    def __init__(self, vocabulary: Vocabulary, strings: Strings) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        self.width = len(vocabulary.tokens)
        self._codes = strings.codes + 1
        self._distinct = np.concatenate([np.array([''], object), strings.distinct])  # '' is none.
        self._counter = CountVectorizer(
            analyzer=_splitter(vocabulary.kind),
            vocabulary=vocabulary.tokens,
            binary=True,
            dtype=np.float32,
        )
        self._of_all: Any = None
        self._num_read = 0

    def take(self, rows: np.ndarray) -> Any:
        """CSR `[len(rows), width]`, with rows of length one, or zero without a known token."""
        codes = self._codes[rows]
        self._num_read += len(rows)
        if self._of_all is None and 10 * self._num_read < len(self._distinct) and len(rows) > 0:
            return self._count(codes)
        if self._of_all is None:
            self._of_all = self._count(np.arange(len(self._distinct)))
        return self._of_all[codes]

    def _count(self, codes: np.ndarray) -> Any:
        from sklearn.preprocessing import normalize

        found = normalize(self._counter.transform(self._distinct[codes]), copy=False)
        found.data[np.repeat(codes == 0, np.diff(found.indptr))] = 0
        return found


def with_tokens(x: Features, tokens: Sequence[Tokens], origin: Tensor | None) -> Features:
    """`x` and the tokens side by side, in sparse rows. `origin` has the node of each row of `x`."""
    width = x.width + sum(part.width for part in tokens)

    def read(ids: Tensor) -> Features:
        from scipy import sparse

        own = x.take(ids).dense().detach().to(torch.promote_types(x.dtype, torch.float))
        nodes = ids.cpu() if origin is None else origin[ids.cpu()]
        parts = [sparse.csr_matrix(own.cpu().numpy()), *(t.take(nodes.numpy()) for t in tokens)]
        rows = sparse.hstack(parts, format='csr')
        ptr, col, value = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
        return SparseFeatures(ptr.long(), col.long(), value, width).apply(lambda t: t.to(x.device))

    joined = LazyFeatures(read, x, width=width)
    joined.is_sparse = True
    joined.num_bytes = 12 * x.num_rows * (x.width + TOKENS_PER_ROW * len(tokens))
    return joined
