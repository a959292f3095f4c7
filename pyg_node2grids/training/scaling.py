"""Feature scaling that can be applied to any rows on their own."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from ..features import DenseFeatures, Features, SparseFeatures

SCALINGS = ('auto', 'none', 'l1', 'l2', 'standard')
SAMPLE_ELEMENTS = 2**22  # Statistics come from evenly spaced rows of about this many values,
SAMPLE_ROWS = 2**12  # or from this many rows, if that is more and fits in the next limit.
MAX_SAMPLE_ELEMENTS = 2**25
MIN_BAG_WIDTH = 32  # With fewer features, the length of a row is too valuable to lose.


@dataclass(frozen=True)
class Scaler:
    """`(x - shift) * scale`, then rows of length one in the p-norm `norm`, unless that is 0."""

    shift: Tensor | None = None
    scale: Tensor | None = None
    norm: int = 0

    @classmethod
    def fit(cls, scaling: str, x: Features, nodes: Tensor | None) -> 'Scaler':
        """Takes statistics from the rows `nodes`, or from all."""
        if scaling in ('none', 'l1', 'l2'):
            return cls(norm=('none', 'l1', 'l2').index(scaling))

        total = x.num_rows if nodes is None else len(nodes)
        count = max(SAMPLE_ELEMENTS // x.width, SAMPLE_ROWS)
        count = max(min(count, MAX_SAMPLE_ELEMENTS // x.width, total), 1)
        ids = torch.arange(count) * total // count
        sample = x.take(ids if nodes is None else nodes[ids]).dense().detach().cpu()
        sample = sample.to(torch.promote_types(x.dtype, torch.float32))

        is_bag = x.width >= MIN_BAG_WIDTH and 2 * sample.count_nonzero() < sample.numel()
        if scaling == 'auto' and is_bag:
            # Keep the zeros. A stray column in large units must not take over the row.
            peak = sample.abs_().amax(0)
            limit = 10 * peak[peak > 0].median()  # NaN if all are zero, and then no limit.
            return cls(scale=(limit / peak).clamp(max=1) if (peak > limit).any() else None, norm=2)

        shift = sample.mean(0)
        spread = sample.sub_(shift).std(0, correction=0)
        scale = torch.where(spread > 0, 1 / spread, 1)
        # 'auto' gives rows a length of about one here too, so that one learning rate fits both.
        return cls(shift, scale / x.width**0.5 if scaling == 'auto' else scale)

    def to(self, device: torch.device) -> 'Scaler':
        shift, scale = (None if t is None else t.to(device) for t in (self.shift, self.scale))
        return Scaler(shift, scale, self.norm)

    @torch.no_grad()
    def __call__(self, x: Features, inplace: bool = False) -> Features:
        """Scales to float32. With `inplace`, a dense `x` may be overwritten."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        if isinstance(x, SparseFeatures) and self.shift is None:
            value = x.value.to(dtype)
            if self.scale is not None:
                value = value * self.scale[x.col]
            if self.norm:
                row = x.rows()
                length = scatter(value.abs() ** self.norm, row, 0, x.num_rows) ** (1 / self.norm)
                value = value / length.masked_fill_(length == 0, 1)[row]
            return SparseFeatures(x.ptr, x.col, value.float(), x.width)

        out = x.dense().to(dtype, copy=not inplace)
        if self.shift is not None:
            out.sub_(self.shift)
        if self.scale is not None:
            out.mul_(self.scale)
        if self.norm:
            length = torch.linalg.vector_norm(out, self.norm, dim=1, keepdim=True)
            out.div_(length.masked_fill_(length == 0, 1))
        return DenseFeatures(out.float().contiguous())
