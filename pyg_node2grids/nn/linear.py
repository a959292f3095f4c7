"""The linear member of a blend: one linear map of a grid's features and blocks."""

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter, ParameterList

from ..encoding import Block, Channels
from .layers import GridFeatures, PoolLayer, Standardize

# Beside the blocks, the map reads the centre's features, and their mean over centre and slots.
BIAS, OWN, POOLED = 'bias', 'own features', 'pooled features'
THETAS = {OWN: 1.0, POOLED: 0.0}

Coefficients = dict[str, Tensor]  # The `BIAS` is `[c]`, and each input has `[width, c]` weights.


class LinearMember(Module):
    """Returns `[n, c]` logits that are linear in the inputs which `coefficients` name."""

    def __init__(self, channels: dict[str, Channels], coefficients: Coefficients) -> None:
        super().__init__()
        self.bias = Parameter(coefficients[BIAS])
        self.names = [name for name in coefficients if name in channels]
        self.standardize = ModuleList(Standardize(channels[name]) for name in self.names)
        self.weights = ParameterList(coefficients[name] for name in self.names)
        self.wide = ModuleList()
        for name in (name for name in THETAS if name in coefficients):
            with torch.device('meta'):  # No random number is drawn.
                layer = PoolLayer(channels['center'], len(self.bias), THETAS[name])
            layer.conv.weight = Parameter(coefficients[name].t()[..., None].contiguous())
            layer.conv.bias = Parameter(torch.zeros_like(self.bias))
            self.wide.append(layer)

    def forward(self, rows: GridFeatures, blocks: dict[str, Block]) -> Tensor:
        center = blocks['center']
        out = self.bias
        for layer in self.wide:
            out = out + layer(rows, center, blocks.get('slots', center), self.bias.new_ones(1))
        for name, standardize, weight in zip(
            self.names, self.standardize, self.weights, strict=True
        ):
            out = out + linear_input(blocks[name], standardize).flatten(1) @ weight
        return out


def linear_input(block: Block, standardize: Module) -> Tensor:
    """Returns a block's standardised values, `[n, rows, width]`. Slots give one row, their mean."""
    values = standardize(block.values)
    if block.weights is None:
        return values
    weights = block.weights.sum(2, keepdim=True)
    return (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1e-9)
