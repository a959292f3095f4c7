"""What a CUDA graph does, on the CPU: it records operations, and runs just those again.

Python numbers are frozen into the record, and reading a value back is an error, as on a GPU.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

WAITING = ('_local_scalar_dense', 'nonzero', 'unique', 'masked_select', 'bincount', 'equal')


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ('numpy', 'tolist', 'cpu'), function
        if function is torch.tensor:  # A copy from the host, unless it stays there.
            assert (kwargs or {}).get('device') == 'cpu'
        return function(*args, **kwargs or {})


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        assert not any(word in name for word in WAITING), f'{name} waits for the device'
        if name.startswith('repeat_interleave'):
            assert kwargs.get('output_size') is not None, f'{name} waits for the device'
        if name.startswith(('index.', 'index_put')):
            assert all(t is None or t.dtype != torch.bool for t in args[1]), 'a mask has no shape'
        out = function(*args, **kwargs)
        if not name.startswith('_record_function'):
            self.calls.append((function, args, kwargs, out))
        return out

    @torch.no_grad()
    def replay(self):
        new = {}

        def current(tensor):
            return new.get(id(tensor), tensor)

        for function, args, kwargs, old in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
            out = function(*args, **kwargs)
            new |= dict(zip(map(id, tree_leaves(old)), tree_leaves(out), strict=True))


def capture(work, generator):
    with NoReads(), Record() as record:
        work()
    return record.replay
