"""Checks of arguments that all public entry points share, and their conversion to tensors."""

import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from numbers import Integral, Number, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_NODES = 2**31 - 1  # Neighbour tables store node ids as int32.
HETERO = (
    "The paper's grid has one type of node. For 'HeteroData', use 'GridEncoder' and 'GridNet', or "
    "an estimator, or call 'data.to_homogeneous()' first"
)
UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch stores these, and does little else.


def check_int(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Returns `value` as an `int`, if it is an integer from `low` to `high` inclusive."""
    if isinstance(value, Tensor) and value.numel() == 1:  # Users pass `y.max() + 1`.
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f'of at least {low}' if high == math.inf else f'from {low} to {high}'
        raise ValueError(f"'{name}' must be an integer {allowed} (got {value!r})")
    return int(value)


def check_float(name: str, value: object, high: float = math.inf) -> float:
    """Returns `value` as a `float`, if it is a finite number from 0 to `high` inclusive."""
    number = float(value) if isinstance(value, Real) and value is not True else math.nan
    if not (math.isfinite(number) and 0 <= number <= high):
        allowed = 'of at least 0' if high == math.inf else f'from 0 to {high}'
        raise ValueError(f"'{name}' must be a number {allowed} (got {value!r})")
    return number


def check_bool(name: str, value: object) -> bool:
    """Returns `value` as a `bool`, if it is a boolean, 0 or 1."""
    if not isinstance(value, (Integral, np.bool_)) or value not in (0, 1):
        raise ValueError(f"'{name}' must be True or False (got {value!r})")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Returns the item of `choices` that equals `value`, so a NumPy string becomes a `str`."""
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"'{name}' must be one of {choices} (got {value!r})")
    return choices[choices.index(value)]


def setting(default: Any, check: Callable[..., Any], *limits: Any, **notes: Any) -> Any:
    """Declares a field of `Checked`, whose value is `check(name, value, *limits)`.

    Args:
        notes: Further metadata of the field. `also` lists values that pass without the check, such
            as 'auto'. `is_fixed` says that fitted weights depend on the setting, and `is_shared`
            that all nets of a blend have the same value.
    """
    return field(default=default, metadata={'check': check, 'limits': limits, **notes})


@dataclass(frozen=True)
class Checked:
    """A dataclass of settings, which checks its values and converts them to built-in types."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, self.check(name, value))

    @classmethod
    def check(cls, name: str, value: Any) -> Any:
        """Returns `value` as the setting `name` stores it, or raises a `ValueError`."""
        if (declared := cls.__dataclass_fields__.get(name)) is None:
            known = sorted(cls.__dataclass_fields__)
            raise ValueError(f"Unknown setting '{name}'. The settings are {known}")
        notes = declared.metadata
        if isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) == 1:
            value = value.item()
        if (value is None or isinstance(value, str)) and value in notes.get('also', ()):
            return value
        return notes['check'](name, value, *notes['limits'])

    @classmethod
    def noted(cls, note: str) -> list[str]:
        """Returns the names of the settings that were declared with `note`, such as `is_fixed`."""
        return [entry.name for entry in fields(cls) if entry.metadata.get(note)]


@contextmanager
def naming(owner: object) -> Iterator[None]:
    """Prefixes an error's message with `owner`, the table or type that it is about, if any."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if owner is None or str(error).startswith(f'In {owner!r}'):
            raise
        raise type(error)(f'In {owner!r}: {error}') from None


def check_ids(name: str, ids: Tensor, num_nodes: int, low: int = 0) -> int:
    """Checks that `ids` lie in `range(low, num_nodes)`, and returns the largest, or -1 for none."""
    if ids.numel() == 0:
        return -1
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"'{name}' must hold integer node ids (got {ids.dtype}): use .long()")
    least, most = map(int, ids.aminmax())
    if least < low or most >= num_nodes:
        raise ValueError(
            f"'{name}' holds the node id {least if least < low else most}, "
            f'but ids must be at least 0 and less than {num_nodes}'
        )
    return most


