"""Matrices that follow from another, and whose rows are made as they are read."""

from collections.abc import Callable

import torch
from torch import Tensor

from .matrix import DenseFeatures, Features


class View(Features):
    """The rows `ids` of `x`, or all, each mapped by `function` to `width` columns."""

    def __init__(
        self,
        x: Features,
        ids: Tensor | None = None,
        function: Callable[[Tensor], Tensor] | None = None,
        width: int | None = None,
    ) -> None:
        self.x = x
        self.function = function
        self.ids = None if ids is None else ids.to(x.device)
        shape = x.num_rows if ids is None else len(ids), width or x.width
        like = torch.empty(0, dtype=x.dtype, device=x.device)
        super().__init__(shape, like, shape[0] * shape[1] * x.dtype.itemsize)
        self.is_large |= x.is_large

    def take(self, ids: Tensor) -> Features:
        rows = self.x.take(ids if self.ids is None else self.ids[ids.to(self.device)])
        return rows if self.function is None else DenseFeatures(self.function(rows.dense()))

    def dense(self) -> Tensor:
        return self.narrow(0, self.num_rows).dense()

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return DenseFeatures(function(self.dense()))


def subset(x: Features, ids: Tensor) -> Features:
    """The rows `ids`, copied unless `x` is large."""
    return View(x, ids) if x.is_large and not x.is_sparse else x.take(ids)
