"""What an encoder learns about a graph's types, relations and times, and its stored form."""

from dataclasses import dataclass, field

from torch import Tensor
from torch_geometric.typing import EdgeType

from ...graph.relations import Relation
from ...typing import Stored
from ..blocks import Channels
from .columns import Columns
from .identities import Identities
from .paths import Path

RELATION_KEYS = (
    *('name', 'source', 'target', 'store', 'is_flipped', 'edge_types', 'mirror', 'most_links'),
    'spans',
)
CHANNEL_KEYS = ('kind', 'rows', 'features', 'columns', 'labels', 'relevance', 'shortcuts')


@dataclass(frozen=True)
class TypedState:
    """It holds no label. Of nodes it holds only `identities`."""

    node_type: str | None  # `None` for a `Data`.
    time_attr: str | None
    label_delay: float | str | None
    is_alone: bool  # Whether its blocks stand in place of a plain graph's, and not beside them.
    relations: tuple[Relation, ...]
    paths: tuple[Path, ...]
    has_examples: bool = False  # Whether the nodes to predict are nobody's neighbours.
    timed: tuple[str | EdgeType | None, ...] = ()  # The types of node and edge that have times.
    are_dates: bool = False  # Whether the times are seconds since 1970.
    has_input_time: bool = False  # Whether an example is asked about after its node's time.
    nodes: dict[str, Columns] = field(default_factory=dict)
    dates: dict[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # Columns that are read as ages.
    identities: dict[str, Identities] = field(default_factory=dict)
    known_links: Tensor | None = None  # Of the first path, if the identities are structural.
    node_types: tuple[int, ...] = ()  # The values of `node_type` on a `Data`.
    edges: dict[EdgeType | None, Columns] = field(default_factory=dict)
    edge_keys: dict[EdgeType | None, tuple[str, ...]] = field(default_factory=dict)
    channels: dict[str, Channels] = field(default_factory=dict)  # Without `shift` and `scale`.

    def after(self, path: Path) -> list[Path]:
        """The paths that are one relation longer."""
        return [other for other in self.paths if other[:-1] == path]

    def name(self, path: Path) -> str:
        return ' > '.join(self.relations[i].name for i in path)

    def to_dict(self) -> Stored:
        """The keys are part of the file format."""
        return {
            'node_type': self.node_type,
            'time_attr': self.time_attr,
            'label_delay': self.label_delay,
            'is_alone': self.is_alone,
            'relations': [_fields(relation, RELATION_KEYS) for relation in self.relations],
            'paths': self.paths,
            'has_examples': self.has_examples,
            'timed': self.timed,
            'are_dates': self.are_dates,
            'has_input_time': self.has_input_time,
            'nodes': {name: columns.to_dict() for name, columns in self.nodes.items()},
            'dates': dict(self.dates),
            'identities': {name: each.to_dict() for name, each in self.identities.items()},
            'known_links': self.known_links,
            'node_types': self.node_types,
            'edges': {store: columns.to_dict() for store, columns in self.edges.items()},
            'edge_keys': dict(self.edge_keys),
            'channels': {name: _fields(c, CHANNEL_KEYS) for name, c in self.channels.items()},
        }

    @classmethod
    def from_dict(cls, saved: Stored) -> 'TypedState':
        objects: Stored = {
            'relations': tuple(Relation(**each) for each in saved['relations']),
            'nodes': {name: Columns.from_dict(each) for name, each in saved['nodes'].items()},
            'identities': {name: Identities(**each) for name, each in saved['identities'].items()},
            'edges': {store: Columns.from_dict(each) for store, each in saved['edges'].items()},
            'channels': {name: Channels(**each) for name, each in saved['channels'].items()},
        }
        return cls(**saved | objects)


def _fields(item: object, keys: tuple[str, ...]) -> Stored:
    return {key: getattr(item, key) for key in keys}
