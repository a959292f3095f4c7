"""Dropout that takes a generator, and is fast on the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, p: float, generator: torch.Generator | None = None) -> Tensor:
    """`F.dropout`. On the CPU one random number serves four elements, with `p` in 65,536ths."""
    if p == 0:
        return x
    dropped = round(p * 2**16)
    if x.is_cpu and not torch.compiler.is_compiling() and 0 < dropped < 2**16:
        bits = torch.empty((x.numel() + 3) // 4, dtype=torch.long)
        bits.random_(-(2**63), None, generator=generator)
        mask = bits.view(torch.int16)[: x.numel()].float().ge_(dropped - 2**15)
        return x * mask.mul_(2**16 / (2**16 - dropped)).view(x.shape).to(x.dtype)
    if generator is None or p == 1:
        return F.dropout(x, p)
    return x * torch.empty_like(x).bernoulli_(1 - p, generator=generator).div_(1 - p)
