"""The Triton form of `gather_conv`: when it applies, its gradient, and its check on first use."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .. import devices
from ..encoding import Grids
from ..features import as_features
from . import _launch
from .base import activation
from .conv import KERNEL, CardTerm, Readout, Terms, convolve

# The kernel has these activations built in.
ACTIVATION_NAMES = ('none', 'relu', 'relu6', 'leaky_relu', 'elu', 'gelu', 'silu', 'tanh')
ACTIVATIONS = {name: activation(name) for name in ACTIVATION_NAMES}
MAX_SLOTS = 256  # A tile holds a whole grid.
CHECKED_TILES = 3  # The check on first use fills this many tiles, and starts one more.
CHECKED_ROWS = 29  # The `x` of that check has this many rows.


class Launch(NamedTuple):
    """The arguments of `_launch.forward`."""

    x: Tensor
    centers: Tensor
    slots: Tensor
    fusion: Tensor | None
    keep: Tensor | None
    weight: Tensor
    bias: Tensor
    cards: Tensor | None
    cards_weight: Tensor | None
    gain: Tensor
    seed: Tensor | None
    act: str
    p: float
    pool: bool
    dtype: torch.dtype
    precision: str


LEARNED = ('weight', 'bias', 'gain', 'cards_weight')  # `_launch.backward` has this order.
NUM_TENSORS = Launch._fields.index('act')


def try_gather_conv(
    grids: Grids, weight: Tensor, bias: Tensor, readout: Readout | None, cards: Terms
) -> Tensor | None:
    """Returns the result of `gather_conv` from the kernel, or `None` if the plain form must run."""
    x = grids.x.stored
    k = grids.shape[1]
    fixed = [x, *(part.values for part in cards)]  # The kernel gives them no gradient.
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in fixed)
    if x is None or needs_grad or k > MAX_SLOTS:
        return None

    # A readout whose activation the kernel lacks runs after it, in plain torch.
    act = None if readout is None else _name_of(readout)
    if readout is not None and act is not None:
        inside, after = readout, None
    else:
        ones = weight.new_ones(1, 1, k - weight.size(2) + 1)
        act = 'none'
        inside = Readout(ACTIVATIONS['none'], 0.0, ones, False)
        after = readout
    seed = None
    if inside.dropout > 0:  # The seed is a tensor, so that a CUDA graph draws it anew.
        seed = torch.randint(2**31, (1,), generator=grids.generator, device=x.device)
    dtype = weight.dtype
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    joined_cards: list[Tensor | None] = [None, None]  # These are the values and their weight.
    if cards:
        joined_cards = [torch.cat(parts, dim=-1) for parts in zip(*cards, strict=True)]
    inputs = x, grids.centers, grids.slots, grids.fusion, grids.keep
    layer = weight, bias.view(-1, len(weight)), *joined_cards, inside.gain, seed
    tensors = [None if t is None else t.contiguous() for t in (*inputs, *layer)]
    call = Launch._make((*tensors, act, inside.dropout, inside.pool, dtype, _precision()))

    with torch.cuda.device_of(x):
        if not _is_sound(call):
            return None
        try:
            out = _launch.forward(*call)
        except Exception as error:  # Compilers and drivers raise many kinds.
            devices.give_up(KERNEL, x.device, error)
            return None
    return out if after is None else after(out, grids.generator)


def _name_of(readout: Readout) -> str | None:
    """Returns the kernel's name for the activation of `readout`, or `None` if it lacks that."""
    return next((name for name, known in ACTIVATIONS.items() if readout.acts_as(known)), None)


