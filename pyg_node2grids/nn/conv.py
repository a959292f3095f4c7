"""The convolution over slots, on dense grids or straight from a table."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, UninitializedParameter
from torch.nn.modules.lazy import LazyModuleMixin

from .. import devices
from ..encoding.batch import GridBatch
from ..ops import Cards, Readout, convolve, gather_conv, project_centers


class GridConv(torch.nn.Module):
    """`Conv1d` with channels last: `[n, k, f]` to `[n, k - kernel_size + 1, channels]`."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        if in_channels > 0:
            self.weight: Tensor = Parameter(torch.empty(out_channels, in_channels, kernel_size))
        else:
            self.weight = UninitializedParameter()
        self.bias = Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        if not isinstance(self.weight, UninitializedParameter):
            bound = math.sqrt(6 / (self.weight[0].numel() + self.out_channels))
            torch.nn.init.uniform_(self.weight, -bound, bound, generator)
        torch.nn.init.zeros_(self.bias)

    def forward(
        self,
        grid: Tensor | GridBatch,
        readout: Readout | None = None,
        shift: Tensor | None = None,
        cards: Sequence[Cards] = (),
    ) -> Tensor:
        """With `readout`, what follows may run in the same kernel. `shift` is `[n, channels]`."""
        self._check_width(grid.shape[2])
        bias = self.bias if shift is None else self.bias + shift
        if isinstance(grid, GridBatch):
            return gather_conv(grid, self.weight, bias, readout, cards)
        h = convolve(grid, self.weight, bias, cards)
        return h if readout is None else readout(h)

    def of_centers(self, grids: Tensor | GridBatch) -> Tensor:
        """`[n, channels]`, of the centres alone. A tensor has them in row 0."""
        if isinstance(grids, Tensor):
            return self(grids[:, :1]).squeeze(1)
        if devices.is_gpu(grids.x.device):  # Sparse rows would have no fixed shape.
            return self(grids.only_center()).squeeze(1)
        self._check_width(grids.x.width)
        return project_centers(grids, self.weight) + self.bias

    def _check_width(self, width: int) -> None:
        if width != self.weight.size(1):
            raise ValueError(
                f'The input has {width} features, but the net was built for '
                f"{self.weight.size(1)}. If a dataset's 'pre_transform' has changed, pass "
                "'force_reload=True'"
            )

    def read_out(
        self,
        grid: Tensor | GridBatch,
        readout: Readout,
        shift: Tensor | None = None,
        cards: Sequence[Cards] = (),
    ) -> Tensor:
        """The convolution and then `readout`, in one kernel unless hooks must see it alone."""
        if self._forward_hooks or self._backward_hooks:
            generator = grid.generator if isinstance(grid, GridBatch) else None
            return readout(self(grid, shift=shift, cards=cards), generator)
        return self(grid, readout=readout, shift=shift, cards=cards)

    def extra_repr(self) -> str:
        return f'{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}'


class LazyGridConv(LazyModuleMixin, GridConv):
    """Becomes a `GridConv` on its first input."""

    cls_to_become = GridConv

    @torch.inference_mode(False)  # Or the weight could never be trained.
    def initialize_parameters(self, grid: Tensor | GridBatch, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.weight, UninitializedParameter):
            self.in_channels = grid.shape[2]
            self.weight.materialize((self.out_channels, self.in_channels, self.kernel_size))
            self.reset_parameters()
        self.in_channels = self.weight.size(1)  # A state dict may have set the weight.
