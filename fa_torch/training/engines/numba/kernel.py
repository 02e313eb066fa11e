"""Backpropagation through a ReLU network and the optimiser's step, compiled for the CPU.

One member takes all of its steps before the next begins, so its weights never leave the cache.
"""

from typing import Final, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_inline, jit_internal, jit_kernel, jit_without_allocation
from fa_torch.jit.simd import dot, multiply, prefetch, transpose

CHUNK = 128  # Rows that pass through the network together.
_AHEAD = 8  # Shuffled rows are prefetched this many rows before they are needed.
_FEW = 6  # With fewer rows or outputs than this, transposing a layer costs more than it saves.

# What `run` does with a batch.
PREDICT: Final = 0
EVALUATE: Final = 1
GRADIENT: Final = 2
TRAIN: Final = 3
# Codes for the functions in training/losses.py.
SQUARED: Final = 0
LOGISTIC: Final = 1
HUBER: Final = 2
SOFTMAX: Final = 3

# Weights lie as in nn.Linear. bias_at is -1 for no bias, and input_at is the place in a row of activations.
LAYER = np.dtype([(name, np.int64) for name in ("n_in", "n_out", "weight_at", "bias_at", "input_at")])


class KernelNetwork(NamedTuple):
    layers: Array  # (L,) of LAYER.
    loss: int
    chosen_output: bool  # As in RowLoss.


class KernelOptimizer(NamedTuple):
    adam: bool
    hyperparameters: Array  # (M,) records with the fields of Hyperparameters.
    penalised: Array  # (P,) 1 or 0.
    first_moment: Array  # (M, P)
    second_moment: Array  # (M, P)
    steps: Array  # (M,)


class KernelBatches(NamedTuple):
    x: Array  # (G, N, D)
    y: Array  # (G, N, K)
    source: Array  # (M,) the table that each member reads.
    rows: Array  # (M, S, B), with -1 after the last row of a short batch.
    lr: Array  # (M, S)


class KernelResults(NamedTuple):
    loss_sum: Array  # (M,) and
    row_count: Array  # (M,), which are added to.
    values: Array  # PREDICT writes (M, B K) outputs here, and GRADIENT the (M, P) gradients of the mean loss.


class Scratch(NamedTuple):
    """Working memory. Each thread has its own."""

    transposed: Array  # (P,) the weights, with each layer transposed.
    gradient: Array  # (P,)
    delta: Array  # A chunk of the widest layer: the loss's derivative by its outputs,
    next_delta: Array  # and by those of the layer below.
    activations: Array  # A chunk of every layer, inputs and outputs included.
    ones: Array  # (CHUNK,)


@jit_internal
def _product(a: Array, a_row: int, a_depth: int, b: Array, c: Array, shape: tuple[int, int, int], add: bool) -> None:
    multiply(a, a_row, a_depth, b, c, shape[0], shape[1], shape[2], add)  # So it is compiled only once.


@jit_inline
def _forward(layers: Array, w: Array, scratch: Scratch, n: int, new_weights: bool) -> None:
    """h <- relu(W h + b) for n rows, layer by layer, with no ReLU on the last."""
    for layer in range(len(layers)):
        own = layers[layer]
        n_in, n_out, at, bias_at = own.n_in, own.n_out, own.weight_at, own.bias_at
        h = scratch.activations[own.input_at * CHUNK :]
        out = h[n_in * CHUNK : n_in * CHUNK + n * n_out]
        if n < _FEW or n_out < _FEW:
            for i in range(n):
                for j in range(n_out):
                    total = dot(h[i * n_in :], w[at + j * n_in :], n_in)
                    out[i * n_out + j] = total + w[bias_at + j] if bias_at >= 0 else total
        else:
            if new_weights:
                transpose(w[at:], scratch.transposed[at:], n_out, n_in)
            if bias_at >= 0:
                _product(scratch.ones, 1, 1, w[bias_at:], out, (n, 1, n_out), False)
            _product(h, n_in, 1, scratch.transposed[at:], out, (n, n_in, n_out), bias_at >= 0)
        if layer < len(layers) - 1:
            zero = w.dtype.type(0)
            for i in range(len(out)):
                out[i] = zero if out[i] < zero else out[i]  # In this order, NaN passes through.


