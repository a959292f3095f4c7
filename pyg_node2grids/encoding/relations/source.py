"""`Relations`, the source that learns a graph's types, relations and times."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import EdgeType
from tqdm.auto import tqdm

from ...checks import naming, warn
from ...features import Columns, Schema
from ...features.scaling import digest
from ...graph import Graph, Relation, known_labels
from ...graph.relations import (
    PAIR_KEYS,
    attribute,
    edge_table,
    flaw_of,
    links_of,
    relations_of,
)
from ...graph.times import Times
from ..blocks import Block, Channels
from ..grids import Grids
from ..source import EncoderSettings, Request, Source
from .blocks import BlockMaker
from .columns import (
    MAX_CATEGORIES,
    Identities,
    categories,
    fit_columns,
    sample_links,
    structural_vectors,
)
from .hops import allocate, sorted_links
from .labels import LabelMeans
from .paths import Path, choose_paths, is_table_of_examples, measure
from .reader import Reader, warn_of_missing
from .scales import relation_channels

PROGRESS_DELAY = 1  # Seconds. A quicker preparation shows no bar.


@dataclass(frozen=True)
class Relations(Source):
    """Blocks along paths of relations. It learns from nothing later than the last training example.

    Attributes:
        has_examples: Whether the nodes to predict are nobody's neighbours.
        nodes, edges: How each type that has features is read as a few columns.
        edge_keys: The attributes that are the features of those types of edge.
        dates: For each type, the columns that are read as ages.
        timed: The types of node and edge that have times.
        are_dates: Whether the times are seconds since 1970.
        has_input_time: Whether an example is asked about after its node's time.
        node_types: The values of `node_type` on a `Data`.
        known_links: Some of the first path, if the `identities` are structural.
    """

    relations: tuple[Relation, ...]
    paths: tuple[Path, ...]
    has_examples: bool
    nodes: dict[str, Columns]
    edges: dict[EdgeType | None, Columns]
    edge_keys: dict[EdgeType | None, tuple[str, ...]]
    dates: dict[str, tuple[str, ...]]
    timed: tuple[str | EdgeType | None, ...]
    are_dates: bool
    has_input_time: bool
    node_types: tuple[int, ...]
    identities: dict[str, Identities]
    known_links: Tensor | None

    def after(self, path: Path) -> list[Path]:
        """The paths that are one relation longer."""
        return [other for other in self.paths if other[:-1] == path]

    def name(self, path: Path) -> str:
        return ' > '.join(self.relations[i].name for i in path)

    @classmethod
    def fit(cls, request: Request) -> Source:
        graph, settings, target = request.graph, request.settings, request.graph.target_type
        training = graph.in_whole(request.nodes[: request.num_training])
        times = graph.times
        until = None if times is None else times.examples[training].max()
        if times is not None and settings.label_delay is not None:
            _check_delay(times, settings.label_delay)

        attributes = settings.attributes_of(graph)
        relations = relations_of(graph, settings.flow, 'edge_type' in attributes)
        edge_keys = _edge_keys(graph, settings.use_edge_attr, attributes)
        links = [sorted_links(graph, each, each.store in edge_keys) for each in relations]
        relations = [measure(*pair, until) for pair in zip(relations, links, strict=True)]

        dates = _date_columns(graph, {target, *(relation.source for relation in relations)})
        schema = _schema(graph, target, until)
        has_examples = is_table_of_examples(
            graph, relations, schema.has_features or target in dates, training
        )
        paths = choose_paths(relations, target, times is not None, has_examples)
        used = sorted({i for path in paths for i in path})
        types = list(dict.fromkeys([target, *(relations[i].source for i in used)]))

        fitted = {name: _fit_nodes(graph, name, until, settings) for name in types}
        nodes = {name: pair[0] for name, pair in fitted.items() if pair is not None}
        edges = {}
        for store in dict.fromkeys(
            relations[i].store for i in used if relations[i].store in edge_keys
        ):
            rows = [links[i].links.until(until).row for i in used if relations[i].store == store]
            edges[store] = _fit_edges(graph, store, edge_keys[store], rows)

        node_types = []
        if 'node_type' in attributes:
            values = attribute(graph, 'node_type')[graph.rows_until(target, until)]
            node_types = values.unique()[:MAX_CATEGORIES].tolist()
        identities, known_links = {}, None
        if request.may_tie and graph.num_graphs == 1 and graph.node_type is not None:
            if not nodes and paths and times is None and graph.origin is None:
                identities = structural_vectors(graph, [r for r in relations if r.most_links])
                known_links = sample_links(graph, relations[paths[0][0]])
            for name in (name for name in types if name not in nodes):
                identities |= categories(graph, name, graph.rows_until(name, until))

        own = fitted[target]
        return cls(
            Columns(schema) if own is None else own[1],
            {},
            tuple(relations),
            paths,
            has_examples,
            nodes,
            edges,
            {store: edge_keys[store] for store in edges},
            {name: columns for name, columns in dates.items() if name in types},
            () if times is None else times.owners,
            times is not None and times.are_dates,
            times is not None and graph.target.has('input_time'),
            tuple(node_types),
            {name: identities[name] for name in types if name in identities},
            known_links,
        )

    def blocks(self, request: Request, grids: Grids) -> Grids:
        n = len(grids)
        attributes = [key for key in self.edge_keys.get(None, ()) if key == 'edge_attr']
        attributes += ['edge_type'] if any(each.edge_types for each in self.relations) else []
        attributes += ['node_type'] if self.node_types else []
        if (obstacle := _obstacle(request, attributes)) is not None:
            if not grids.blocks:  # No other blocks would be left.
                raise ValueError(f'The model was trained with {attributes}, but {obstacle}')
            warn_of_missing(attributes, obstacle)
            blank = {name: typical_block(each, n) for name, each in self.channels.items()}
            return replace(grids, blocks=grids.blocks | blank)

        reader = Reader(self, request.graph, request.settings)
        reader.check()
        nodes = request.graph.in_whole(request.nodes)
        labels = None
        if request.settings.use_labels and request.task is not None:
            labels = LabelMeans(reader, request.task, nodes)
        hides = not request.progress
        with tqdm(
            None,
            'Encoding',
            len(self.paths),
            False,
            unit='path',
            delay=PROGRESS_DELAY,
            disable=hides,
        ) as bar:
            made = BlockMaker(reader, labels, bar).make(nodes)
        center = Block(torch.zeros(n, 1, 1), weights=torch.ones(n, 1, 1))  # Unless there is one.
        return replace(grids, blocks={'center': center} | grids.blocks | made)

    def measured(self, request: Request, training: Grids) -> Source:
        channels = relation_channels(training, request.task, request.y)
        if 'slots' not in training.blocks:
            center = Channels('center', 1, training.x.width, 1, is_bag=self.columns.scaler.norm > 0)
            channels = {'center': center} | channels
        return replace(self, channels=channels)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        graph, task = request.graph, request.task
        links = [links_of(graph, relation) for relation in self.relations]
        found: list[Any] = [[e.source, e.target, None, e.time, e.weight] for e in links]
        for name, columns in self.nodes.items():
            found.append(digest(columns.features(graph.of_type(name).table, may_convert=False)))
        for store, keys in self.edge_keys.items():
            table = edge_table(graph, store, keys)
            found.append(table and digest(table.read(self.edges[store].schema)[0]))
        found += [graph.of_type(name).dates(columns) for name, columns in self.dates.items()]
        if self.node_types:
            found.append(attribute(graph, 'node_type') if graph.target.has('node_type') else None)
        if graph.times is not None:
            found.append(graph.times.examples)
        if request.settings.label_delay is not None and task is not None:
            found.append(known_labels(graph.target, torch.arange(len(graph.target)), task, None))
        return found + later


def _check_delay(times: Times, delay: float | str) -> None:
    times.length('label_delay', delay)
    if times.are_dates and not isinstance(delay, str) and delay < 3600:
        warn(
            f"'label_delay' is read as {delay:g} seconds, as the times are dates. Pass a "
            "'timedelta' to name the unit"
        )


def _edge_keys(
    graph: Graph, use_edge_attr: bool, attributes: list[str]
) -> dict[EdgeType | None, tuple[str, ...]]:
    """The attributes that are the features of each type of edge. With times, weights are too."""
    found = {}
    for edge_type, stores in graph.links.items():
        wanted = {
            'edge_attr': use_edge_attr if edge_type else 'edge_attr' in attributes,
            'edge_weight': graph.times is not None,
        }
        if keys := tuple(key for key in PAIR_KEYS if wanted[key] and any(key in s for s in stores)):
            found[edge_type] = keys
    return found


def _date_columns(graph: Graph, types: set[str]) -> dict[str, tuple[str, ...]]:
    """With times, a date is read as its distance from the example's time."""
    found = {}
    for name in sorted(types) if graph.times is not None else ():
        kinds = graph.of_type(name).table.parts[0].kinds
        columns = tuple(column for column, kind in kinds.items() if kind == 'date')
        if columns and graph.unit == 'seconds':
            found[name] = columns
        elif columns:
            warn(
                f'The dates {list(columns)} of {name!r} are left out, as they cannot be compared '
                "with the times. Give the times as dates to 'from_tables', or drop those columns"
            )
    return found


