"""What the paper's net and `GridNet` share: their inputs, their attention and their last layer."""

import copy
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch_geometric.data import Data
from torch_geometric.nn.resolver import activation_resolver

from ..checks import Checked, check_bool, check_choice, check_float, check_int, setting
from ..compat.nets import upgrade_pickled_net, upgrade_weights
from ..encoding import Grids
from ..encoding.storage import check_known_labels, check_link_labels, encoded_nodes, read_grids
from ..graph import check_graph
from ..typing import Matrix, Store
from .conv import GridConv
from .noise import dropout

ACTIVATIONS = ('elu', 'relu', 'relu6', 'leaky_relu', 'gelu', 'silu', 'tanh', 'softmax', 'none')


@dataclass(frozen=True)
class NetSettings(Checked):
    """The checked arguments of the two nets, whose docstrings explain them."""

    theta: float = setting(0.4, check_float, 1)
    depth: int = setting(0, check_int, 0, is_fixed=True)
    hidden_channels: int = setting(64, check_int, 1, is_fixed=True)
    conv_channels: int = setting(32, check_int, 1, is_fixed=True)
    kernel_size: int = setting(2, check_int, 1, is_fixed=True)
    heads: int = setting(50, check_int, 0, is_fixed=True)
    act: str | None = setting('elu', check_choice, ACTIVATIONS, also=[None])
    dropout: float = setting(0.5, check_float, 1)
    conv_dropout: float = setting(0.0, check_float, 1)
    batch_norm: bool = setting(False, check_bool, is_fixed=True)
    share_slots: bool = setting(False, check_bool, is_fixed=True)


def activation(name: str | None) -> Module:
    """Returns the module for one of `ACTIVATIONS`. `None` stands for the identity."""
    if name in (None, 'none'):
        return torch.nn.Identity()
    return torch.nn.Softmax(dim=-1) if name == 'softmax' else activation_resolver(name)


