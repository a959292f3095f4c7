"""Records what became of each column, and shows that as `describe_tables`."""

from typing import TYPE_CHECKING, NamedTuple

from torch_geometric.data import Data, HeteroData

from ..features.schema import LEFT_OUT
from ..graph.graph import check_graph, read_about
from .kinds import ParsedColumn

if TYPE_CHECKING:
    from pandas import DataFrame


class Role(NamedTuple):
    """A role is one row of `describe_tables`, which explains the fields."""

    table: str
    column: str
    kind: str
    role: str
    why: str = ''
    orphans: int = 0

    @classmethod
    def of(cls, table: str, column: ParsedColumn) -> 'Role':
        """Returns the role of a column that is a feature, unless it is left out."""
        role = LEFT_OUT if column.note == LEFT_OUT else 'feature'
        return cls(table, column.name, column.kind, role, column.why)


def describe_tables(data: Data | HeteroData) -> 'DataFrame':
    r"""Says what :func:`from_tables` or :func:`from_pandas` has made of each column, and why.

    Returns:
        A row for each column, with its :obj:`table`, its name in :obj:`column`, its :obj:`kind`,
        and its :obj:`role`: :obj:`'key'`, :obj:`'link'`, :obj:`'time'`, :obj:`'label'`,
        :obj:`'feature'` or :obj:`'left out'`. :obj:`why` gives the reason, and :obj:`orphans`
        counts a link's keys without a parent.

    Example:
        >>> import pandas as pd
        >>> from pyg_node2grids import describe_tables, from_tables
        >>> users = pd.DataFrame({'age': [30, 40], 'photo': [b'GIF89a', None]})
        >>> describe_tables(from_tables({'users': users}, {}))[['column', 'kind', 'role']]
          column    kind      role
        0    age  number   feature
        1  photo   other  left out
    """
    about = read_about(check_graph(data, typed=True))
    if 'column_roles' not in about:
        raise ValueError(
            "The graph has no description. Make it with 'from_tables' or 'from_pandas'"
        )
    return about['column_roles'].to_frame(index=False)
