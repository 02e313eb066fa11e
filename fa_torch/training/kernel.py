"""Backpropagation through a ReLU network and the optimiser's step, compiled for the CPU.

One member takes all of its steps before the next begins, so its weights never leave the cache.

layers: (L, 5), a row per layer of inputs, outputs, where its weights start, where its biases start
    (-1 for none), and where its inputs start in a row of activations. Weights lie as in nn.Linear.
"""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import bare_kernel, inlined, kernel, part
from fa_torch.compiled.simd import dot, multiply, prefetch, transpose
from fa_torch.training.codes import BETA2, EPSILON, HUBER, L1, L2, LOGISTIC, MOMENTUM, SOFTMAX, WEIGHT_DECAY

CHUNK = 128  # Rows that pass through the network together.
PREDICT, SCORE, GRADIENT, TRAIN = range(4)
_AHEAD = 8  # Shuffled rows are asked for this many rows before they are needed.
_FEW = 6  # With fewer rows or outputs than this, transposing a layer costs more than it saves.


@part
def _product(a: Array, a_row: int, a_depth: int, b: Array, c: Array, shape: tuple[int, int, int], add: bool) -> None:
    multiply(a, a_row, a_depth, b, c, shape[0], shape[1], shape[2], add)  # One copy of a long intrinsic.


@inlined
def _forward(layers: Array, w: Array, flipped: Array, flip: bool, values: Array, n: int) -> None:
    """h <- relu(W h + b), layer by layer, with no ReLU on the last."""
    for layer in range(len(layers)):
        n_in, n_out, at, bias_at = layers[layer, 0], layers[layer, 1], layers[layer, 2], layers[layer, 3]
        h = values[layers[layer, 4] * CHUNK :]
        out = h[n_in * CHUNK : n_in * CHUNK + n * n_out]
        if n < _FEW or n_out < _FEW:
            for i in range(n):
                for j in range(n_out):
                    total = dot(h[i * n_in :], w[at + j * n_in :], n_in)
                    out[i * n_out + j] = total + w[bias_at + j] if bias_at >= 0 else total
        else:
            if flip:
                transpose(w[at:], flipped[at:], n_out, n_in)
            if bias_at >= 0:
                _product(values[-CHUNK:], 1, 1, w[bias_at:], out, (n, 1, n_out), False)
            _product(h, n_in, 1, flipped[at:], out, (n, n_in, n_out), bias_at >= 0)
        if layer < len(layers) - 1:
            zero = w.dtype.type(0)
            for i in range(len(out)):
                out[i] = zero if out[i] < zero else out[i]  # In this order, NaN passes through.


@inlined
def _loss(loss: int, chosen: bool, out: Array, y: Array, rows: Array, scale: float, delta: Array) -> float:
    """Return the rows' summed loss, and write scale x its derivative by each output to delta.

    chosen: a row of y is (target, index), and only the output at that index has a loss.
    """
    n_out = len(out) // len(rows)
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


@inlined
def _backward(layers: Array, w: Array, values: Array, delta: Array, spare: Array, n: int, g: Array, add: bool) -> None:
    """From the outputs' derivatives: dW = delta' h, db = sum of delta, delta <- (delta W) [h > 0]."""
    zero = w.dtype.type(0)
    for layer in range(len(layers) - 1, -1, -1):
        n_in, n_out, at, bias_at = layers[layer, 0], layers[layer, 1], layers[layer, 2], layers[layer, 3]
        h = values[layers[layer, 4] * CHUNK :]
        if n == n_out == 1 and not add:  # An on-line step of one output is too short to be worth tiles.
            into = g[at:]
            for i in range(n_in):
                into[i] = delta[0] * h[i]
            if bias_at >= 0:
                g[bias_at] = delta[0]
        else:
            _product(delta, 1, n_out, h, g[at:], (n_out, n, n_in), add)
            if bias_at >= 0:
                _product(values[-CHUNK:], 1, 1, delta, g[bias_at:], (1, n, n_out), add)
        if layer > 0:
            _product(delta, n_out, 1, w[at:], spare, (n, n_out, n_in), False)
            for i in range(n * n_in):
                delta[i] = spare[i] if h[i] > zero else zero


