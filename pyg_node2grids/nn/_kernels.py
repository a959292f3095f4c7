"""The Triton kernels of `gather_conv`. `_triton.twin` is the same layer in plain torch.

A tile has `ROWS` rows, which are `ROWS // PP` grids, each with its `length` positions padded to
`PP`. A tile reads `BF` features for `BC` channels at a time. There are `T` taps and `G` groups. `x`
stores `stride` columns, of which `width` are features, and the cards have `extra` channels.
`OWN_FUSION`, `OWN_BIAS` and `OWN_GAIN` say that each grid has its own row of that tensor.

Upper-case arguments are fixed at compile time, and so is whether a pointer is `None`. Widths are
not, so that graphs with other features or classes share one compiled kernel.
"""

import triton
import triton.language as tl


@triton.jit
def _fused_rows(
    x: tl.tensor,
    centers: tl.tensor,
    slots: tl.tensor,
    fusion: tl.tensor,
    keep: tl.tensor,
    grid: tl.tensor,
    n: tl.tensor,
    tap: tl.tensor,
    cols: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    length: tl.tensor,
    PP: tl.constexpr,
    OWN_FUSION: tl.constexpr,
) -> tl.tensor:
    """Returns the slots under one tap, fused with their centres as in Eq. 1 of the paper.

    The result is float32, of shape `[len(grid) * PP, len(cols)]`.
    """
    position, exists, stored = tl.arange(0, PP)[None, :], grid < n, cols < stride
    live = exists[:, None] & (position < length)
    node = tl.load(slots + grid[:, None] * k + position + tap, live, -1).to(tl.int64)
    filled = node >= 0
    at = x + node[:, :, None] * stride + cols[None, None, :]
    rows = tl.load(at, filled[:, :, None] & stored[None, None, :], 0.0).to(tl.float32)
    if keep is not None:
        rows *= tl.load(keep + grid[:, None] * (k + 1) + position + tap + 1, live, 0.0)[:, :, None]
    if fusion is not None:
        if OWN_FUSION:
            theta = tl.load(fusion + 2 * grid, exists, 0.0)[:, None]
            share = tl.where(filled, theta, tl.load(fusion + 2 * grid + 1, exists, 0.0)[:, None])
            rows *= (1 - theta)[:, :, None]
        else:
            share = tl.where(filled, tl.load(fusion), tl.load(fusion + 1))
            rows *= 1 - tl.load(fusion)
        if keep is not None:
            share *= tl.load(keep + grid * (k + 1), exists, 0.0)[:, None]
        center = tl.load(centers + grid, exists, 0).to(tl.int64)
        where = x + center[:, None] * stride + cols[None, :]
        center_row = tl.load(where, exists[:, None] & stored[None, :], 0.0).to(tl.float32)
        rows += share[:, :, None] * center_row[:, None, :]
    return tl.reshape(rows, (grid.shape[0] * PP, cols.shape[0]))


