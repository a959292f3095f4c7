"""Keeps a model to the question of the `Forecast` that it was trained with."""

from ...graph import Graph


def question_of(graph: Graph) -> str | None:
    """Returns the question that made the examples, if a `Forecast` did."""
    questions = {store.get('forecast') for store in graph.target.stores} if graph.unit else {None}
    if len(questions) > 1:
        raise ValueError("The graphs were made with different 'Forecast's")
    return questions.pop()


def check_question(graph: Graph, trained: str | None) -> None:
    """Refuses a graph that asks another question than the one that a model was `trained` on."""
    asked = question_of(graph)
    if asked is not None and _plain(asked) != _plain(trained or ''):
        before = "no 'Forecast'" if trained is None else f'Forecast({trained})'
        raise ValueError(
            f'The model was trained with {before}, but this graph was made with '
            f"Forecast({asked}). Only 'at' may differ"
        )


def _plain(question: str) -> str:
    """Returns `question` with booleans as numbers, which is how SQLite gives them."""
    return question.replace("'False'", "'0'").replace("'True'", "'1'")
