"""A 'cuda:0' on a machine without one: real numbers, and CUDA's rule that devices do not mix.

A tensor is on it if its storage is marked, also an empty one or the parts of a sparse one. No
kernel, autocast or CUDA graph runs.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch._dynamo  # The optimisers import it, which must not happen under the patches.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device('cuda', 0), torch.device('cpu')
# These take tensors of any device, and their result is on that of the first.
LENIENT = {'copy_', 'type_as', 'view_as', 'expand_as', 'tensor_split', 'new_tensor', '__set__'}
LENIENT |= {'_has_compatible_shallow_copy_type', '__deepcopy__'}
INDEXING = {'__getitem__', '__setitem__', 'index_put_'}


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided:
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return tensor.untyped_storage()


def is_marked(tensor):
    return hasattr(storage_of(tensor), 'is_marked')


def tensors_in(*values):
    flat = (list(value) if isinstance(value, tuple) else value for value in values)
    return [leaf for leaf in tree_leaves(list(flat)) if isinstance(leaf, Tensor)]


def marked(result):
    for tensor in tensors_in(result):
        if not tensor.is_meta:
            storage_of(tensor).is_marked = True
    return result


def names_gpu(device):
    return torch.device(device).type == 'cuda'


class Generator(torch.Generator):
    def __new__(cls, device='cpu'):
        return super().__new__(cls)

    def __init__(self, device='cpu'):
        self.is_marked = names_gpu(device)


def moved(tensor, *arguments, device=None, dtype=None, non_blocking=False, **options):
    wants_gpu = is_marked(tensor) if device is None else names_gpu(device)
    for argument in arguments:
        if isinstance(argument, Tensor):
            wants_gpu, dtype = is_marked(argument), argument.dtype
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(argument, (str, torch.device)):
            wants_gpu = names_gpu(argument)
    options['copy'] = options.get('copy', False) or wants_gpu != is_marked(tensor)
    result = tensor.to(dtype or tensor.dtype, **options)
    return marked(result) if wants_gpu else result


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, '__name__', ''), dict(kwargs or {})
        if name == '__get__':
            answers = {'device': GPU, 'is_cuda': True, 'is_cpu': False}
            asked = getattr(function.__self__, '__name__', '')
            return answers[asked] if asked in answers and is_marked(args[0]) else function(*args)
        if name in ('to', 'cpu', 'cuda'):
            return moved(*args, *[name] * (name != 'to'), **kwargs)
        if name in ('pin_memory', '_parse_to', 'untyped_storage'):
            return args[0] if name == 'pin_memory' else function(*args, **kwargs)

        tensors = tensors_in(args, kwargs)
        places = {is_marked(t) for t in tensors if t.dim() > 0 and not t.is_meta}
        is_on_gpu = any(map(is_marked, tensors))
        if name in INDEXING or name in LENIENT:
            is_on_gpu = is_marked(tensors[0])
            assert name in LENIENT or is_on_gpu or True not in places, 'A GPU index on the host'
            if name in ('__setitem__', 'index_put_') and isinstance(args[2], Tensor):
                is_gathered = any(t.dim() > 0 for t in tensors_in(args[1])) and args[2].dim() > 0
                assert not is_gathered or is_marked(args[2]) == is_on_gpu, f'{name} mixes devices'
        elif name == 'equal':
            assert len(set(map(is_marked, tensors))) == 1, 'equal mixes devices'
        elif name != 'grad' and not name.startswith('_fused'):
            assert len(places) < 2, f'{name} mixes devices'
        assert not (is_on_gpu and name in ('numpy', '__array__')), 'NumPy cannot read a GPU'
        if kwargs.get('device') is not None:
            is_on_gpu = names_gpu(kwargs['device'])
            kwargs['device'] = HOST if is_on_gpu else kwargs['device']
        if (generator := kwargs.get('generator')) is not None:
            assert getattr(generator, 'is_marked', False) == is_on_gpu, f"{name}'s generator"
        result = function(*args, **kwargs)
        return marked(result) if is_on_gpu else result


def in_this_thread(threads):
    """Another thread would not see the pretended GPU."""
    return nullcontext(mock.Mock(map=map))


@contextmanager
def pretended_gpu():
    patches = {
        'pyg_node2grids.devices.resolve': lambda device: HOST if str(device) == 'cpu' else GPU,
        'pyg_node2grids.devices.current': lambda device: nullcontext(),
        'pyg_node2grids.devices.autocast': lambda device, dtype: nullcontext(),
        'pyg_node2grids.devices.is_ampere': lambda device: False,
        'pyg_node2grids.training.batcher.prefetch': lambda items: items,
        'pyg_node2grids.training.loop.Replay': lambda function, *state: function,
        'pyg_node2grids.databases.streams.screening.ThreadPoolExecutor': in_this_thread,
        'torch.cuda.mem_get_info': lambda device: (2**33, 2**33),
        'torch.cuda.memory_reserved': lambda device: 0,
        'torch.cuda.memory_allocated': lambda device: 0,
        'torch.cuda._lazy_init': lambda: None,
        'torch.Generator': Generator,
    }
    with ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        stack.enter_context(Devices())
        yield