@jit_inline
def _loss(network: KernelNetwork, out: Array, y: Array, rows: Array, scale: float, delta: Array) -> float:
    """Return the rows' summed loss, and write scale x its derivative by each output to delta."""
    loss, chosen, n_out = network.loss, network.chosen_output, len(out) // len(rows)
    total, product = 0.0, 1.0  # One logarithm of a product stands for a sum of logarithms.
    for i in range(len(rows)):
        o, d, target = out[i * n_out : (i + 1) * n_out], delta[i * n_out : (i + 1) * n_out], y[rows[i]]
        if loss == SOFTMAX:
            top, mass = o[0], 0.0
            for j in range(n_out):
                top = o[j] if o[j] > top else top
            for j in range(n_out):
                d[j] = np.exp(o[j] - top)
                mass += d[j]
            for j in range(n_out):
                d[j] *= scale / mass
            d[int(target[0])] -= scale
            total += np.log(mass) + top - o[int(target[0])]
            continue
        first = int(target[1]) if chosen else 0
        if chosen:
            for j in range(n_out):
                d[j] = 0
        for j in range(1 if chosen else n_out):
            z = o[first + j]
            error = z - target[j]
            if loss == LOGISTIC:
                small = np.exp(-abs(z))
                d[first + j] = scale * ((1.0 if z >= 0 else small) / (1.0 + small) - target[j])
                total += (z if z > 0 else 0.0) - z * target[j]
                product *= 1.0 + small
            elif loss == HUBER and abs(error) > 1:
                d[first + j] = 2 * scale if error > 0 else -2 * scale
                total += 2 * abs(error) - 1
            else:
                d[first + j] = 2 * scale * error
                total += error * error
    return total + np.log(product) if loss == LOGISTIC else total


@jit_inline
def _backward(layers: Array, w: Array, scratch: Scratch, n: int, g: Array, add: bool) -> None:
    """From the outputs' derivatives: dW = delta' h, db = sum of delta, delta <- (delta W) [h > 0]."""
    zero, delta, next_delta = w.dtype.type(0), scratch.delta, scratch.next_delta
    for layer in range(len(layers) - 1, -1, -1):
        own = layers[layer]
        n_in, n_out, at, bias_at = own.n_in, own.n_out, own.weight_at, own.bias_at
        h = scratch.activations[own.input_at * CHUNK :]
        if n == n_out == 1 and not add:  # An on-line step of one output is too short to be worth tiles.
            into = g[at:]
            for i in range(n_in):
                into[i] = delta[0] * h[i]
            if bias_at >= 0:
                g[bias_at] = delta[0]
        else:
            _product(delta, 1, n_out, h, g[at:], (n_out, n, n_in), add)
            if bias_at >= 0:
                _product(scratch.ones, 1, 1, delta, g[bias_at:], (1, n, n_out), add)
        if layer > 0:
            _product(delta, n_out, 1, w[at:], next_delta, (n, n_out, n_in), False)
            for i in range(n * n_in):
                delta[i] = next_delta[i] if h[i] > zero else zero