class Net(Module, ABC):
    """A net over grids. A subclass turns them into the embeddings that `lin2` reads."""

    k: int
    attention: Parameter
    norm: Module | None
    lin2: Linear

    def __init__(self, settings: NetSettings, out_channels: int) -> None:
        super().__init__()
        self.hidden_channels = settings.hidden_channels
        self.out_channels = check_int('out_channels', out_channels, 1)
        self.conv_channels = settings.conv_channels
        self.theta = settings.theta
        self.heads = settings.heads
        self.dropout = settings.dropout
        self.conv_dropout = settings.conv_dropout
        self.batch_norm = settings.batch_norm
        self._act_name = settings.act
        self.act = activation(settings.act)

    @property
    @abstractmethod
    def conv(self) -> GridConv:
        """The layer that reads the slots' features."""

    @abstractmethod
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draws all parameters anew."""

    @abstractmethod
    def _embed(self, grids: Any) -> Tensor:
        """Returns the input of the last layer, for grids that are on the net's device."""

    @abstractmethod
    def _grids_of_graph(self, x: Matrix, edge_index: Matrix, edge_weight: Matrix) -> Grids:
        """Returns the grids of all nodes, for a call as `model(x, edge_index)`."""

    def forward(
        self, x: Any, edge_index: Matrix = None, edge_weight: Matrix = None, batch: Matrix = None
    ) -> Tensor:
        r"""Returns the logits, of shape :obj:`[n, out_channels]`.

        Args:
            x: Dense grids, a batch of a loader, or a transformed graph. With :obj:`edge_index`,
                one row for each node.
            edge_index: For the paper's net, the edges, of shape :obj:`[2, E]`, or a sparse matrix.
            edge_weight: One value an edge, for a net whose slots are ranked by a walk.
            batch: The graph of each node, which PyG's models take for their normalisation. It is
                ignored, as a grid never reaches into another graph.
        """
        h = self.embed(x, edge_index, edge_weight)
        h = self._drop(h, self.dropout, x)
        if not torch.is_autocast_enabled(h.device.type):
            return self.lin2(h)
        with torch.autocast(h.device.type, enabled=False):  # bfloat16 would tie many logits.
            return self.lin2(h.to(self.lin2.weight.dtype))

    def embed(
        self, x: Any, edge_index: Matrix = None, edge_weight: Matrix = None, batch: Matrix = None
    ) -> Tensor:
        r"""Returns the input of the last layer, of shape :obj:`[n, hidden_channels]`."""
        return self._embed(self._grids(x, edge_index, edge_weight))

    def _grids(self, x: Any, edge_index: Matrix | None, edge_weight: Matrix | None) -> Any:
        """Returns the grids that the arguments of `forward` stand for, on the net's device."""
        if edge_index is not None:
            if torch.jit.is_tracing():  # A trace would freeze this graph's neighbours.
                raise RuntimeError("Selection cannot be traced: use 'torch.export' on grids")
            x = self._grids_of_graph(x, edge_index, edge_weight)
        elif isinstance(x, Data):
            check_link_labels(x)
            x = self._grids_of_data(x)
        elif not (isinstance(x, (Tensor, Grids)) or (isinstance(x, dict) and 'center' in x)):
            x = self._grids_of_data(encoded_nodes(check_graph(x, typed=True)).stores[0])
        return self._on_device(x)

    def _on_device(self, grids: Any) -> Any:
        """Returns `grids` on the net's device.

        An estimator takes a GPU unasked, so its net must move the graphs that it is given.
        """
        if isinstance(grids, dict):
            return {name: self._on_device(block) for name, block in grids.items()}
        device = grids.x.device if isinstance(grids, Grids) else grids.device
        return grids if device == self.attention.device else grids.to(self.attention.device)

    def attention_penalty(self) -> Tensor:
        r"""Returns the sum of the squared attention weights, to add to the loss (Eq. 3)."""
        return self.attention.square().sum()

    @property
    def in_channels(self) -> int:
        """The number of features that the net reads."""
        return self.conv.in_channels

    @property
    def has_batch_norm(self) -> bool:
        """Whether the net normalises over the batch."""
        return hasattr(self.norm, 'running_mean')

    def _gain(self) -> Tensor:
        """Returns the factor of each position, which is 1 plus the mean of the attention heads."""
        if self.heads == 0:  # The mean of no heads would be NaN.
            return 1 + self.attention.sum(0)
        return 1 + self.attention.mean(0)

    def _drop(self, h: Tensor, p: float, grids: object) -> Tensor:
        """Applies dropout in training. It draws from the generator of `grids`, if they have one."""
        if not self.training:
            return h
        return dropout(h, p, grids.generator if isinstance(grids, Grids) else None)

    def _normalize(self, h: Tensor) -> Tensor:
        """Applies the net's batch or layer normalisation, if it has one."""
        norm = self.norm
        if norm is None:
            return h
        if type(norm) is torch.nn.BatchNorm1d and norm.training and len(h) <= 1:
            # A last batch of one node has no variance, and uses the running statistics.
            return F.batch_norm(h, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return norm(h)

    def _grids_of_data(self, data: Store) -> Tensor | Grids:
        """Returns the grids that a loader or a transform has put on `data`."""
        if 'grid_batch' in data:
            parts = data.grid_batch
            if isinstance(parts, Grids):
                return parts
            return parts[0] if len(parts) == 1 else data.grid  # PyG's loader collates to a list.
        check_known_labels(data, None)
        grids = data['grid'] if 'grid' in data else read_grids([dict(data)])
        return grids.batch() if isinstance(grids, Grids) else grids

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        upgrade_weights(self, state_dict, prefix, metadata=args[0])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the arguments and the weights, so that a pickle outlives changes of the layers.

        Only a net that its user has altered, as by pruning or by hooks, is pickled whole.
        """
        state = super().__getstate__() | {'_cache': None}
        is_ours = type(self).__module__.startswith(__package__)
        if not is_ours or '_act_name' not in state or self.in_channels < 1:
            return state
        names = inspect.signature(type(self)).parameters
        arguments = {name: getattr(self, '_act_name' if name == 'act' else name) for name in names}
        with torch.device('meta'):
            fresh = type(self)(**arguments).train(self.training)
        if _outline(fresh) != _outline(self):
            return state
        del state['_modules'], state['_parameters']
        return state | {'arguments': arguments, 'weights': self.state_dict(keep_vars=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if 'arguments' in state:
            with torch.device('meta'):
                type(self).__init__(self, **state.pop('arguments'))
            weights = state.pop('weights')
            upgrade_weights(self, weights, '', metadata={'version': 1})
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(weights[name].requires_grad)
            self.train(state['training']).load_state_dict(weights, assign=True)
        super().__setstate__(state)
        upgrade_pickled_net(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> 'Net':
        """Copies the modules as they are, without the detour that a pickle takes."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin


def _outline(net: Net) -> list[object]:
    """Returns all that describes `net` but the values of its weights, to compare two nets."""
    shapes = [(name, t.shape) for name, t in net.state_dict().items()]
    attributes = [item for module in net.modules() for item in vars(module).items()]
    has_hooks = any(value for key, value in attributes if key.endswith('_hooks'))
    return [repr(net), shapes, has_hooks, [module.training for module in net.modules()]]
