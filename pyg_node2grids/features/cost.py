"""Decides whether rows are copied, made sparse, projected first or gathered first.

`reads` counts the rows that the work reads, repeats included, and `outputs` is the width that each
row is projected to. No choice changes a result beyond rounding.
"""

from .. import devices
from ..devices import free_memory
from .matrix import LARGE_BYTES, Features

# Costs are those of a CPU, counted in multiply-adds of a matrix product.
GATHER_COST = 16  # Gathering one element costs this much.
UNIQUE_COST = 16_384  # A search for repeated rows pays once projecting a row costs this much.
MAX_SPARSE_DENSITY = 0.15  # Above this, a dense product is faster, dropout included.


def reads_few(num_rows: int, reads: int) -> bool:
    """Returns whether a pass over all of `x` would cost more than the work, as in serving."""
    return 8 * reads < num_rows


def stores_sparse(x: Features, density: float) -> bool:
    """Returns whether a dense `x` on the host is worth a sparse copy, which must be small."""
    size = 12 * density * x.num_rows * x.width
    is_small = size <= LARGE_BYTES or 8 * size < min(x.num_bytes, free_memory(x.device))
    return density < MAX_SPARSE_DENSITY and is_small


def stores_dense(x: Features, count: int) -> bool:
    """Returns whether a sparse `x` on the host with `count` values is worth a dense copy."""
    size = x.num_rows * x.width
    return count >= MAX_SPARSE_DENSITY * size and 4 * size <= LARGE_BYTES


def stays_sparse_on_gpu(x: Features) -> bool:
    """Returns whether a sparse `x` is too large to be made dense for the GPU's kernel."""
    return 2 * x.num_rows * x.width > max(LARGE_BYTES, 2 * x.num_bytes)


def finds_repeats(x: Features, reads: int, outputs: int) -> bool:
    """Returns whether to look for the distinct rows among those that are read."""
    if devices.is_gpu(x.device):  # The GPU would have to wait until the host has their count.
        return False
    if x.is_sparse:
        return x.num_rows > reads
    return x.width * outputs >= UNIQUE_COST and x.num_rows > reads // 4


def copies_distinct(x: Features, distinct: int) -> bool:
    """Returns whether to copy the `distinct` rows that are read, once they are known."""
    return x.is_large or distinct <= 0.8 * x.num_rows


def copies_for_noise(x: Features, reads: int) -> bool:
    """Returns whether to drop features in a copy of the rows that are read, not in all of `x`."""
    if x.is_sparse and devices.is_gpu(x.device):  # The copy's size would vary.
        return False
    return x.is_large or 2 * x.num_rows > reads


def projects_first(x: Features, reads: int, outputs: int) -> bool:
    """Returns whether projecting all of `x` and then gathering beats gathering first."""
    project = x.num_rows * x.width * outputs + reads * 2 * outputs * GATHER_COST
    gather = reads * x.width * (outputs + GATHER_COST)
    return x.is_sparse or project < gather


def keeps_projection(x: Features, reads: int, outputs: int) -> bool:
    """Returns whether passes that share their weights should share one projection of `x`."""
    is_small = 4 * x.num_rows * outputs <= max(LARGE_BYTES, x.num_bytes // 4)
    return is_small and x.num_rows <= reads and projects_first(x, reads, outputs)


def keeps_centers(x: Features, num_grids: int, outputs: int) -> bool:
    """Returns whether the centres are most of `x`, so that they are best projected at once."""
    is_small = 4 * x.num_rows * outputs <= max(LARGE_BYTES, x.num_bytes // 4)
    return is_small and x.num_rows <= 2 * num_grids
