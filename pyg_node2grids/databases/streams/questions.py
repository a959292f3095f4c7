"""What the graph of a `Forecast` decides for a model, and which splits suit a graph with times."""

from typing import Any

from ...encoding.request import EncoderSettings
from ...graph import Graph, Split
from ...graph.splitting import check_order
from ...tasks import Classes


def question_of(graph: Graph) -> str | None:
    """Returns the question that made the examples, if a `Forecast` did."""
    found = {store.get('forecast') for store in graph.target.stores} if graph.unit else {None}
    if len(found) > 1:
        raise ValueError("The graphs were made with different 'Forecast's")
    return found.pop()


def check_question(graph: Graph, trained: str | None) -> None:
    """Refuses a graph that asks another question than the one that a model was `trained` on."""
    if (asked := question_of(graph)) not in (None, trained):
        before = "no 'Forecast'" if trained is None else f'Forecast({trained})'
        raise ValueError(
            f'The model was trained with {before}, but this graph was made with '
            f"Forecast({asked}). Only 'at' may differ"
        )


def forecast_settings(graph: Graph, settings: EncoderSettings) -> dict[str, Any]:
    """Returns the settings under which an example of a `Forecast` cannot read its label."""
    if question_of(graph) is None:
        return {}
    if settings.include_cutoff or graph.time_attr is None:
        raise ValueError(
            "A 'Forecast' counts the rows from an example's own time on, so with "
            "'include_cutoff=True' or 'time_attr=None' an example would read its label"
        )
    return {'label_delay': settings.label_delay or graph.label_delay, 'include_cutoff': False}


def check_split(split: Split, column: int) -> None:
    """Refuses held-out nodes that are earlier than training nodes, and a quantity as classes."""
    train, graph = split.train, split.train.graph
    if graph.times is not None:
        graph.times.check()
    if split.val.graph is graph:
        check_order(graph, train.nodes, split.val.nodes, "'val_mask'")
    if graph.target.has('test_mask'):
        check_order(graph, train.nodes, graph.target.under('test_mask', column), "'test_mask'")
    is_quantity = question_of(graph) and graph.target.stores[0]['y'].is_floating_point()
    if is_quantity and isinstance(split.task, Classes):
        raise ValueError("This 'Forecast' asks for a quantity: use 'Node2GridsRegressor'")
