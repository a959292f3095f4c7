"""What a node's links up to some time come to: means over windows, and how often and how lately."""

import torch
from torch import Tensor

from .hops import History, Queries, SortedLinks
from .paths import Path, log_age
from .reader import Reader

MAX_DATES = 4  # Of one table, the columns of dates that count as events.
LATEST = (1, 4, 16)  # Windows of so many links,
SPANS = (3, 5)  # and of these of the relation's spans. The last window has all links.


class Windows:
    """Collects means over the windows of a `History`. Those of a second hop get only two."""

    def __init__(self, hop: History, spans: tuple[float, ...]) -> None:
        self.near: list[Tensor] = []
        self.far: list[Tensor] = []
        self._hop = hop
        self._sizes = [*map(hop.latest, LATEST), *(hop.within(spans[i]) for i in SPANS), hop.count]

    def add(self, values: Tensor, is_near: bool) -> None:
        if is_near:
            self.near.append(self._hop.means(values, self._sizes))
        else:
            self.far.append(self._hop.means(values, [self._sizes[1], self._sizes[-1]]))


def activity_over_time(reader: Reader, path: Path, queries: Queries, hop: History) -> Tensor:
    """How often and how lately: of the links, and of each date that their sources have."""
    relation = reader.relation(path)
    histories = [hop]
    if names := reader.state.dates.get(relation.source, ())[:MAX_DATES]:
        links = reader.indexes.around(relation, queries.nodes).links
        for dates in reader.graph.dates(relation.source, names)[links.source].t():
            dated = links.take(~dates.isnan())
            dates = dates[~dates.isnan()]
            if dated.time is not None:
                dates = dates if dated.time.is_floating_point() else dates.ceil().long()
                dated = dated._replace(time=dated.time.maximum(dates))
            histories.append(reader.history(SortedLinks(dated), queries))

    parts = []
    for history in histories:
        counts = [*map(history.within, relation.spans[:-1]), history.count]
        parts.append(torch.stack(counts, dim=1).double().log1p().half())
        sizes = [*(history.count.clamp(max=count) for count in LATEST), history.count]
        parts.append(log_age(history.ages(history.earliest(sizes)), relation))
    return torch.cat(parts, dim=1)
