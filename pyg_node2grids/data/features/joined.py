"""A table's narrow features and its tokens, side by side in one sparse matrix."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..tokens import Tokens
from .matrix import Features, SparseFeatures, concatenate

TOKENS_PER_ROW = 16  # A guess, by which it is read in parts.


class Joined(Features):
    """Rows are made as they are read. In a subgraph, `origin` has the node of each."""

    is_sparse = True

    def __init__(self, x: Features, tokens: Sequence[Tokens], origin: Tensor | None = None) -> None:
        self.x = x
        self.tokens = tokens
        self.origin = origin
        shape = x.num_rows, x.width + sum(part.width for part in tokens)
        num_bytes = 12 * x.num_rows * (x.width + TOKENS_PER_ROW * len(tokens))
        super().__init__(shape, torch.empty(0, dtype=x.dtype, device=x.device), num_bytes)

    def take(self, ids: Tensor) -> Features:
        from scipy import sparse

        own = self.x.take(ids).dense().detach().to(torch.promote_types(self.dtype, torch.float))
        nodes = ids.cpu() if self.origin is None else self.origin[ids.cpu()]
        parts = [
            sparse.csr_matrix(own.cpu().numpy()),
            *(t.take(nodes.numpy()) for t in self.tokens),
        ]
        rows = sparse.hstack(parts, format='csr')
        ptr, col, value = (
            torch.from_numpy(a).to(self.device) for a in (rows.indptr, rows.indices, rows.data)
        )
        return SparseFeatures(ptr.long(), col.long(), value, self.width)

    def whole(self) -> Features:
        return concatenate([part for _, part in self.chunks()])

    def dense(self) -> Tensor:
        return self.narrow(0, self.num_rows).dense()

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return self.whole().apply(function)
