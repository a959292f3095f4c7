"""Learns a `TypedState`, from nothing that is later than the last training example."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ...checks import warn
from ...features.scaling import Scaler
from ...features.schema import kinds_of
from ...graph.graph import Inputs
from ...graph.relations import PAIR_KEYS, Relation, plain_relations, typed_relations
from ...graph.stores import edge_store, is_of_tables
from ...graph.times import TIME_KEYS
from ...graph.typed_graph import TypedGraph
from ..columns import ColumnTransform
from ..inputs import InputSteps
from . import identities
from .columns import Columns, fit_columns
from .indexes import Indexes
from .paths import choose_paths, is_table_of_examples, measure
from .reading import Reading
from .state import TypedState

if TYPE_CHECKING:
    from ..state import Options


def fit_typed(
    indexes: Indexes, reading: Reading, options: 'Options', training: Tensor, may_tie: bool
) -> tuple[TypedState, Inputs, ColumnTransform]:
    """The state, and how the nodes to predict read their own features at full width.

    Args:
        training: The training nodes.
        may_tie: Whether the model may know nodes of this graph by their identity.
    """
    graph = indexes.graph
    until = None
    if graph.times is not None:
        until = graph.times.examples[training].max()
        if options.label_delay is not None:
            _check_delay(graph, options.label_delay)

    relations = _relations(graph, reading, options)
    edge_keys = _edge_keys(graph, reading, options, relations)
    indexes.stores_with_features = set(edge_keys)
    relations = [measure(each, indexes.whole(each), until) for each in relations]

    dates = _date_columns(graph, {graph.target, *(relation.source for relation in relations)})
    inputs = _inputs(graph, graph.target, graph.rows_until(graph.target, until))
    has_features = inputs.has_features or graph.target in dates
    has_examples = is_table_of_examples(graph, relations, has_features, training)
    paths = choose_paths(relations, graph.target, until is not None, has_examples)
    used = [relations[i] for i in sorted({i for path in paths for i in path})]
    types = list(dict.fromkeys([graph.target, *(relation.source for relation in used)]))

    nodes = {}
    own = ColumnTransform(InputSteps(), Scaler())
    for name in types:
        if (fitted := _fit_nodes(graph, name, until, options)) is None:
            continue
        nodes[name] = fitted[0]
        if name == graph.target:
            own = ColumnTransform(fitted[0].steps, fitted[1])

    edges = {}
    for store in dict.fromkeys(relation.store for relation in used if relation.store in edge_keys):
        along = [indexes.whole(relation).links for relation in used if relation.store == store]
        rows = [links.until(until).edge for links in along]
        edges[store] = _fit_edges(graph, store, edge_keys[store], rows)

    state = TypedState(
        graph.graph.node_type,
        reading.time_attr,
        options.label_delay,
        reading.is_alone,
        tuple(relations),
        paths,
        has_examples,
        nodes=nodes,
        dates={name: columns for name, columns in dates.items() if name in types},
        edges=edges,
        edge_keys={store: edge_keys[store] for store in edges},
    )
    if graph.times is not None:
        state = replace(state, timed=graph.times.owners, are_dates=graph.times.are_dates)
        state = replace(state, has_input_time=graph.graph.has('input_time'))
    if 'node_type' in reading.attributes:
        values = graph.node_types()
        assert values is not None
        present = values[graph.rows_until(graph.target, until)].unique()
        state = replace(state, node_types=tuple(present[: identities.MAX_CATEGORIES].tolist()))
    if may_tie and graph.is_hetero and len(graph.wholes) == 1:
        state = _with_identities(state, graph, types, used, until)
    return state, inputs, own


def _check_delay(graph: TypedGraph, delay: float | str) -> None:
    assert graph.times is not None
    graph.times.length('label_delay', delay)
    if graph.times.are_dates and not isinstance(delay, str) and delay < 3600:
        warn(
            f"'label_delay' is read as {delay:g} seconds, as the times are dates. Pass a "
            "'timedelta' to name the unit"
        )


def _relations(graph: TypedGraph, reading: Reading, options: 'Options') -> list[Relation]:
    if graph.is_hetero:
        return typed_relations(graph.wholes, (*TIME_KEYS, reading.time_attr or 'time'))
    return plain_relations(graph.wholes, options.flow, 'edge_type' in reading.attributes)


def _edge_keys(
    graph: TypedGraph, reading: Reading, options: 'Options', relations: list[Relation]
) -> dict[EdgeType | None, tuple[str, ...]]:
    """The attributes that are the features of each type of edge. With times, weights are too."""
    wanted = {
        'edge_attr': options.use_edge_attr
        if graph.is_hetero
        else 'edge_attr' in reading.attributes,
        'edge_weight': graph.times is not None,
    }
    found = {}
    for store in dict.fromkeys(relation.store for relation in relations):
        stores = [edge_store(data, store) for data in graph.wholes]
        if keys := tuple(key for key in PAIR_KEYS if wanted[key] and any(key in s for s in stores)):
            found[store] = keys
    return found


def _date_columns(graph: TypedGraph, types: set[str]) -> dict[str, tuple[str, ...]]:
    """With times, a date is read as its distance from the example's time."""
    found = {}
    for name in sorted(types) if graph.times is not None else ():
        view = graph.views(name)[0]
        columns = tuple(column for column, kind in kinds_of(view).items() if kind == 'date')
        if columns and is_of_tables(graph.wholes[0]) and graph.times and graph.times.are_dates:
            found[name] = columns
        elif columns:
            warn(
                f'The dates {list(columns)} of {name!r} are left out, as they cannot be compared '
                "with the times. Give the times as dates to 'from_tables', or drop those columns"
            )
    return found


