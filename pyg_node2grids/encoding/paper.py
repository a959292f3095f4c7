"""The source of the paper's grid."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..features import Columns, Schema
from ..features.scale_check import ScaleCheck
from ..files import stored_as
from .grids import Grids
from .request import Request
from .slots import SlotSource


@stored_as('paper_grid')
@dataclass(frozen=True)
class PaperGrid(SlotSource):
    """The paper's grid has slots that are fused with their centre, and no blocks."""

    lengths: tuple[tuple[float, float], ...] | None  # The values of a `ScaleCheck`.

    nets = ('paper',)

    @property
    def scale_check(self) -> tuple[Any, ...] | None:
        return self.lengths

    @classmethod
    def fit(cls, request: Request) -> 'PaperGrid':
        raw, topology = request.graph.raw, request.topology()
        if not (schema := Schema.fit(raw)).has_features:
            raw.parts[0].features()  # This raises the error about missing features.
        options = request.settings.scaling, request.settings.missing
        columns = Columns.fit(
            raw, schema, *options, adds_ranks=False, statistics_of=request.statistics
        )
        lengths = ScaleCheck.fit(columns.features(raw), columns.scaler)
        return cls(columns, {}, topology.is_weighted, tuple(lengths))

    def blocks(self, request: Request, grids: Grids) -> Grids:
        assert request.fusion is not None
        fusion = request.fusion.weights(torch.float, grids.x.device)
        return replace(grids, slots=self.select(request)[1].ids, fusion=fusion)

    def measured(self, request: Request, training: Grids) -> 'PaperGrid':
        return self