@triton.jit
def _activate(z: tl.tensor, ACT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation and its slope at `z`."""
    if ACT == 'relu':
        h, slope = tl.where(z < 0, 0.0, z), tl.where(z > 0, 1.0, 0.0)  # NaN stays NaN.
    elif ACT == 'relu6':
        h = tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))
        slope = tl.where((z > 0) & (z < 6), 1.0, 0.0)
    elif ACT == 'leaky_relu':
        slope = tl.where(z > 0, 1.0, 0.01)
        h = z * slope
    elif ACT == 'elu':
        slope = tl.exp(tl.where(z > 0, 0.0, z))
        h = tl.where(z > 0, z, slope - 1)
    elif ACT == 'gelu':
        below = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        h, slope = z * below, below + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif ACT == 'silu':
        gate = tl.sigmoid(z)
        h, slope = z * gate, gate * (1 + z * (1 - gate))
    elif ACT == 'tanh':
        h = 2 * tl.sigmoid(2 * z) - 1
        slope = 1 - h * h
    else:
        h, slope = z, tl.full(z.shape, 1.0, tl.float32)
    return h, slope


@triton.jit
def _is_kept(
    seed: tl.tensor, row: tl.tensor, channel: tl.tensor, dropped: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    """Returns the dropout mask, from a 16-bit hash of each element's place.

    Triton's own generator, Philox, would cost more than the convolution.
    """
    z = (row * channels).to(tl.uint32)[:, None] + channel.to(tl.uint32)[None, :]
    z = z * 0x9E3779B1 + tl.load(seed).to(tl.uint32)
    z = (z ^ (z >> 16)) * 0x7FEB352D
    z = (z ^ (z >> 15)) * 0x846CA68B
    return (z >> 16).to(tl.int32) >= dropped


@triton.jit(do_not_specialize=['n', 'dropped'])
def convolve(
    x: tl.tensor,
    centers: tl.tensor,
    slots: tl.tensor,
    fusion: tl.tensor,
    keep: tl.tensor,
    weight: tl.tensor,  # [T, width, channels], in the type of the products.
    bias: tl.tensor,
    cards: tl.tensor,
    cards_weight: tl.tensor,  # [extra, channels]
    gain: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    gain_grad: tl.tensor,  # [blocks of channels, n, G, length]
    n: tl.tensor,
    dropped: tl.tensor,
    boost: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    T: tl.constexpr,
    channels: tl.tensor,
    G: tl.constexpr,
    extra: tl.tensor,
    ACT: tl.constexpr,
    POOL: tl.constexpr,
    OWN_FUSION: tl.constexpr,
    OWN_BIAS: tl.constexpr,
    OWN_GAIN: tl.constexpr,
    PRECISION: tl.constexpr,
    PP: tl.constexpr,
    ROWS: tl.constexpr,
    BF: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Writes the whole layer's result to `out`.

    Given `grad`, the kernel instead writes the gradient before the activation to `out`, and the
    gradient of the gain to `gain_grad`.
    """
    length = k - T + 1
    GRIDS: tl.constexpr = ROWS // PP
    first = tl.program_id(0).to(tl.int64) * GRIDS
    grids, channel = first + tl.arange(0, GRIDS), tl.program_id(1) * BC + tl.arange(0, BC)
    grid, position = first + tl.arange(0, ROWS) // PP, tl.arange(0, ROWS) % PP
    row, live, wanted = (
        grid * length + position,
        (grid < n) & (position < length),
        (channel < channels)[None, :],
    )
    dtype: tl.constexpr = weight.dtype.element_ty

    z = tl.zeros((ROWS, BC), tl.float32)
    PAIR: tl.constexpr = 2 - T % 2  # Paired taps share the centre's load. More would overflow.
    for turn in range((width + BF - 1) // BF * (T // PAIR)):
        cols = turn // (T // PAIR) * BF + tl.arange(0, BF)
        for i in tl.static_range(PAIR):
            tap = turn % (T // PAIR) * PAIR + i
            rows = _fused_rows(
                x, centers, slots, fusion, keep, grids, n, tap, cols,
                stride, k, length, PP, OWN_FUSION,
            )  # fmt: skip
            at = weight + (tap * width + cols.to(tl.int64))[:, None] * channels + channel[None, :]
            taps = tl.load(at, (cols < width)[:, None] & wanted, 0.0)
            z = tl.dot(rows.to(dtype), taps, z, input_precision=PRECISION)
    if cards is not None:
        for start in range(0, extra, 16):
            column = start + tl.arange(0, 16)
            on_card = column < extra
            values = tl.load(
                cards + row[:, None] * extra + column[None, :], live[:, None] & on_card, 0.0
            )
            where = cards_weight + column[:, None] * channels + channel[None, :]
            factors = tl.load(where, on_card[:, None] & wanted, 0.0)
            z = tl.dot(values.to(dtype), factors, z, input_precision=PRECISION)
    if OWN_BIAS:
        z += tl.load(
            bias + grid[:, None] * channels + channel[None, :], live[:, None] & wanted, 0.0
        )
    else:
        z += tl.load(bias + channel[None, :], wanted, 0.0)

    h, slope = _activate(z, ACT)
    if seed is not None:
        noise = tl.where(_is_kept(seed, row, channel, dropped, channels), boost, 0.0)
        h, slope = h * noise, slope * noise

    offset, inside = row[:, None] * channels + channel[None, :], live[:, None] & wanted
    h_grad = tl.zeros((ROWS, BC), tl.float32)
    for group in tl.static_range(G):
        gains = gain + group * length + position
        if OWN_GAIN:
            gains += grid * (G * length)
        factor = tl.load(gains, live, 0.0).to(tl.float32)[:, None]
        if grad is not None:
            source = (grid * G + group)[:, None] * channels + channel[None, :] if POOL else offset
            incoming = tl.load(grad + source, inside, 0.0).to(tl.float32)
            h_grad += incoming * factor
            place = ((tl.program_id(1).to(tl.int64) * n + grid) * G + group) * length + position
            tl.store(gain_grad + place, tl.sum(incoming * h, 1), live)
        elif POOL:
            pooled = tl.sum(tl.reshape(h * factor, (GRIDS, PP, BC)), 1)
            target = out + (grids * G + group)[:, None] * channels + channel[None, :]
            tl.store(target, pooled.to(dtype), (grids < n)[:, None] & wanted)
        else:
            tl.store(out + offset, (h * factor).to(dtype), inside)
    if grad is not None:
        tl.store(out + offset, (h_grad * slope).to(dtype), inside)


@triton.jit(do_not_specialize=['n'])
def weight_gradient(
    x: tl.tensor,
    centers: tl.tensor,
    slots: tl.tensor,
    fusion: tl.tensor,
    keep: tl.tensor,
    grad: tl.tensor,  # [n, length, channels], in the type of the products.
    out: tl.tensor,
    gain: tl.tensor,
    weight_grad: tl.tensor,  # [shares, T, width, channels]
    bias_grad: tl.tensor,  # [shares, channels]
    gain_grad: tl.tensor,  # [shares, blocks of channels, length]
    n: tl.tensor,
    boost: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    T: tl.constexpr,
    channels: tl.tensor,
    OWN_FUSION: tl.constexpr,
    PRECISION: tl.constexpr,
    PP: tl.constexpr,
    ROWS: tl.constexpr,
    BF: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Writes one partial sum of the weight's gradient for each share of the grids.

    Each program sums its own share, with no atomics, so that the result is deterministic. `grad` is
    the gradient before the activation. Given `out`, it is instead the gradient of the output of a
    ReLU layer, whose zeros show both what was inactive and what was dropped. The kernel then also
    writes `bias_grad` and `gain_grad`.
    """
    length = k - T + 1
    GRIDS: tl.constexpr = ROWS // PP
    tap, cols = tl.program_id(0) % T, tl.program_id(0) // T * BF + tl.arange(0, BF)
    share, channel = tl.program_id(1).to(tl.int64), tl.program_id(2) * BC + tl.arange(0, BC)
    position, wanted = tl.arange(0, ROWS) % PP, (channel < channels)[None, :]
    dtype: tl.constexpr = grad.dtype.element_ty
    if out is not None:
        factor = tl.load(gain + position, position < length, 0.0).to(tl.float32)

    total = tl.zeros((BF, BC), tl.float32)
    bias_total, gain_total = tl.zeros((ROWS, BC), tl.float32), tl.zeros((ROWS,), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(n, GRIDS), tl.num_programs(1)):
        first = tl.cast(tile, tl.int64) * GRIDS
        grid = first + tl.arange(0, ROWS) // PP
        offset = (grid * length + position)[:, None] * channels + channel[None, :]
        inside = ((grid < n) & (position < length))[:, None] & wanted
        z_grad = tl.load(grad + offset, inside, 0.0)
        if out is not None:
            h, incoming = tl.load(out + offset, inside, 0.0).to(tl.float32), z_grad.to(tl.float32)
            gain_total += tl.sum(incoming * h, 1)
            active = tl.where(h != 0, incoming * (factor * boost)[:, None], 0.0)
            bias_total += active
            z_grad = active.to(dtype)
        grids = first + tl.arange(0, GRIDS)
        rows = _fused_rows(
            x, centers, slots, fusion, keep, grids, n, tap, cols, stride, k, length, PP, OWN_FUSION
        )
        total = tl.dot(tl.trans(rows.to(dtype)), z_grad, total, input_precision=PRECISION)

    at = weight_grad + ((share * T + tap) * width + cols)[:, None] * channels + channel[None, :]
    tl.store(at, total, (cols < width)[:, None] & wanted)
    if out is not None:  # noqa: SIM102 (only the outer test is made at compile time)
        if tl.program_id(0) == 0:
            tl.store(
                bias_grad + share * channels + channel, tl.sum(bias_total, 0), channel < channels
            )
            gain_total = tl.where(factor == 0, 0.0, gain_total / tl.where(factor == 0, 1.0, factor))
            block, spots = share * tl.num_programs(2) + tl.program_id(2), tl.arange(0, PP)
            by_position = tl.sum(tl.reshape(gain_total, (GRIDS, PP)), 0)
            tl.store(gain_grad + block * length + spots, by_position, spots < length)
