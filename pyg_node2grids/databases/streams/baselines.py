"""The simple rules of a graph with times: an entity's last label, and its mean one.

`report` scores them beside a model, and a model may blend them in.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...graph.splitting import gap_of
from ...graph.times import earlier, later
from .database import Database
from .history import owner_ranges
from .loops import stream_loops

SMOOTHING = 0.02  # As a member of a blend, a rule is never certain: the prior has this share.


def baseline_logits(db: Database, nodes: ndarray) -> Tensor:
    """Returns the `[n, rules, c]` logits of `past_labels`, with the prior where there is none."""
    assert db.task is not None
    prior = torch.tensor(db.task.prior).double()
    outputs = torch.stack([*past_labels(db, nodes, db.settings.label_delay).values()], dim=1)
    outputs = outputs.where(~outputs.isnan(), prior)
    return db.task.logits(outputs.lerp(prior, SMOOTHING)).float()


def past_labels(db: Database, nodes: ndarray, delay: float | str | None) -> dict[str, Tensor]:
    """Returns the last and the mean known label of each entity that `nodes` link to.

    Each baseline has the shape `[n, c]`, with NaN where the entity has no known label. A label is
    known after `delay`, or else after the gap of the graph's split.
    """
    graph, task = db.graph, db.task
    assert task is not None
    loops = stream_loops()
    y = task.encode(graph.target.labels(torch.arange(len(graph.target))))
    targets = task.targets(y).double()
    known = later(db.asked, db.times.length('label_delay', delay or gap_of(graph) or 0))

    baselines = {}
    for name, link in db.links[db.target].items():
        owners = db.parents(db.target, name)[:-1]
        labelled_owners = np.where(task.is_known(y), owners, -1)
        ptr, rows = loops.sort_rows(labelled_owners, known, db.size(link.parent))
        times = known[rows]
        first, last = owner_ranges(ptr, owners[nodes])
        end = loops.find_ends(times, first, last, db.asked[nodes])
        before_last = earlier(np.append(times, 0)[end - 1])  # Labels of one time stay together.
        starts = {'last': loops.find_ends(times, first, end, before_last), 'mean': first}
        # The prefix sums have the shape `[2, rows + 1, c]`: of the labels, and of their number.
        sums = torch.stack([targets[rows].nan_to_num(), ~targets[rows].isnan()]).cumsum(1)
        sums = torch.nn.functional.pad(sums, (0, 0, 1, 0))
        whose = f' of {name}' if len(db.links[db.target]) > 1 else ''
        for kind, start in starts.items():
            total, count = sums[:, end] - sums[:, start]
            # Rounding keeps equal means equal, which matters to a metric that ranks them.
            baselines[f'{kind} label{whose}'] = (total / count).round(decimals=9)
    return baselines
