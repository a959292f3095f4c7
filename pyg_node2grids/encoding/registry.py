"""The list of sources. Only this file names them all."""

from collections.abc import Callable

from ..databases.streams.source import Streams
from ..graph import Graph
from .blocks import Channels
from .neighborhood.source import Neighborhood
from .paper import PaperGrid
from .relations.source import Relations
from .request import EncoderSettings
from .source import BlockLayer, OutputLayer, Source

SOURCES: list[type[Source]] = [Neighborhood, Relations, Streams]  # Their blocks follow this order.


def choose_sources(graph: Graph, settings: EncoderSettings, is_papers: bool) -> list[type[Source]]:
    """Returns the sources of a new model. The paper's grid stands alone."""
    if settings.label_delay is not None and graph.time_attr is None:
        raise ValueError("'label_delay' needs times: name their attribute with 'time_attr'")
    if not is_papers:
        return [kind for kind in SOURCES if kind.reads(graph, settings)]
    if not PaperGrid.reads(graph, settings):
        raise TypeError(
            "The paper's grid has no types and no times, so it cannot read 'HeteroData' or "
            "'time_attr'. Use the preset 'default' or 'best', or a 'GridEncoder'. To read the "
            'whole graph, its future too, pass time_attr=None'
        )
    return [PaperGrid]


def block_layers() -> dict[str, Callable[[Channels], BlockLayer]]:
    """Returns the sources' own layers, by the kind of block that each reads."""
    return {kind: layer for source in SOURCES for kind, layer in source.layers.items()}


def output_layers() -> dict[str, OutputLayer]:
    """Returns the sources' layers that correct a net's outputs, by the kind of block."""
    return {kind: layer for source in SOURCES for kind, layer in source.output_layers.items()}
