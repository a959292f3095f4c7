"""The simple rules of a graph with times: an entity's last known label, and its mean one."""

import math

import numpy as np
import torch
from torch import Tensor

from ...encoding.request import Request
from ...graph.splitting import gap_of
from ...graph.times import earlier, later
from .database import Database, Rules
from .layout import find_layout
from .loops import stream_loops


def past_labels(request: Request, delay: float | str | None) -> dict[str, Tensor]:
    """The last and the mean known label of each entity that `nodes` link to. NaN is none."""
    graph, nodes, task, settings = request.graph, request.nodes, request.task, request.settings
    assert task is not None
    rules = Rules(*find_layout(graph, settings, math.inf), include_cutoff=False)
    db, loops = Database(graph, rules, None, None, 'auto'), stream_loops()
    y = task.encode(graph.target.labels(torch.arange(graph.num_nodes)))
    targets = task.targets(y).double()
    known = later(db.asked, db.times.length('label_delay', delay or gap_of(graph) or 0))

    found = {}
    for link in db.links[db.target]:
        owners = db.parents(db.target, link)[:-1]
        size = db.size(db.end(db.target, (link,)))
        ptr, rows = loops.sort_rows(np.where(task.is_known(y), owners, -1), known, size)
        own, ptr, times = owners[nodes.numpy()], np.append(ptr, 0), known[rows]  # -1 has no rows.
        first = ptr[own]
        end = loops.find_ends(times, first, ptr[own + (own >= 0)], db.asked[nodes.numpy()])
        before_last = earlier(np.append(times, 0)[end - 1])  # Labels of one time stay together.
        totals = torch.stack([targets[rows].nan_to_num(), ~targets[rows].isnan()]).cumsum(1)
        totals = torch.nn.functional.pad(totals, (0, 0, 1, 0))
        for name, start in (
            ('last', loops.find_ends(times, first, end, before_last)),
            ('mean', first),
        ):
            total, count = totals[:, end] - totals[:, start]
            whose = f' of {link}' if len(db.links[db.target]) > 1 else ''
            found[f'{name} label{whose}'] = (total / count).round(decimals=9)  # So that ties stay.
    return found
