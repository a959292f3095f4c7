"""Makes `x` ready for the device that works on it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import devices
from ..devices import free_memory
from ..features import DenseFeatures, Features, SparseFeatures, concatenate, cost
from ..features.matrix import CHUNK_ELEMENTS, LARGE_BYTES, PaddedFeatures
from ..features.scaling import Scaler
from ..features.tokens import Joined

ALIGNMENT = 16  # Columns.
SAMPLE_ROWS = 256


class ScaledFeatures(Features):
    """Leaves `x` as it is, and scales its rows as they are read."""

    def __init__(self, x: Features, scaler: Scaler, dtype: torch.dtype) -> None:
        self.x = x
        self.scaler = scaler.to(x.device)
        like = torch.empty(0, dtype=dtype, device=x.device)
        super().__init__((x.num_rows, x.width), like, x.num_bytes)
        self.is_large = True
        self.is_sparse = x.is_sparse and scaler.shift is None

    def take(self, ids: Tensor) -> Features:
        return self.scaler(self.x.take(ids), self.dtype, inplace=True)

    def narrow(self, start: int, end: int) -> Features:
        return self.scaler(self.x.narrow(start, end), self.dtype)

    def dense(self) -> Tensor:
        return self.narrow(0, self.num_rows).dense()

    def apply(self, function: Callable[[Tensor], Tensor]) -> Features:
        return ScaledFeatures(self.x.apply(function), self.scaler, self.dtype)

    def project(self, weight: Tensor) -> Tensor:
        if (out := self.scaler.try_project(self.x, weight)) is not None:
            return out
        return torch.cat([part.project(weight) for _, part in self.chunks()])

    def project_rows(self, ids: Tensor, weight: Tensor) -> Tensor:
        rows = self.x.take(ids)
        if (out := self.scaler.try_project(rows, weight)) is not None:
            return out
        return self.scaler(rows, self.dtype, inplace=True).project(weight)


class Streamed:
    """An `x` that stays on another device. Its rows travel unscaled, a batch at a time."""

    def __init__(
        self, x: Features, scaler: Scaler, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.x = x
        self.scaler = scaler.to(device)
        self.device = device
        self.dtype = dtype
        self.width = x.width

    def send(self, ids: Tensor) -> Tensor:
        rows = self.x.take(ids).dense().detach()
        return rows.pin_memory() if rows.is_cpu and self.device.type == 'cuda' else rows

    def receive(self, rows: Features) -> Features:
        scaled = self.scaler(rows, self.dtype)
        if not devices.is_gpu(self.device):
            return scaled
        return PaddedFeatures(F.pad(scaled.dense(), (0, -self.width % ALIGNMENT)), self.width)


def cheaper_form(x: Features) -> Features:
    """On the host, `x` as sparse if it is mostly zeros, at any size, and else as dense."""
    if isinstance(x, Joined) and x.num_rows > 0:
        x = x.whole()
    if x.device.type != 'cpu' or x.num_rows == 0:
        return x
    if isinstance(x, SparseFeatures):
        return DenseFeatures(x.dense()) if cost.stores_dense(x, len(x.col)) else x
    ids = torch.randint(x.num_rows, (SAMPLE_ROWS,), generator=torch.Generator().manual_seed(0))
    sample = x.take(ids[: max(2**22 // x.width, 1)]).dense()
    if not cost.stores_sparse(x, int(sample.count_nonzero()) / sample.numel()):
        return x
    return concatenate([SparseFeatures.from_dense(part.dense().detach()) for _, part in x.chunks()])


def place(
    scaled: ScaledFeatures, device: torch.device, dtype: torch.dtype, reads: int
) -> Features | Streamed:
    """Scales `x` once and keeps it on `device`, if that fits and pays for `reads` rows."""
    x, scaler = scaled.x, scaled.scaler
    if not cost.reads_few(x, reads):
        stays_sparse = x.is_sparse and scaler.shift is None
        if devices.is_gpu(device) and not (stays_sparse and cost.stays_sparse_on_gpu(x)):
            width = x.width + -x.width % ALIGNMENT
            if 2 * x.num_rows * width * dtype.itemsize < free_memory(device):
                return _padded(x, scaler.to(device), device, dtype, width)
        elif stays_sparse:
            if 4 * x.num_bytes < free_memory(device):
                return scaler.to(device)(x.apply(lambda t: t.to(device)), dtype)
        elif not x.is_large and 4 * x.num_rows * x.width <= LARGE_BYTES:
            return scaler.to(device)(x.apply(lambda t: t.to(device)), dtype)
    if x.device != device:
        return Streamed(x, scaler, device, dtype)
    return ScaledFeatures(x, scaler, dtype)


def _padded(
    x: Features, scaler: Scaler, device: torch.device, dtype: torch.dtype, width: int
) -> Features:
    stored = torch.zeros(x.num_rows, width, dtype=dtype, device=device)
    for rows, part in x.split(max(CHUNK_ELEMENTS[device.type] // width, 1)):
        stored[rows, : x.width] = scaler(part.apply(lambda t: t.to(device))).dense()
    return PaddedFeatures(stored, x.width)
