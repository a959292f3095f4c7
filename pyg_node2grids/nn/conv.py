"""The convolution over slots, on dense grids or straight from a table."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter, UninitializedParameter
from torch.nn.modules.lazy import LazyModuleMixin

from ..features import SparseFeatures
from ..grid import LazyGrid
from ..ops import weighted_sums

# What these cost on a CPU, in multiply-adds of a matrix product.
GATHER_COST = 16  # One gathered element.
UNIQUE_COST = 16_384  # Finding a repeated row, at which the search starts to pay.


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

    def reset_parameters(self) -> None:
        if not isinstance(self.weight, UninitializedParameter):
            bound = math.sqrt(6 / (self.weight[0].numel() + self.out_channels))
            torch.nn.init.uniform_(self.weight, -bound, bound)
        torch.nn.init.zeros_(self.bias)

    def forward(self, grid: Tensor | LazyGrid) -> Tensor:
        width = grid_width(grid)
        if width != self.weight.size(1):
            raise ValueError(
                f'The input has {width} features, but the net was built for {self.weight.size(1)}. '
                "If a dataset's 'pre_transform' has changed, pass 'force_reload=True'"
            )
        if isinstance(grid, LazyGrid):
            grid = self._drop_unread_rows(grid)
            if self._projects_first(grid):
                return self._project_then_gather(grid)
            grid = grid.dense()
        # Seen as [n, f, 1, k], a grid is already in the channels-last layout.
        image = grid.to(self.weight.dtype).unsqueeze(1).permute(0, 3, 1, 2)
        return F.conv2d(image, self.weight.unsqueeze(2), self.bias).squeeze(2).transpose(1, 2)

    def _drop_unread_rows(self, grid: LazyGrid) -> LazyGrid:
        x, reads = grid.x, grid.index.numel() // 2
        if isinstance(x, SparseFeatures):
            worth_it = x.num_rows > reads
        else:  # `unique` would make a GPU wait.
            worth_it = x.device.type == 'cpu' and self.weight.numel() >= UNIQUE_COST
            worth_it = worth_it and x.num_rows > reads // 4
        return grid.compact(distinct=True) if worth_it else grid

    def _projects_first(self, grid: LazyGrid) -> bool:
        x, slots = grid.x, grid.index.numel() // 2
        row_cost, taps = self.weight.numel(), self.kernel_size * self.out_channels
        project = x.num_rows * row_cost + slots * 2 * taps * GATHER_COST
        gather = slots * (row_cost + x.width * GATHER_COST)
        return isinstance(x, SparseFeatures) or project < gather

    def _project_then_gather(self, grid: LazyGrid) -> Tensor:
        """The convolution is linear, so each row of `x` meets each tap only once."""
        size = self.kernel_size
        projected = grid.x.project(self.weight.permute(2, 0, 1).flatten(0, 1))
        tap = torch.arange(size, device=projected.device)
        index = (grid.index.unfold(1, size, 1) * size + tap).flatten(2)  # [n, positions, 2 * size]
        weight = grid.weight.unfold(1, size, 1).flatten(2)
        out = weighted_sums(projected.view(-1, self.out_channels), index, weight)
        return (out + self.bias).to(self.weight.dtype)

    def extra_repr(self) -> str:
        return f'{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}'


class LazyGridConv(LazyModuleMixin, GridConv):
    """Becomes a `GridConv` on its first input."""

    cls_to_become = GridConv

    def initialize_parameters(self, grid: Tensor | LazyGrid) -> None:
        if isinstance(self.weight, UninitializedParameter):
            self.in_channels = grid_width(grid)
            self.weight.materialize((self.out_channels, self.in_channels, self.kernel_size))
            self.reset_parameters()
        self.in_channels = self.weight.size(1)  # A state dict may have set the weight.


def grid_width(grid: Tensor | LazyGrid) -> int:
    return grid.x.width if isinstance(grid, LazyGrid) else grid.size(2)