def _schema(graph: Graph, node_type: str, until: Tensor | None) -> Schema:
    """With times, it has no dates, nor the tokens of later rows."""
    table = graph.of_type(node_type).table.take(graph.rows_until(node_type, until))
    with naming(table.name):
        return graph.once(('schema', node_type), partial(Schema.fit, table, graph.times is None))


def _fit_nodes(
    graph: Graph, node_type: str, until: Tensor | None, settings: EncoderSettings
) -> tuple[Columns, Columns] | None:
    rows = graph.rows_until(node_type, until)
    schema = _schema(graph, node_type, until)
    if not schema.has_features or len(rows) == 0:
        return None
    times = None if graph.times is None else graph.times.nodes.get(node_type)
    table = graph.nodes[node_type].table
    return fit_columns(table, schema, rows, times, settings.scaling, settings.missing)


def _fit_edges(
    graph: Graph, store: EdgeType | None, keys: tuple[str, ...], rows: list[Tensor | None]
) -> Columns:
    table = edge_table(graph, store, keys)
    if table is None:
        raise ValueError(f'Only some of the graphs have {list(keys)} on {store or "their edges"}')
    used = torch.cat([part for part in rows if part is not None]).unique()
    return fit_columns(table, Schema.fit(table), used, None, 'auto', 'mean')[0]


def _obstacle(request: Request, attributes: list[str]) -> str | None:
    """Why no block can be made of a `Data`, on whose `attributes` a model was trained."""
    if request.table is not None:
        return "a 'NeighborTable' holds none of them"
    if 'edge_type' in attributes and not request.graph.target.has('edge_type'):
        return 'this graph lacks them'
    return next(filter(None, (flaw_of(request.graph, key) for key in attributes)), None)


def typical_block(channels: Channels, n: int) -> Block:
    """One that tells a net nothing: mean columns, no labels, and empty slots."""
    values = allocate((n, channels.rows, channels.width), torch.float)
    values[:] = torch.tensor(channels.shift).view(-1, channels.width)
    if channels.kind == 'cards':
        values = torch.nn.functional.pad(values, (0, 1))
    return Block.of(values, channels)
