"""Encodes text, tags and large categories as a sparse bag of their commonest tokens."""

import re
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

MIXED = 'number and category'  # This is the kind of strings that are partly numbers.
TOKEN_KINDS = ('large category', 'text', 'tags', MIXED)
MAX_CATEGORIES = 200  # With more, a column is a 'large category'.
MIN_WORDS_OF_TEXT = 3  # A column is text if its values have this many words on average.
SAMPLE_WORDS = 1000  # That average is taken over about this many values.
MAX_TOKENS = 2**14  # One column has at most this many tokens.
SAMPLE_TEXTS = 2**17  # Words are counted in at most this many distinct texts.
# These scripts put no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese, Chinese.
UNSPACED = '\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f'
TAG_SEPARATOR = '\x1f'
TOKENS_PER_ROW = 16  # This guess sets the size of the chunks in which tokens are read.


class Strings(NamedTuple):
    """A column of strings in dictionary encoding.

    Attributes:
        codes: For each row, a position in `distinct`, or -1 if its value is missing.
        distinct: The values, as an array of `str` objects.
    """

    codes: np.ndarray
    distinct: np.ndarray

    @classmethod
    def of(cls, values: Any) -> 'Strings':
        """Encodes a column of any values by their text."""
        import pandas as pd

        codes, uniques = pd.factorize(values)
        texts = np.array([as_text(value) for value in uniques], object)
        position, distinct = pd.factorize(texts)  # The number 1 and the string '1' are one value.
        return cls(np.append(position, -1)[codes], distinct)

    def sorted(self) -> 'Strings':
        """Returns the same column with `distinct` in ascending order."""
        order = self.distinct.argsort()
        return Strings(np.append(order.argsort(), -1)[self.codes], self.distinct[order])

    @classmethod
    def joined(cls, parts: Sequence['Strings']) -> 'Strings':
        """Concatenates columns. A value that several of them have is repeated in `distinct`."""
        starts = accumulate((len(part.distinct) for part in parts), initial=0)
        pairs = zip(parts, starts, strict=False)
        codes = [np.where(part.codes < 0, -1, part.codes + start) for part, start in pairs]
        return cls(np.concatenate(codes), np.concatenate([part.distinct for part in parts]))


def as_text(value: object) -> str:
    """Returns `value` as a string, in which a whole float is spelt as an integer.

    pandas turns integers into floats when one is missing, and that must not change their names.
    """
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@stored_as('vocabulary')
@dataclass(frozen=True)
class Vocabulary:
    """The sorted tokens that become features of one column, and the `kind` of that column."""

    column: str
    kind: str
    tokens: tuple[str, ...]

    @classmethod
    def fit(cls, column: str, kind: str, strings: Strings) -> 'Vocabulary':
        """Returns the vocabulary of the commonest tokens, among those in at least two rows."""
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
        """Returns the name of each token's feature."""
        joint = '=' if self.kind.endswith('category') else ' has '
        return [f'{self.column}{joint}{token}' for token in self.tokens]


def splitter(kind: str) -> Callable[[str], list[str]]:
    """Returns the function that splits a value of a column of this `kind` into its tokens."""
    if kind == 'text':
        return _words
    if kind == 'tags':
        return lambda text: text.split(TAG_SEPARATOR) if text else []
    return lambda text: [text]


def _words(text: str) -> list[str]:
    """Returns the lower-case words of `text`.

    In a script without spaces, each character and each pair of characters counts as a word.
    """
    if text.isascii():
        return re.findall(r'\w+', text.lower())
    words = []
    for run, word in _word_pattern().findall(unicodedata.normalize('NFKC', text).lower()):
        words += [*run, *map(str.__add__, run, run[1:])] if run else [word]
    return words


@cache
def _word_pattern() -> re.Pattern[str]:
    """Returns a pattern that matches either a run of a script without spaces, or a word.

    It lists the combining marks, such as the vowels of Hindi, because `re` does not count them as
    part of a word.
    """
    signs = map(chr, range(0x1FFFF))
    marks = ''.join(sign for sign in signs if unicodedata.category(sign).startswith('M'))
    return re.compile(rf'([{UNSPACED}]+)|((?:(?![{UNSPACED}])[\w{marks}])+)')