@jit_inline
def _optimizer_step(optimizer: KernelOptimizer, m: int, lr: float, w: Array, g: Array) -> None:
    """Add the penalties' gradient, clip, and take torch.optim's AdamW step, or its SGD step with momentum."""
    optimizer.steps[m] += 1
    real, hyper, step = w.dtype.type, optimizer.hyperparameters[m], optimizer.steps[m]
    zero, penalised, first, second = real(0), optimizer.penalised, optimizer.first_moment[m], optimizer.second_moment[m]
    if hyper.l1 != 0 or hyper.l2 != 0 or hyper.weight_decay != 0:
        l1, l2, decay = real(hyper.l1), real(2 * hyper.l2), real(lr * hyper.weight_decay)
        for i in range(len(w)):
            value = w[i]
            weight = value if penalised[i] > zero else zero  # A module's buffer may hold a mask of -inf.
            g[i] += l2 * weight + (l1 if weight > zero else -l1 if weight < zero else zero)
            w[i] = value - decay * weight
    if hyper.clip_norm > 0:
        factor = real(min(1.0, hyper.clip_norm / (np.sqrt(dot(g, g, len(g))) + 1e-6)))
        for i in range(len(g)):
            g[i] *= factor
    beta1 = real(hyper.momentum)
    if optimizer.adam:
        beta2, epsilon = real(hyper.beta2), real(hyper.eps)
        rest1, rest2 = real(1 - hyper.momentum), real(1 - hyper.beta2)
        size = real(lr / (1 - hyper.momentum**step))
        unbias = real(1 / np.sqrt(1 - hyper.beta2**step))
        for i in range(len(w)):
            mean = beta1 * first[i] + rest1 * g[i]
            square = beta2 * second[i] + rest2 * g[i] * g[i]
            first[i], second[i] = mean, square
            w[i] -= size * mean / (np.sqrt(square) * unbias + epsilon)
    else:
        size = real(lr)
        for i in range(len(w)):
            first[i] = beta1 * first[i] + g[i]
            w[i] -= size * first[i]


@jit_inline
def _upcoming_row(rows: Array, s: int, place: int) -> int:
    """A row that will be needed soon after rows[s, place], or -1."""
    size = rows.shape[1]
    s, place = (s + _AHEAD, place) if size <= _AHEAD else (s, place + _AHEAD)
    s, place = (s + 1, place - size) if place >= size else (s, place)
    return int(rows[s, place]) if s < len(rows) else -1


@jit_kernel
def update(
    start: int, stop: int, optimizer: KernelOptimizer, weights: Array, gradients: Array, lr: Array, moving: Array
) -> None:
    """One step of each moving member, along a gradient found elsewhere. lr and moving: (M,)."""
    for m in range(start, stop):
        if moving[m]:
            _optimizer_step(optimizer, m, lr[m], weights[m], gradients[m])


@jit_without_allocation
def run(
    start: int, stop: int, mode: int, network: KernelNetwork, optimizer: KernelOptimizer, weights: Array,
    batches: KernelBatches, results: KernelResults, scratch: Scratch,
) -> None:  # fmt: skip
    """Take members start ... stop - 1 through their batches. weights: (M, P)."""
    layers, rows = network.layers, batches.rows
    n_in, n_out = layers[0].n_in, layers[-1].n_out
    outputs = scratch.activations[(layers[-1].input_at + layers[-1].n_in) * CHUNK :]
    for m in range(start, stop):
        w, inputs, targets = weights[m], batches.x[batches.source[m]], batches.y[batches.source[m]]
        gradient = results.values[m] if mode == GRADIENT else scratch.gradient
        for s in range(rows.shape[1]):
            batch = rows[m, s]
            count = len(batch)
            while count > 0 and batch[count - 1] < 0:
                count -= 1
            if count == 0:
                continue
            for at in range(0, count, CHUNK):
                chunk = batch[at : min(count, at + CHUNK)]
                for i in range(len(chunk)):
                    row, into = inputs[chunk[i]], scratch.activations[i * n_in :]
                    upcoming = _upcoming_row(rows[m], s, at + i)
                    if upcoming >= 0:
                        prefetch(inputs[upcoming])
                        if mode != PREDICT:
                            prefetch(targets[upcoming])
                    for j in range(n_in):
                        into[j] = row[j]
                _forward(layers, w, scratch, len(chunk), at == 0)
                out = outputs[: len(chunk) * n_out]
                if mode == PREDICT:
                    into = results.values[m, at * n_out :]
                    for j in range(len(out)):
                        into[j] = out[j]
                    continue
                results.loss_sum[m] += _loss(network, out, targets, chunk, 1.0 / count, scratch.delta)
                if mode != EVALUATE:
                    _backward(layers, w, scratch, len(chunk), gradient, at > 0)
            if mode != PREDICT:
                results.row_count[m] += count
            if mode == TRAIN:
                _optimizer_step(optimizer, m, batches.lr[m, s], w, gradient)
