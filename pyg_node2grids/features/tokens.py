"""Text, tags and large categories as sparse features: one for each of their commonest tokens."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..files import stored_as
from .matrix import Features, LazyFeatures, SparseFeatures

TOKEN_KINDS = ('large category', 'text', 'tags')
MAX_CATEGORIES = 200  # With more, a column is a 'large category'.
MIN_WORDS_OF_TEXT = 3  # On average,
SAMPLE_WORDS = 1000  # in so many values.
MAX_TOKENS = 2**14  # Of one column.
SAMPLE_TEXTS = 2**17  # Words are counted in so many different texts at most.
# Scripts without spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
UNSPACED = '\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f'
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


@stored_as('vocabulary')
@dataclass(frozen=True)
class Vocabulary:
    column: str
    kind: str
    tokens: tuple[str, ...]

    @classmethod
    def fit(cls, column: str, kind: str, strings: Strings) -> 'Vocabulary':
        """Keeps the commonest of the tokens that two rows or more have."""
        split = splitter(kind)
        counts: Counter[str] = Counter()
        uses = np.bincount(strings.codes[strings.codes >= 0], minlength=len(strings.distinct))
        used = np.flatnonzero(uses)
        stride = -(-len(used) // SAMPLE_TEXTS) if kind == 'text' else 1
        for i in used[:: max(stride, 1)]:
            counts.update(dict.fromkeys(split(strings.distinct[i]), int(uses[i])))
        ranked = sorted((-count, token) for token, count in counts.items() if count > 1)
        return cls(column, kind, tuple(sorted(token for _, token in ranked[:MAX_TOKENS])))

    def split(self, text: str) -> list[str]:
        """Returns the tokens of one value, whether they are known or not."""
        return splitter(self.kind)(text)

    def names(self) -> list[str]:
        joint = '=' if self.kind.endswith('category') else ' has '
        return [f'{self.column}{joint}{token}' for token in self.tokens]


def splitter(kind: str) -> Callable[[str], list[str]]:
    """The function from a value of a column to its tokens."""
    if kind == 'text':
        return _words
    if kind == 'tags':
        return lambda text: text.split(TAG_SEPARATOR) if text else []
    return lambda text: [text]


def _words(text: str) -> list[str]:
    """Where a script has no spaces, each sign and each pair of signs counts as a word."""
    if text.isascii():
        return re.findall(r'\w+', text.lower())
    words = []
    for run, word in _word_pattern().findall(unicodedata.normalize('NFKC', text).lower()):
        words += [*run, *map(str.__add__, run, run[1:])] if run else [word]
    return words


@cache
def _word_pattern() -> re.Pattern[str]:
    """For `re`, a combining mark, such as a vowel of Hindi, is no part of a word."""
    signs = map(chr, range(min(sys.maxunicode, 0x1FFFF)))
    marks = ''.join(sign for sign in signs if unicodedata.category(sign).startswith('M'))
    return re.compile(rf'([{UNSPACED}]+)|((?:(?![{UNSPACED}])[\w{marks}])+)')


def kind_of(strings: Strings) -> str:
    """'text' or 'category', by the rows alone that `strings` has."""
    used = strings.distinct[np.unique(strings.codes[strings.codes >= 0])]
    is_varied = len(used) > min(MAX_CATEGORIES, len(strings.codes) / 2)
    return 'text' if is_varied and is_wordy(np.sort(used[:SAMPLE_TEXTS])) else 'category'


def is_wordy(texts: np.ndarray) -> bool:
    sample = texts[:: max(len(texts) // SAMPLE_WORDS, 1)]
    return bool(np.mean(list(map(_count_words, sample))) >= MIN_WORDS_OF_TEXT)


def _count_words(text: str) -> float:
    """In a script without spaces, a word has about two signs."""
    return max(len(text.split()), len(re.findall(f'[{UNSPACED}]', text)) / 2)


class Tokens:
    """The tokens of one column, for each node. A few nodes' are found without reading all."""

    def __init__(self, vocabulary: Vocabulary, strings: Strings) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        self.width = len(vocabulary.tokens)
        self.vocabulary = vocabulary
        self.codes = strings.codes + 1
        self._distinct = np.concatenate([np.array([''], object), strings.distinct])  # '' is none.
        self._counter = CountVectorizer(
            analyzer=vocabulary.split,
            vocabulary=vocabulary.tokens,
            binary=True,
            dtype=np.float32,
        )
        self._num_read = 0

    def take(self, rows: np.ndarray) -> Any:
        """CSR `[len(rows), width]`, with rows of length one, or zero without a known token."""
        codes = self.codes[rows]
        self._num_read += len(rows)
        if (
            'of_all' not in vars(self)
            and 10 * self._num_read < len(self._distinct)
            and len(rows) > 0
        ):
            return self._count(codes)
        return self.of_all[codes]

    @cached_property
    def of_all(self) -> Any:
        """As `take`, for each of the `codes`."""
        return self._count(np.arange(len(self._distinct)))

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