def _inputs(graph: TypedGraph, node_type: str, rows: Tensor) -> Inputs:
    """The features of a type. With times, they have no dates, nor tokens of later rows."""
    table = graph.table(node_type)
    schema = table.inputs.schema
    if graph.times is None or schema is None:
        return table.inputs
    kinds = kinds_of(table.parts[0])
    schema = schema.without([column for column, kind in kinds.items() if kind == 'date'])
    schema = schema.with_tokens_of(table.tables, rows)
    return Inputs(len(schema.names), schema)


def _fit_nodes(
    graph: TypedGraph, node_type: str, until: Tensor | None, options: 'Options'
) -> tuple[Columns, Scaler] | None:
    rows = graph.rows_until(node_type, until)
    inputs = _inputs(graph, node_type, rows)
    if not inputs.has_features or len(rows) == 0:
        return None
    times = None if graph.times is None else graph.times.nodes.get(node_type)
    table = graph.table(node_type, inputs)
    with graph.naming(node_type):
        return fit_columns(table, rows, times, options.scaling, options.missing)


def _fit_edges(
    graph: TypedGraph, store: EdgeType | None, keys: tuple[str, ...], rows: list[Tensor | None]
) -> Columns:
    table = graph.edge_table(store, keys)
    if table is None:
        raise ValueError(f'Only some of the graphs have {list(keys)} on {store or "their edges"}')
    used = torch.cat([part for part in rows if part is not None]).unique()
    with graph.naming(store or keys[0]):
        return fit_columns(table, used, None, 'auto', 'mean')[0]


def _with_identities(
    state: TypedState,
    graph: TypedGraph,
    types: list[str],
    used: list[Relation],
    until: Tensor | None,
) -> TypedState:
    found = {}
    known_links = None
    if not state.nodes and used and until is None and graph.origin is None:
        found = identities.structural_vectors(graph, [r for r in state.relations if r.most_links])
        known_links = identities.sample_links(graph, state.relations[state.paths[0][0]])
    for name in (name for name in types if name not in state.nodes):
        if (few := identities.categories(graph, name, graph.rows_until(name, until))) is not None:
            found[name] = few
    found = {name: found[name] for name in types if name in found}
    return replace(state, identities=found, known_links=known_links)