def kind_of(strings: Strings) -> str:
    """Returns 'text' or 'category', by only those values that the rows of `strings` have."""
    used = strings.distinct[np.unique(strings.codes[strings.codes >= 0])]
    is_varied = len(used) > min(MAX_CATEGORIES, len(strings.codes) / 2)
    return 'text' if is_varied and is_wordy(np.sort(used[:SAMPLE_TEXTS])) else 'category'


def is_wordy(texts: np.ndarray) -> bool:
    """Returns whether `texts` have enough words on average to be text, not categories."""
    sample = texts[:: max(len(texts) // SAMPLE_WORDS, 1)]
    return bool(np.mean(list(map(_count_words, sample))) >= MIN_WORDS_OF_TEXT)


def _count_words(text: str) -> float:
    """Returns the number of words. In a script without spaces, two characters count as one."""
    return max(len(text.split()), len(re.findall(f'[{UNSPACED}]', text)) / 2)


class Tokens:
    """The tokens of one column for each row. A few rows can be read without splitting all texts.

    Attributes:
        codes: For each row, the number of its distinct value. The number 0 means a missing value.
    """

    def __init__(self, vocabulary: Vocabulary, strings: Strings) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        self.vocabulary = vocabulary
        self.codes = strings.codes + 1
        self._distinct = np.concatenate([np.array([''], object), strings.distinct])
        self._counter = CountVectorizer(
            analyzer=vocabulary.split, vocabulary=vocabulary.tokens, binary=True, dtype=np.float32
        )
        self._num_read = 0

    def take(self, rows: np.ndarray) -> Any:
        """Returns the tokens of `rows` as a SciPy CSR matrix `[len(rows), tokens]`.

        Each row has an L2 norm of one, or is zero if it has no known token.
        """
        codes = self.codes[rows]
        self._num_read += len(rows)
        reads_few = len(rows) > 0 and 10 * self._num_read < len(self._distinct)
        if reads_few and 'of_all' not in vars(self):  # Once it is cached, `of_all` is faster.
            return self._count(codes)
        return self.of_all[codes]

    @cached_property
    def of_all(self) -> Any:
        """The tokens of every distinct value, in the form of `take`, to be indexed by `codes`."""
        return self._count(np.arange(len(self._distinct)))

    def _count(self, codes: np.ndarray) -> Any:
        """Splits the distinct values `codes`, and returns their rows."""
        from sklearn.preprocessing import normalize

        rows = normalize(self._counter.transform(self._distinct[codes]), copy=False)
        rows.data[np.repeat(codes == 0, np.diff(rows.indptr))] = 0
        return rows


def with_tokens(x: Features, tokens: Sequence[Tokens], origin: Tensor | None) -> Features:
    """Returns `x` and the `tokens` side by side, as a lazy sparse matrix.

    `origin` has the node of each row of `x`, if `x` has only some of the nodes.
    """
    width = x.width + sum(len(part.vocabulary.tokens) for part in tokens)

    def read(ids: Tensor) -> Features:
        from scipy import sparse

        dense = x.take(ids).dense().detach().to(torch.promote_types(x.dtype, torch.float))
        nodes = ids.cpu() if origin is None else origin[ids.cpu()]
        bags = [part.take(nodes.numpy()) for part in tokens]
        rows = sparse.hstack([sparse.csr_matrix(dense.cpu().numpy()), *bags], format='csr')

        ptr, col, value = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
        return SparseFeatures(ptr.long(), col.long(), value, width).apply(lambda t: t.to(x.device))

    joined = LazyFeatures(read, x, width=width)
    joined.is_sparse = True
    joined.num_bytes = 12 * x.num_rows * (x.width + TOKENS_PER_ROW * len(tokens))
    return joined
