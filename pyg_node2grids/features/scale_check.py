"""Tells raw features from scaled ones, so that a fitted net can refuse the raw ones."""

from typing import NamedTuple

import torch

from .matrix import Features, SparseFeatures
from .scaling import Scaler

SAMPLE_ROWS, SAMPLE_ELEMENTS = 1024, 2**20


class ScaleCheck(NamedTuple):
    """The sizes of the training features before and after scaling, to compare a later `x` with.

    Each size is a pair: the length of the mean row, and the root mean square distance of a row from
    that mean.
    """

    raw: tuple[float, float]
    scaled: tuple[float, float]

    @classmethod
    def fit(cls, x: Features, scaler: Scaler) -> 'ScaleCheck':
        """Measures the raw training features `x`, and what `scaler` makes of them."""
        sample = _sample(x)
        return cls(_lengths(sample), _lengths(scaler.to(x.device)(sample)))

    def __call__(self, x: Features) -> None:
        """Raises if `x` looks like the raw features.

        Masks, such as an explainer's, shrink rows. So `x` is refused only if it matches the raw
        size closely, or if its rows are too long.
        """
        if x.num_rows == 0 or torch._C._are_functorch_transforms_active():
            return
        # As complex numbers, the pairs are points in a plane, and `abs` is their distance.
        given, raw, scaled = (complex(*pair) for pair in (_lengths(_sample(x)), *self))
        if abs(raw - scaled) < 0.05 * abs(scaled):
            return
        ratio = abs(given - raw) / max(abs(given - scaled), 1e-30)
        is_long = min(abs(given), abs(raw)) > 1.5 * abs(scaled)
        is_masked = x.stored is not None and x.stored.requires_grad
        if ratio < 0.1 or (is_long and (ratio < 1 or is_masked)):
            raise ValueError(
                "'x' is not scaled as the net was trained. Pass the graph through 'clf.transform' "
                "first, or call 'clf.predict'"
            )


def _sample(x: Features) -> Features:
    """Returns all rows of a small `x`, and else a fixed random sample of them."""
    size = min(SAMPLE_ROWS, max(SAMPLE_ELEMENTS // x.width, 64))
    if x.num_rows <= size:
        return x.take(torch.arange(x.num_rows))
    return x.take(torch.randint(x.num_rows, (size,), generator=torch.Generator().manual_seed(0)))


@torch.no_grad()
def _lengths(x: Features) -> tuple[float, float]:
    """Returns the length of the mean row, and the root mean square distance of a row from it."""
    if isinstance(x, SparseFeatures):
        values = x.value.double()
        mean = x.col.bincount(values).double().norm() / x.num_rows
    else:
        values = x.dense().double()
        mean = values.mean(0).norm()
    return float(mean), float((values.square().sum() / x.num_rows - mean**2).clamp(min=0).sqrt())
