"""Lets validation choose whether the nodes of a directed graph read both directions, or just one.

Under both, a node's slots and its second hop mix the two. That costs accuracy if only one direction
matters. The linear member tells cheaply whether one is ahead, and only then do two nets compete.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..graph import Split
from ..graph.edges import FLOWS
from .blend import LINEAR, Mix
from .model import Member, Model
from .presets import Call
from .run import Run, new_net

MIN_VALIDATED = 100  # Fewer validation labels cannot tell the flows apart.
MAX_LABELS, MAX_EDGES = 2**14, 2**23  # On larger graphs, the further runs would cost too much.
# The lead, in standard errors, that one direction needs over the other, and then over both.
LEAD_TO_TRY, LEAD_TO_WIN = 3.0, 1.0


def with_best_flow(
    call: Call, split: Split, prepare: Callable[[Call], Run], train: Callable[[Run], Run]
) -> Call:
    """Returns `call` with one direction as its flow if that beats both, and else as it is.

    Args:
        prepare: Returns the untrained run of a call on `split`.
        train: Trains a run, and returns it.
    """
    if not _is_worth_trying(call, split):
        return call
    runs = {flow: prepare(_with_flow(call, flow)) for flow in FLOWS}
    losses = {flow: _losses(run, _linear_model(run)) for flow, run in runs.items()}
    better, worse = sorted(FLOWS, key=lambda flow: float(losses[flow].mean()))
    group = runs[better].group  # Rank 0 decides, as ranks may round differently.
    if not group.from_first(lambda: _leads(losses[better], losses[worse], LEAD_TO_TRY)):
        return call

    def net_losses(run: Run) -> Tensor:
        model = train(replace(run, recipes=run.recipes[:1])).result()  # One net is enough to judge.
        assert model is not None
        return _losses(run, model)

    one_way, both_ways = net_losses(runs[better]), net_losses(prepare(call))
    wins = group.from_first(lambda: _leads(one_way, both_ways, LEAD_TO_WIN))
    return _with_flow(call, better) if wins else call


def _is_worth_trying(call: Call, split: Split) -> bool:
    """Whether the flow is left to a blend, on a directed `Data` that is small enough."""
    graph, lead = split.train.graph, call.lead
    is_open = lead.flow == 'auto' and lead.linear and lead.net != 'paper'
    is_plain = (graph.node_type, graph.time_attr) == (None, None) and None in graph.links
    has_labels = len(split.val.nodes) >= MIN_VALIDATED and len(split.train.nodes) <= MAX_LABELS
    if not (is_open and is_plain and has_labels):
        return False
    return len(graph.stored_edges(None).source) <= MAX_EDGES and graph.is_directed()


def _with_flow(call: Call, flow: str) -> Call:
    """Returns `call` with `flow` in each recipe. What the user has passed stays as it is."""
    candidates = {
        name: [replace(recipe, flow=flow) for recipe in recipes]
        for name, recipes in call.candidates.items()
    }
    return call._replace(candidates=candidates)


def _linear_model(run: Run) -> Model:
    """Returns the linear member of an untrained run, beside a net that has no weight."""
    settings = run.recipes[0].resolved(len(run.train.y))
    idle = Member(settings, new_net(run.encoder, settings, seed=0), [], 0.0)
    return Model([idle], Mix.of({LINEAR: 1.0}, run.linear), run.encoder, run.device)


def _losses(run: Run, model: Model) -> Tensor:
    """Returns the weighted loss of `model` on each of the `n` validation labels of `run`."""
    val, task = run.val, model.task
    assert val is not None
    logits = model.infer(val.grids, run.device).cpu()
    losses = task.loss(logits, val.y.cpu(), weight=run.recipes[0].class_weights(task))
    return losses if val.weight is None else losses * val.weight.cpu()


def _leads(losses: Tensor, others: Tensor, standard_errors: float) -> bool:
    """Whether `losses` lie so many `standard_errors` below the `others`, in a paired test."""
    gains = others - losses
    return bool(gains.mean() > standard_errors * gains.std() / len(gains) ** 0.5)
