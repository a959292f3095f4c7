"""What selection returns inside the package."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Slots:
    ids: Tensor  # int32 [n, k], with -1 for an empty slot.
    first: Tensor | None = None  # int32 [n]: how many are of the first hop, if that is known.
    weight: Tensor | None = None  # [n, k]

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Slots':
        """Maps `function` over the tensors, to move them or to choose rows."""
        first, weight = (None if t is None else function(t) for t in (self.first, self.weight))
        return Slots(function(self.ids), first, weight)

    def __getitem__(self, rows: Tensor | slice) -> 'Slots':
        return self.apply(lambda t: t[rows])

    def narrow(self, k: int) -> 'Slots':
        """The first `k` slots of each row."""
        return Slots(
            self.ids[:, :k],
            None if self.first is None else self.first.clamp(max=k),
            None if self.weight is None else self.weight[:, :k],
        )
