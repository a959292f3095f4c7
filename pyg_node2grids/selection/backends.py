"""Which back end selects, and on which device."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor

from .. import devices
from ..compiled import has_numba, require_numba
from ..data.edges import Edges
from ..memory import free_memory
from . import _torch, _torch_sparse
from .slots import Slots

BACKENDS = ('auto', 'torch_sparse', 'triton', 'numba', 'torch')
# Under this size, plain torch is done before numba is imported or a kernel compiled.
LARGE_GRAPH_EDGES = 500_000
MAX_TRITON_SLOTS = 256
TRITON_BYTES_PER_EDGE = 32
TORCH_SPARSE = 'Selection with torch_sparse'

Select = Callable[[Edges, int, Tensor, bool, Tensor | None], Slots]


def selection_device(edges: Edges, gpu: torch.device | None = None) -> torch.device:
    """`gpu` or the current one, if the graph is large enough to gain and small enough to fit."""
    num_edges = len(edges.source)
    in_worker = torch.utils.data.get_worker_info() is not None
    if edges.source.is_cpu and num_edges >= LARGE_GRAPH_EDGES and not in_worker:
        device = gpu or (torch.device('cuda') if devices.has_cuda() else devices.CPU)
        if device.type == 'cuda' and 96 * num_edges < free_memory(device):
            return device
    return edges.source.device


def load_backend(backend: str, device: torch.device, num_edges: int, k: int) -> Select:
    if backend == 'auto':
        backend = choose_backend(device, num_edges, k)
        if backend == 'torch_sparse':
            return _torch_sparse_or_plain
    if backend == 'numba':
        return import_numba_backend().select
    if backend == 'torch_sparse':
        if not _has_torch_sparse():
            raise ImportError(
                "The 'torch_sparse' back end needs builds of torch_scatter and torch_sparse "
                "that match your torch: 'pip install --no-build-isolation torch_scatter "
                "torch_sparse', or the wheels of PyG's installation guide. Or pass backend='torch'"
            )
        return _torch_sparse.select
    if backend == 'triton':
        if not _has_triton():
            raise ImportError("The 'triton' back end needs Triton, as in torch's CUDA builds")
        if not devices.is_gpu(device) and os.environ.get('TRITON_INTERPRET') != '1':
            raise ValueError(
                f"The 'triton' back end runs on a GPU, but selection is on '{device}': move the "
                "edges there, or pass backend='auto'"
            )
        is_old = devices.is_gpu(device) and not devices.runs_kernels(device)
        if k <= MAX_TRITON_SLOTS and not is_old and _works('triton', device, k):
            return _import('triton').select
    return _torch.select


def choose_backend(device: torch.device, num_edges: int, k: int) -> str:
    if not devices.is_gpu(device):
        return 'numba' if num_edges >= LARGE_GRAPH_EDGES and has_numba() else 'torch'
    has_failed = (TORCH_SPARSE, device) in devices.fallbacks
    if _has_torch_sparse() and not has_failed and _works('torch_sparse', device, k):
        return 'torch_sparse'
    # It sorts all edges at once, where plain torch takes them in parts.
    fits = num_edges < 2**31 and TRITON_BYTES_PER_EDGE * num_edges < free_memory(device)
    return 'triton' if fits and devices.runs_kernels(device) and _has_triton() else 'torch'


def _torch_sparse_or_plain(
    edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None
) -> Slots:
    """A product can fail on a large graph, though it passed the check on a small one."""
    try:
        return _torch_sparse.select(edges, k, nodes, second_hop, rank)
    except RuntimeError as error:
        devices.give_up(TORCH_SPARSE, nodes.device, error)
    return _torch.select(edges, k, nodes, second_hop, rank)


def _works(backend: str, device: torch.device, k: int) -> bool:
    """Whether it is right on a small graph. torch_sparse may be a build for the CPU alone."""

    def check() -> None:
        generator, n = torch.Generator().manual_seed(0), 2 * k + 9
        ends = (torch.rand(2, 3 * n, generator=generator, device='cpu') ** 2 * n).long().to(device)
        arguments = Edges(ends[0], ends[1], n), k, torch.arange(n, device=device), True, None
        if not torch.equal(_import(backend).select(*arguments).ids, _torch.select(*arguments).ids):
            raise ArithmeticError('Its table differs from that of plain torch')

    return devices.works(f'Selection with {backend}', device, check, k)


def _import(backend: str) -> Any:
    return importlib.import_module(f'._{backend}', __package__)


def _has_torch_sparse() -> bool:
    # PyG has already tried to import both, and has warned if a build is broken.
    return torch_geometric.typing.WITH_TORCH_SPARSE and torch_geometric.typing.WITH_TORCH_SCATTER


def _has_triton() -> bool:
    return importlib.util.find_spec('triton') is not None


def import_numba_backend() -> Any:
    require_numba()
    return _import('numba')
