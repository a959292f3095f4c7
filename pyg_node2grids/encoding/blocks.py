"""A grid is made of named blocks. `Block` holds the values of one, and `Channels` its widths."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

Scale = tuple[tuple[float, ...], tuple[float, ...]]  # The `shift` and the `scale` of `Channels`.


@dataclass(frozen=True)
class Channels:
    """All that a net knows of a block.

    Attributes:
        kind: `'center'`, `'slots'`, `'means'` of columns, or means of `'labels'`.
        rows: 1 for the centre, `k` for slots, and one for each hop of means.
        features: The width of the rows of `x` that the block reads, if it does.
        columns: The width of `Block.columns`.
        labels: The width of `Block.labels`.
        is_bag: Whether the features are like words, of which any can be dropped.
        shift, scale: `(values - shift) * scale` is of the size that a layer learns well from.
            Each has a number for each of `Block.values`, row after row, or one row for all rows,
            or is empty for no change.
    """

    kind: str
    rows: int
    features: int = 0
    columns: int = 0
    labels: int = 0
    is_bag: bool = field(default=False, repr=False)
    shift: tuple[float, ...] = field(default=(), repr=False)
    scale: tuple[float, ...] = field(default=(), repr=False)

    @property
    def width(self) -> int:
        """That of `Block.values`."""
        return self.labels + self.columns


torch.serialization.add_safe_globals([Channels])  # Lightning saves a module's arguments.


@dataclass(frozen=True)
class Block:
    """The narrow values of one block in `n` grids. Its wide features stay in `GridBatch.x`."""

    columns: Tensor | None = None  # [n, rows, columns]: what follows from features and edges.
    labels: Tensor | None = None  # [n, rows, labels]: what follows from known labels. 0 is none.
    weights: Tensor | None = None  # [n, rows, pools]: the weight of each node in each pool.

    @property
    def rows(self) -> int:
        return next(part for part in (self.labels, self.columns) if part is not None).size(1)

    @property
    def values(self) -> Tensor:
        """`[n, rows, labels + columns]`."""
        parts = [part for part in (self.labels, self.columns) if part is not None]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Block':
        """Maps `function` over the tensors."""
        parts = self.columns, self.labels, self.weights
        return Block(*(None if part is None else function(part) for part in parts))