def as_node_ids(name: str, nodes: Any, num_nodes: int, split: int = 0) -> Tensor:
    """Returns a set of nodes as int64 ids of shape `[n]`.

    `nodes` holds ids, or is a mask of shape `[N]`, or one of shape `[N, splits]` whose column
    `split` is read.
    """
    nodes = as_tensor(name, sorted(nodes) if isinstance(nodes, (set, frozenset)) else nodes)
    has_mask_shape = nodes.dim() in (1, 2) and len(nodes) == num_nodes
    # PyTorch's own indexing reads uint8 as a mask too.
    if nodes.dtype in (torch.bool, torch.uint8):
        if not has_mask_shape or (nodes.dtype == torch.uint8 and (nodes > 1).any()):
            raise ValueError(
                f"The mask '{name}' is {nodes.dtype} of shape {list(nodes.shape)}, but must have "
                f'True or False for each of {num_nodes} nodes. For ids, use .long()'
            )
        masks = nodes if nodes.dim() == 2 else nodes[:, None]
        split = check_int('split', split, 0, masks.size(1) - 1) if nodes.dim() == 2 else 0
        return masks[:, split].nonzero().view(-1)
    could_be_ids = num_nodes <= 2 and nodes.dim() == 1 and not nodes.is_floating_point()
    if has_mask_shape and num_nodes and not could_be_ids:
        values = nodes.nan_to_num(0)
        if ((values == 0) | (values == 1)).all():
            raise ValueError(
                f"'{name}' has a 0 or 1 for each node, which would be read as ids. For a mask, "
                'fill any gaps and use .bool(), or .astype(bool)'
            )
    if nodes.dim() > 1:
        raise ValueError(
            f"'{name}' must be a boolean mask or a vector of node ids "
            f'(got {nodes.dtype} of shape {list(nodes.shape)})'
        )
    check_ids(name, nodes, num_nodes)
    return nodes.reshape(-1).long()


def is_frame(value: object) -> bool:
    """Whether `value` is a pandas `DataFrame`. The test does not import pandas."""
    return hasattr(value, 'iloc') and hasattr(value, 'columns')


def is_scipy(value: object) -> bool:
    """Whether `value` is a sparse matrix or array of SciPy."""
    sparse = sys.modules.get('scipy.sparse')  # Importing it would slow every start.
    return sparse is not None and sparse.issparse(value)


def is_missing(array: np.ndarray) -> np.ndarray:
    """Returns a mask of the items of `array` that are `None`, NaN, `NaT` or `pd.NA`."""
    if pandas := sys.modules.get('pandas'):  # Without pandas there can be no `pd.NA`.
        return pandas.isna(array)
    return np.equal(array, np.array(None)) | (array != array)


def as_array(value: Any) -> np.ndarray:
    """Returns `value` as a NumPy array.

    Numbers get a numeric dtype, with NaN where one is missing. Other items stay as they are.
    """
    if is_frame(value) and not all(isinstance(t, np.dtype) for t in value.dtypes):
        return np.column_stack([as_array(column) for _, column in value.items()])
    if is_frame(value) and all(t.kind in 'biuf' for t in value.dtypes) and value.size:
        return value.to_numpy(np.result_type(*set(value.dtypes)))
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype.kind == 'U' and not isinstance(value, np.ndarray):  # NaN would become 'nan'.
        array = np.asarray(value, object)
    if array.dtype != object:
        return array
    missing = is_missing(array)
    if all(issubclass(kind, (Number, np.bool_)) for kind in set(map(type, array[~missing]))):
        array = np.array(np.where(missing, np.nan, array).tolist()).reshape(array.shape)
        return array.astype(float) if array.dtype == object else array
    return array


def native_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype nearest to `dtype` that torch can compute with."""
    if dtype.kind == 'u' and dtype.itemsize > 1:
        return np.dtype(np.int64)
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder('=')


def can_view(array: np.ndarray) -> bool:
    """Whether a tensor can share the memory of `array`, given its strides and its dtype."""
    strides_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return strides_fit and array.dtype == native_dtype(array.dtype)


def as_tensor(name: str, value: Any) -> Tensor:
    """Returns `value` as a tensor. The two may share memory, so nothing may write to the result."""
    if isinstance(value, Tensor):
        return value.long() if value.dtype in UNSIGNED else value
    array = as_array(value)
    if array.dtype.kind not in 'biuf':
        culprit = next((item for item in array.flat if not isinstance(item, Number)), array.dtype)
        raise TypeError(f"'{name}' must hold numbers (got {culprit!r:.60})")
    if not can_view(array):
        array = array.astype(native_dtype(array.dtype), order='C')
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'The given NumPy array is not writable')
        return torch.from_numpy(array)


def warn(message: str) -> None:
    """Issues a warning that points at the user's line, however deep in the package it arises."""
    frame: Any = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get('__name__', '').startswith(f'{__package__}.'):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
