"""Backpropagation through a ReLU network and the optimiser's step, as one Triton program for each member.

A program takes its member through many steps. Weights, moments and activations lie in global memory, where the
GPU's caches hold them, and only a tile at a time is in registers.

The compiler decides which thread handles which element, so one rule prevents races: between two barriers, an address
that is stored to is not otherwise loaded or stored. No program touches what another stores. The tests check both.

Each phase of a step is a function that is not inlined. Otherwise the compiler computes the addresses of all phases
before the first step, and runs out of registers. Such functions take only scalars.

Names in capitals are constants of a compilation. Loops whose bounds are known only at run time use `while`, because
Triton 3.6's interpreter cannot run such a `for` under NumPy 2.4.
"""

import triton
import triton.language as tl

from fa_torch.training.engines.triton import plan
from fa_torch.training.optimizers import Hyperparameters

ROWS = tl.constexpr(plan.ROWS)
_DEPTH = tl.constexpr(16)  # Terms of a sum in one `tl.dot`. This is the least that it accepts.
_COUNTED = tl.constexpr(512)  # Row numbers that are counted together.
_N_HYPERPARAMETERS = tl.constexpr(len(Hyperparameters._fields))
_L1, _L2, _WEIGHT_DECAY, _MOMENTUM, _BETA2, _EPS, _CLIP_NORM = (
    tl.constexpr(Hyperparameters._fields.index(name))
    for name in ("l1", "l2", "weight_decay", "momentum", "beta2", "eps", "clip_norm")
)
# More stages would start loads ahead of the barriers. Unless told maxnreg, the assembler spills to fit more programs.
OPTIONS = {"num_warps": 4, "num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}


@triton.jit
def _load_tile(row_starts, has_row, columns, WIDTH: tl.constexpr):
    """Of a matrix with a pointer to each row. Beyond its edges the tile is zero."""
    return tl.load(row_starts[:, None] + columns[None, :], has_row[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def _runtime_bound(bound, count):
    """`bound` as a run-time value (count > 0). A constant bound makes the assembler unroll and spill registers."""
    return bound * tl.minimum(count, 1)


@triton.jit
def _table_rows(table, rows, count, width):
    """A pointer to each of a tile's rows, and whether the batch has that row."""
    has_row = tl.arange(0, ROWS) < count
    return table + tl.load(rows + tl.arange(0, ROWS), has_row, other=0).to(tl.int64) * width, has_row


@triton.jit
def _layer_inputs(x, rows, count, activations, LAYER: tl.constexpr):
    if LAYER.input_at < 0:
        inputs, has_row = _table_rows(x, rows, count, LAYER.n_in)
    else:
        inputs, has_row = activations + LAYER.input_at + tl.arange(0, ROWS) * LAYER.n_in, tl.arange(0, ROWS) < count
    return inputs, has_row


@triton.jit(noinline=True)
def _forward(weights, x, rows, count, activations, LAYER: tl.constexpr, PLAN: tl.constexpr):
    """h <- relu(W h + b), for the first `count` of a tile's row numbers."""
    N_IN: tl.constexpr = LAYER.n_in
    N_OUT: tl.constexpr = LAYER.n_out
    TILE: tl.constexpr = LAYER.out_tile
    inputs, has_row = _layer_inputs(x, rows, count, activations, LAYER)
    outputs = activations + LAYER.output_at + tl.arange(0, ROWS) * N_OUT
    for first_unit in range(0, N_OUT, TILE):
        units = first_unit + tl.arange(0, TILE)
        total = tl.zeros((ROWS, TILE), weights.dtype.element_ty)
        first = 0
        while first < _runtime_bound(N_IN, count):
            columns = first + tl.arange(0, _DEPTH)
            h = _load_tile(inputs, has_row, columns, N_IN)
            w = _load_tile(weights + LAYER.weight_at + units * N_IN, units < N_OUT, columns, N_IN)
            total = tl.dot(h, tl.trans(w), total, input_precision=PLAN.precision, out_dtype=total.dtype)
            first += _DEPTH
        if LAYER.bias_at >= 0:
            total += tl.load(weights + LAYER.bias_at + units, units < N_OUT, other=0.0)[None, :]
        if LAYER.relu:
            total = tl.where(total < 0, 0.0, total)  # In this order, NaN passes through.
        tl.store(outputs[:, None] + units[None, :], total, (units < N_OUT)[None, :])
    tl.debug_barrier()


@triton.jit(noinline=True)
def _loss(activations, y, n_targets, rows, count, scale, LAYER: tl.constexpr, PLAN: tl.constexpr):
    """Return the rows' summed loss, and replace each output by scale x the loss's derivative by it."""
    N_OUT: tl.constexpr = LAYER.n_out
    TILE: tl.constexpr = LAYER.loss_tile
    targets, has_row = _table_rows(y, rows, count, n_targets)
    outputs = activations + LAYER.output_at + tl.arange(0, ROWS) * N_OUT
    total = tl.zeros((ROWS,), scale.dtype)
    if PLAN.loss == "softmax":
        top, mass = total - float("inf"), total
        for first in range(0, N_OUT, TILE):
            units = first + tl.arange(0, TILE)
            z = tl.where((units < N_OUT)[None, :], _load_tile(outputs, has_row, units, N_OUT), -float("inf"))
            new_top = tl.maximum(top, tl.max(z, axis=1))
            mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top[:, None]), axis=1)
            top = new_top
    for first in range(0, N_OUT, TILE):
        units = first + tl.arange(0, TILE)
        counted = has_row[:, None] & (units < N_OUT)[None, :]
        z = _load_tile(outputs, has_row, units, N_OUT)
        if PLAN.chosen_output or PLAN.loss == "softmax":
            target = tl.load(targets, has_row, other=0.0)[:, None]
        else:
            target = _load_tile(targets, has_row, units, N_OUT)
        if PLAN.chosen_output:
            counted &= units[None, :] == tl.load(targets + 1, has_row, other=0.0).to(tl.int32)[:, None]
        if PLAN.loss == "softmax":
            is_class = units[None, :] == target.to(tl.int32)
            log_probability = z - top[:, None] - tl.log(mass)[:, None]
            loss, slope = tl.where(is_class, -log_probability, 0.0), tl.exp(log_probability) - is_class.to(z.dtype)
        elif PLAN.loss == "logistic":
            small = tl.exp(-tl.abs(z))
            loss = tl.where(z > 0, z, 0.0) - z * target + tl.log(1 + small)
            slope = tl.where(z >= 0, 1.0, small) / (1 + small) - target
        else:
            error = z - target
            loss, slope = error * error, 2 * error
            if PLAN.loss == "huber":
                loss = tl.where(tl.abs(error) > 1, 2 * tl.abs(error) - 1, loss)
                slope = tl.where(error > 1, 2.0, tl.where(error < -1, -2.0, slope))
        total += tl.sum(tl.where(counted, loss, 0.0), axis=1)
        tl.debug_barrier()
        tl.store(outputs[:, None] + units[None, :], tl.where(counted, scale * slope, 0.0), (units < N_OUT)[None, :])
    summed = tl.sum(total, axis=0)
    tl.debug_barrier()
    return summed


@triton.jit
def _store_gradient(places, values, inside, add):
    if add:
        values += tl.load(places, inside, other=0.0)
        tl.debug_barrier()
    tl.store(places, values, inside)


@triton.jit(noinline=True)
def _weight_gradient(gradient, x, rows, count, activations, add, LAYER: tl.constexpr, PLAN: tl.constexpr):
    """dW = delta' h and db = the sum of delta, where delta has replaced the layer's outputs."""
    N_IN: tl.constexpr = LAYER.n_in
    N_OUT: tl.constexpr = LAYER.n_out
    TILE: tl.constexpr = LAYER.in_tile
    inputs, has_row = _layer_inputs(x, rows, count, activations, LAYER)
    deltas = activations + LAYER.output_at + tl.arange(0, ROWS) * N_OUT
    for first_unit in range(0, N_OUT, _DEPTH):
        units = first_unit + tl.arange(0, _DEPTH)
        if LAYER.bias_at >= 0:
            sums = tl.sum(_load_tile(deltas, has_row, units, N_OUT), axis=0)
            _store_gradient(gradient + LAYER.bias_at + units, sums, units < N_OUT, add)
        for first in range(0, N_IN, TILE):
            columns = first + tl.arange(0, TILE)
            h = _load_tile(inputs, has_row, columns, N_IN)
            delta = _load_tile(deltas, has_row, units, N_OUT)  # Held through this loop, it would spill registers.
            values = tl.dot(tl.trans(delta), h, input_precision=PLAN.precision, out_dtype=h.dtype)
            places = gradient + LAYER.weight_at + units[:, None] * N_IN + columns[None, :]
            _store_gradient(places, values, (units < N_OUT)[:, None] & (columns < N_IN)[None, :], add)
    tl.debug_barrier()


@triton.jit(noinline=True)
def _input_gradient(weights, x, rows, count, activations, LAYER: tl.constexpr, PLAN: tl.constexpr):
    """Replace the layer's inputs h by (delta W) [h > 0]."""
    N_IN: tl.constexpr = LAYER.n_in
    N_OUT: tl.constexpr = LAYER.n_out
    TILE: tl.constexpr = LAYER.in_tile
    inputs, has_row = _layer_inputs(x, rows, count, activations, LAYER)
    deltas = activations + LAYER.output_at + tl.arange(0, ROWS) * N_OUT
    for first_column in range(0, N_IN, TILE):
        columns = first_column + tl.arange(0, TILE)
        total = tl.zeros((ROWS, TILE), weights.dtype.element_ty)
        first = 0
        while first < _runtime_bound(N_OUT, count):
            units = first + tl.arange(0, _DEPTH)
            delta = _load_tile(deltas, has_row, units, N_OUT)
            w = _load_tile(weights + LAYER.weight_at + units * N_IN, units < N_OUT, columns, N_IN)
            total = tl.dot(delta, w, total, input_precision=PLAN.precision, out_dtype=total.dtype)
            first += _DEPTH
        active = _load_tile(inputs, has_row, columns, N_IN) > 0
        tl.debug_barrier()
        tl.store(inputs[:, None] + columns[None, :], tl.where(active, total, 0.0), (columns < N_IN)[None, :])
    tl.debug_barrier()


@triton.jit
def _penalised_gradient(weights, gradient, penalised, l1, l2, n_penalised, at, SIZE: tl.constexpr):
    """The weights at these places, those of them that penalties apply to, and the objective's gradient."""
    w = tl.load(weights + at, at < SIZE, other=0.0)
    own = w * tl.load(penalised + at, at < n_penalised, other=0.0)
    g = tl.load(gradient + at, at < SIZE, other=0.0)
    return w, own, g + 2 * l2 * own + tl.where(own > 0, l1, tl.where(own < 0, -l1, 0.0))


@triton.jit(noinline=True)
def _optimizer_step(
    weights, gradient, first_moment, second_moment, penalised, hyperparameters, lr, step, PLAN: tl.constexpr
):
    """Add the penalties' gradient and clip the sum, then take torch.optim's AdamW step, or its SGD step."""
    BLOCK: tl.constexpr = PLAN.update_tile
    real: tl.constexpr = weights.dtype.element_ty
    l1, l2 = tl.load(hyperparameters + _L1).to(real), tl.load(hyperparameters + _L2).to(real)
    decay = (lr * tl.load(hyperparameters + _WEIGHT_DECAY)).to(real)
    beta1, beta2 = tl.load(hyperparameters + _MOMENTUM), tl.load(hyperparameters + _BETA2)
    eps = tl.load(hyperparameters + _EPS).to(real)
    n_penalised = tl.where((l1 != 0) | (l2 != 0) | (decay != 0), PLAN.size, 0)  # 0 skips reading the mask.
    clip_norm, factor = tl.load(hyperparameters + _CLIP_NORM).to(real), tl.full((), 1, real)
    if clip_norm > 0:
        squares = tl.zeros((BLOCK,), real)
        for first in range(0, PLAN.size, BLOCK):
            at = first + tl.arange(0, BLOCK)
            g = _penalised_gradient(weights, gradient, penalised, l1, l2, n_penalised, at, PLAN.size)[2]
            squares += g * g
        factor = tl.minimum(clip_norm / (tl.sqrt(tl.sum(squares, axis=0)) + 1e-6), factor)
    size = lr.to(real)
    if PLAN.adam:  # In float32, 1 - β₂ᵗ would lose most of its digits.
        size /= (1 - tl.exp(step * tl.log(beta1))).to(real)
        unbias = 1 / tl.sqrt((1 - tl.exp(step * tl.log(beta2))).to(real))
    for first in range(0, PLAN.size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        w, own, g = _penalised_gradient(weights, gradient, penalised, l1, l2, n_penalised, at, PLAN.size)
        g *= factor
        mean = beta1.to(real) * tl.load(first_moment + at, at < PLAN.size, other=0.0)
        if PLAN.adam:
            square = beta2.to(real) * tl.load(second_moment + at, at < PLAN.size, other=0.0)
            mean, square = mean + (1 - beta1).to(real) * g, square + (1 - beta2).to(real) * g * g
            direction = mean / (tl.sqrt(square) * unbias + eps)
        else:
            mean += g
            direction = mean
        tl.debug_barrier()
        tl.store(weights + at, w - decay * own - size * direction, at < PLAN.size)
        tl.store(first_moment + at, mean, at < PLAN.size)
        if PLAN.adam:
            tl.store(second_moment + at, square, at < PLAN.size)
    tl.debug_barrier()


# Triton would compile again for each value or alignment of these, after the engine has checked the first compilation.
@triton.jit(do_not_specialize=["x", "y", "source", "rows", "lr", "n_rows", "n_targets", "n_steps", "size", "learn"])
def run(
    weights, first_moment, second_moment, gradient,  # (M, P)
    penalised,  # (P,)
    hyperparameters,  # (M, H) float64
    activations,  # (M, PLAN.activations)
    steps, loss_sum, row_count,  # (M,), which are added to.
    x, y, source, n_rows, n_targets,  # As in Tables: (G, n_rows, D), (G, n_rows, n_targets) and (M,).
    rows, lr, n_steps, size,  # (M, n_steps, size) and (M, n_steps)
    learn,  # 0 only adds up the loss.
    PLAN: tl.constexpr,
):  # fmt: skip
    """Take one member through its batches."""
    N_LAYERS: tl.constexpr = PLAN.n_layers
    member = tl.program_id(0).to(tl.int64)
    weights += member * PLAN.size
    first_moment += member * PLAN.size
    second_moment += member * PLAN.size
    gradient += member * PLAN.size
    hyperparameters += member * _N_HYPERPARAMETERS
    activations += member * PLAN.activations
    x += tl.load(source + member) * n_rows * PLAN.layer(0).n_in
    y += tl.load(source + member) * n_rows * n_targets
    step, total, seen = tl.load(steps + member), tl.load(loss_sum + member), tl.load(row_count + member)

    batch = member * n_steps
    while batch < (member + 1) * n_steps:
        count, at = 0, 0
        while at < size:
            places = at + tl.arange(0, _COUNTED)
            count += tl.sum((tl.load(rows + batch * size + places, places < size, other=-1) >= 0).to(tl.int32), axis=0)
            at += _COUNTED
        tl.debug_barrier()
        at = 0
        while at < count:
            tile, left, scale = rows + batch * size + at, count - at, 1 / count.to(weights.dtype.element_ty)
            for i in tl.static_range(N_LAYERS):
                _forward(weights, x, tile, left, activations, PLAN.layer(i), PLAN)
            total += _loss(activations, y, n_targets, tile, left, scale, PLAN.layer(-1), PLAN)
            if learn != 0:
                for i in tl.static_range(N_LAYERS - 1, -1, -1):
                    _weight_gradient(gradient, x, tile, left, activations, at > 0, PLAN.layer(i), PLAN)
                    if i > 0:
                        _input_gradient(weights, x, tile, left, activations, PLAN.layer(i), PLAN)
            at += ROWS
        seen += count
        if (count > 0) & (learn != 0):
            step += 1
            own_lr = tl.load(lr + batch)
            _optimizer_step(
                weights, gradient, first_moment, second_moment, penalised, hyperparameters, own_lr, step, PLAN
            )
        batch += 1

    tl.debug_barrier()
    tl.store(steps + member, step)
    tl.store(loss_sum + member, total)
    tl.store(row_count + member, seen)