def _precision() -> str:
    """Returns the precision in which torch's own convolution would take float32 products."""
    cudnn: Any = torch.backends.cudnn
    allowed = cudnn.conv.fp32_precision == 'tf32' if hasattr(cudnn, 'conv') else cudnn.allow_tf32
    return 'tf32' if allowed else 'ieee'


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:NUM_TENSORS])
    ctx.options = inputs[NUM_TENSORS:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the gradient of each argument of `_launch.forward`, or `None` where it has none."""
    out, *tensors = ctx.saved_tensors
    call = Launch._make((*tensors, *ctx.options))
    if torch.is_grad_enabled():  # The gradient will be differentiated, which a kernel cannot be.
        learned = _learned(call)
        grads = torch.autograd.grad(twin(call), list(learned.values()), grad, create_graph=True)
        by_name = dict(zip(learned, grads, strict=True))
    else:
        options = call.act, call.p, call.pool, call.precision
        with devices.blaming(KERNEL, grad.device):
            computed = _launch.backward(grad.contiguous(), out, *tensors, *options)
        by_name = dict(zip(LEARNED, computed, strict=False))
    return tuple(by_name.get(name) for name in Launch._fields)


_launch.forward.register_autograd(_backward, setup_context=_save)


def _learned(call: Launch) -> dict[str, Tensor]:
    """Returns the tensors of `call` that need a gradient, by their names."""
    tensors = {name: getattr(call, name) for name in LEARNED}
    return {name: t for name, t in tensors.items() if t is not None and t.requires_grad}


def twin(call: Launch) -> Tensor:
    """Computes `call` in plain torch and float64. Only the dropout mask comes from the kernel."""
    x = as_features(call.x[:, : call.weight.size(1)])
    grids = Grids(x, call.centers, call.slots, call.fusion, call.keep).compact(False)
    grid = grids.over(grids.x.map_values(Tensor.double)).dense()
    cards = []
    if call.cards is not None and call.cards_weight is not None:
        cards = [CardTerm(call.cards, call.cards_weight.double())]
    h = ACTIVATIONS[call.act](convolve(grid, call.weight.double(), call.bias.double(), cards))
    if call.seed is not None:
        h = h * kept(call) * (1 / (1 - call.p) if call.p < 1 else 0)
    return Readout(ACTIVATIONS['none'], 0.0, call.gain.double(), call.pool)(h)


@torch.no_grad()
def kept(call: Launch) -> Tensor:
    """Returns the dropout mask of `call`, by running it with every value before dropout at one."""
    ones = call._replace(
        weight=torch.zeros_like(call.weight),
        bias=torch.ones_like(call.bias),
        cards=None,
        cards_weight=None,
        gain=torch.ones_like(call.gain[:1, :1]),
        act='none',
        pool=False,
    )
    return _launch.forward(*ones) != 0


@torch.compiler.disable
def _is_sound(call: Launch) -> bool:
    """Returns whether the kernel agrees with its twin on calls of this shape.

    Each shape is checked once. Its gradient is compiled and checked only when one is needed.
    """
    learns = torch.is_grad_enabled() and len(_learned(call)) > 0
    shapes = tuple(
        (value.dtype, value.shape[1:], len(value) == 1) if isinstance(value, Tensor) else value
        for value in call
    )
    case = len(call.weight), learns, shapes
    return devices.works(KERNEL, call.x.device, lambda: _check(call, learns), case)


@torch.inference_mode(False)
@torch.enable_grad()
def _check(like: Launch, with_gradient: bool) -> None:
    """Raises an error if the kernel and its twin differ on a small version of the call `like`."""
    call = _small_call(like)
    with devices.autocast(call.x.device, torch.float32):
        results = [_launch.forward(*call), twin(call)]
        devices.check_agreement('The output', results[0].detach(), results[1].detach(), 0.02)
        if with_gradient:
            grad = results[0].detach().flip(0).cos()
            learned = _learned(call)
            inputs = list(learned.values())
            grads = [torch.autograd.grad(t, inputs, grad.to(t.dtype)) for t in results]
            for name, got, expected in zip(learned, *grads, strict=True):
                devices.check_agreement(f"The gradient of '{name}'", got, expected, 0.05)
    if call.seed is not None:
        mask = kept(call)
        if abs(1 - call.p - float(mask.double().mean())) > 3 / math.sqrt(mask.numel()):
            raise ArithmeticError(f'Dropout keeps the wrong share at a rate of {call.p}')


def _small_call(like: Launch) -> Launch:
    """Returns a call with a few random grids in the shapes of `like`.

    Their sums are exact in any type, and never lie at a kink of the activation.
    """
    generator = torch.Generator().manual_seed(0)
    unit = 2.0 ** -math.ceil(math.log2(like.weight[0].numel()) / 2)

    def draw(
        name: str, rows: int | None, low: int, high: int, step: float, shift: float = 0
    ) -> Any:
        """Returns random multiples of `step`, plus `shift`, in place of the tensor `name`."""
        if (t := getattr(like, name)) is None:
            return None
        shape = (len(t) if rows is None or len(t) == 1 else rows, *t.shape[1:])
        values = torch.randint(low, high + 1, shape, generator=generator, device='cpu')
        return (values * step + shift).to(t.device, t.dtype).requires_grad_(name in LEARNED)

    padded = triton.next_power_of_2(like.gain.size(2))
    n = CHECKED_TILES * max(_launch.TILE_ROWS // padded, 1) + 1
    last = min(CHECKED_ROWS, len(like.x)) - 1
    return like._replace(
        x=draw('x', CHECKED_ROWS, -1, 1, 1),
        centers=draw('centers', n, 0, last, 1),
        slots=draw('slots', n, -1, last, 1),
        fusion=draw('fusion', n, 1, 3, 0.25),
        keep=draw('keep', n, 1, 2, 1),
        weight=draw('weight', None, -1, 1, unit),
        bias=draw('bias', n, -1, 1, unit, unit / 8),
        cards=draw('cards', n, 0, 1, 1),
        cards_weight=draw('cards_weight', None, -1, 1, unit),
        gain=draw('gain', n, 1, 4, 0.5),
        seed=draw('seed', None, 1, 2**20, 1),
    )
