"""Every kernel compiles for an A100 and an H100. The script runs without Triton's interpreter."""

import sys

import pytest
import torch
from helpers import HAS_TRITON, finish, python

SHARED_BYTES = 99 * 1024  # The least that a GPU with bfloat16 has.


class Compiler:
    """Stands in for a kernel, and compiles it for the arguments of each launch."""

    def __init__(self, kernel, capability):
        self.kernel, self.capability = kernel, capability

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps=4, num_stages=3, **kwargs):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from triton.runtime.jit import mangle_type

        values = dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs
        fixed = {name: value for name, value in values.items() if name.isupper() or value is None}
        types = {
            name: 'constexpr' if name in fixed else mangle_type(values[name])
            for name in self.kernel.arg_names
        }
        pointers = [i for i, kind in enumerate(types.values()) if kind.startswith('*')]
        aligned = {(i,): [['tt.divisibility', 16]] for i in pointers}
        compiled = triton.compile(
            ASTSource(self.kernel, types, fixed, aligned),
            target=GPUTarget('cuda', self.capability, 32),
            options={'num_warps': num_warps, 'num_stages': num_stages},
        )
        assert compiled.asm['cubin'] and compiled.metadata.shared <= SHARED_BYTES
        print('compiled', self.kernel.__name__)
        return compiled


def compile_all(capability):
    from pyg_node2grids.graph import as_edges
    from pyg_node2grids.nn import _launch
    from pyg_node2grids.selection import _triton

    for name in ('_pack', '_first_hop', '_second_hop'):
        setattr(_triton, name, Compiler(getattr(_triton, name), capability))
    edges = as_edges(torch.tensor([[0, 1], [1, 2]]))
    _triton.select(edges, 16, torch.arange(3), True, None)

    _launch.wrap_triton = lambda kernel: Compiler(kernel, capability)
    n, seed = 5, torch.zeros(1, dtype=torch.long)
    for dtype, act, pool, taps in [
        (torch.bfloat16, 'relu', False, 2),
        (torch.bfloat16, 'gelu', True, 1),
        (torch.float32, 'elu', False, 3),
    ]:
        x, own = torch.ones(9, 112, dtype=dtype), n if pool else 1
        grids = x, torch.arange(n), torch.ones(n, 16).int(), None if pool else torch.ones(1, 2)
        cards = (torch.ones(n, 16, 9), torch.ones(64, 9)) if pool else (None, None)
        tensors = *grids, torch.ones(n, 17), torch.ones(64, 100, taps), torch.ones(own, 64), *cards
        tensors += torch.ones(own, 1 + pool, 17 - taps), seed
        out = _launch.forward(*tensors, act, 0.5, pool, dtype, 'tf32')
        _launch.backward(out, out, *tensors, act, 0.5, pool, 'tf32')


@pytest.mark.skipif(not HAS_TRITON, reason='Triton is not installed')
@pytest.mark.parametrize('capability', [80, 90])
def test_compiles(capability, tmp_path):
    env = {'TRITON_INTERPRET': '0', 'TRITON_CACHE_DIR': str(tmp_path)}
    lines = finish(python(__file__, capability, env=env)).splitlines()
    kernels = {line.split()[1] for line in lines if line.startswith('compiled ')}
    assert kernels == {'_pack', '_first_hop', '_second_hop', 'convolve', 'weight_gradient'}


if __name__ == '__main__':
    compile_all(int(sys.argv[1]))
