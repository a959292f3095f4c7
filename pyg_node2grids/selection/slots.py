"""What selection returns inside the package."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slots:
    ids: Tensor  # int32 [n, k], with -1 for an empty slot.
    first: Tensor | None = None  # int32 [n]: how many are of the first hop, if that is known.
    weight: Tensor | None = None  # [n, k], under a walk. What a row lacks to 1 is the centre's.
    near: Tensor | None = None  # [n, k], under a walk: whether a slot is of the first hop.

    def apply(self, function: Callable[[Tensor], Tensor]) -> 'Slots':
        """Maps `function` over the tensors, to move them or to choose rows."""
        rest = (None if t is None else function(t) for t in (self.first, self.weight, self.near))
        return Slots(function(self.ids), *rest)

    def __getitem__(self, rows: Tensor | slice) -> 'Slots':
        return self.apply(lambda t: t[rows])

    def narrow(self, k: int) -> 'Slots':
        """The first `k` slots of each row."""
        return Slots(
            self.ids[:, :k],
            None if self.first is None else self.first.clamp(max=k),
            None if self.weight is None else self.weight[:, :k],
            None if self.near is None else self.near[:, :k],
        )

    def pool_weights(self) -> Tensor:
        """`[n, 1 + k, 2]`: the weight of the centre and of each slot, in the first hop or beyond.

        Without a walk, the centre and the two hops weigh the same.
        """
        if self.weight is not None and self.near is not None:
            slots = torch.stack([self.weight * self.near, self.weight * ~self.near], dim=2)
            own = 1 - self.weight.sum(1)
        else:
            assert self.first is not None
            near = torch.arange(self.ids.size(1), device=self.ids.device) < self.first[:, None]
            slots = torch.stack([near, (self.ids >= 0) & ~near], dim=2).float()
            slots = slots / (3 * slots.sum(1, keepdim=True)).clamp(min=1)
            own = slots.new_full((len(slots),), 1 / 3)
        return torch.cat([torch.stack([own, torch.zeros_like(own)], dim=1)[:, None], slots], dim=1)
