"""Keeps the parameters of a net in one vector, so that one call updates them all."""

import torch
from torch import Tensor
from torch.nn import Module

ALIGNMENT = 4  # Elements, so that each parameter starts at a multiple of 16 bytes.


class FlatLayout:
    """The place of each trained parameter in a vector. The attention comes first.

    Args:
        by_feature: Whether the weights of one feature lie together, as a sparse `x` reads them.
    """

    def __init__(self, model: Module, by_feature: bool) -> None:
        trained = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
        self.shapes = dict(sorted(trained.items(), key=lambda item: item[0] != 'attention'))
        self.sizes = [shape.numel() + -shape.numel() % ALIGNMENT for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self.attention_size = self.sizes[0] if 'attention' in trained else 0
        self.by_feature = by_feature

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        """The part of `vector` for each parameter, in its shape."""
        found = {}
        for (name, shape), part in zip(self.shapes.items(), vector.split(self.sizes), strict=True):
            values = part[: shape.numel()]
            if self.by_feature and len(shape) == 3:
                channels, features, taps = shape
                found[name] = values.view(features, taps, channels).permute(2, 0, 1)
            else:
                found[name] = values.view(shape)
        return found

    @torch.no_grad()
    def join(self, tensors: dict[str, Tensor]) -> Tensor:
        """The inverse of `views`."""
        vector = tensors[next(iter(self.shapes))].new_zeros(self.size)
        for name, view in self.views(vector).items():
            view.copy_(tensors[name])
        return vector

    def bind(self, model: Module) -> Tensor:
        """Turns the parameters of `model` into views of a new vector, and returns that."""
        parameters: dict[str, Tensor] = dict(model.named_parameters())
        vector = self.join(parameters)
        for name, view in self.views(vector).items():
            parameters[name].data = view
        return vector

    def groups(self, vector: Tensor) -> list[Tensor]:
        """The part of all weights but the attention, and that of the attention."""
        return [vector[self.attention_size :], vector[: self.attention_size]]