@inlined
def _update(
    adam: bool, hyper: Array, lr: float, step: int, penalised: Array, w: Array, g: Array, first: Array, second: Array
) -> None:
    """Add the penalties' gradient, then take torch.optim's AdamW step, or its SGD step with momentum."""
    real = w.dtype.type
    zero = real(0)
    if hyper[L1] != 0 or hyper[L2] != 0 or hyper[WEIGHT_DECAY] != 0:
        l1, l2, decay = real(hyper[L1]), real(2 * hyper[L2]), real(lr * hyper[WEIGHT_DECAY])
        for i in range(len(w)):
            weight = w[i] * penalised[i]
            g[i] += l2 * weight + (l1 if weight > zero else -l1 if weight < zero else zero)
            w[i] -= decay * weight
    beta1 = real(hyper[MOMENTUM])
    if adam:
        beta2, epsilon = real(hyper[BETA2]), real(hyper[EPSILON])
        rest1, rest2 = real(1 - hyper[MOMENTUM]), real(1 - hyper[BETA2])
        size = real(lr / (1 - hyper[MOMENTUM] ** step))
        unbias = real(1 / np.sqrt(1 - hyper[BETA2] ** step))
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


@inlined
def _later(rows: Array, s: int, place: int) -> int:
    """A row that will be needed soon after rows[s, place], or -1."""
    size = rows.shape[1]
    s, place = (s + _AHEAD, place) if size <= _AHEAD else (s, place + _AHEAD)
    s, place = (s + 1, place - size) if place >= size else (s, place)
    return int(rows[s, place]) if s < len(rows) else -1


@kernel
def update(
    start: int, stop: int, adam: bool, hyper: Array, lr: Array, steps: Array, penalised: Array, state: Array,
    gradients: Array,
) -> None:  # fmt: skip
    """One step of each member from a gradient found elsewhere. A negative lr leaves a member as it is."""
    for m in range(start, stop):
        if lr[m] >= 0:
            steps[m] += 1
            _update(adam, hyper[m], lr[m], steps[m], penalised, state[0, m], gradients[m], state[1, m], state[2, m])


@bare_kernel
def run(
    start: int, stop: int, mode: int, layers: Array, loss: int, chosen: bool, adam: bool, hyper: Array,
    penalised: Array, state: Array, steps: Array, x: Array, y: Array, source: Array, rows: Array, lr: Array,
    totals: Array, result: Array, scratch: Array,
) -> None:  # fmt: skip
    """Take members start ... stop - 1 through their batches.

    state: (3, M, P) weights and both moments. x: (G, N, D) and y: (G, N, K), of which a member reads
    table source[m]. rows: (M, S, B), with -1 after the last row of a short batch. lr: (M, S).
    totals: (M, 2), to which the summed loss and the count of rows are added.
    result: PREDICT writes (M, B K) outputs to it, and GRADIENT the (M, P) gradients of the mean loss.
    scratch: two copies of the weights, two chunks of the widest layer, the activations, and CHUNK ones.
    """
    size, n_in, n_out, widest = state.shape[2], layers[0, 0], layers[-1, 1], 0
    for layer in range(len(layers)):
        widest = max(widest, layers[layer, 1] * CHUNK)
    flipped, g = scratch[:size], scratch[size : 2 * size]
    delta, spare = scratch[2 * size :], scratch[2 * size + widest :]
    values = scratch[2 * size + 2 * widest :]
    outputs = values[(layers[-1, 4] + layers[-1, 0]) * CHUNK :]
    for m in range(start, stop):
        w, inputs, targets = state[0, m], x[source[m]], y[source[m]]
        if mode == GRADIENT:
            g = result[m]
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
                    row, into = inputs[chunk[i]], values[i * n_in :]
                    later = _later(rows[m], s, at + i)
                    if later >= 0:
                        prefetch(inputs[later])
                        if mode != PREDICT:
                            prefetch(targets[later])
                    for j in range(n_in):
                        into[j] = row[j]
                _forward(layers, w, flipped, at == 0, values, len(chunk))
                out = outputs[: len(chunk) * n_out]
                if mode == PREDICT:
                    into = result[m, at * n_out :]
                    for j in range(len(out)):
                        into[j] = out[j]
                    continue
                totals[m, 0] += _loss(loss, chosen, out, targets, chunk, 1.0 / count, delta)
                if mode != SCORE:
                    _backward(layers, w, values, delta, spare, len(chunk), g, at > 0)
            if mode != PREDICT:
                totals[m, 1] += count
            if mode == TRAIN:
                steps[m] += 1
                _update(adam, hyper[m], lr[m, s], steps[m], penalised, w, g, state[1, m], state[2, m])
