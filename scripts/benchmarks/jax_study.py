"""A cross-validated study of 64-64 ReLU classifiers as one JAX program: vmap over members, scan over steps."""

import os
import time
from itertools import pairwise

import numpy as np


def time_study(x, y, folds, members, devices, epochs=50):
    """members: (lr, l2, seed, fold). Returns the first and the warm time, and each member's validation loss."""
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
    import jax
    import jax.numpy as jnp

    sizes, steps = [x.shape[1], 64, 64, 1], -(-max(len(train) for train, _ in folds) // 32)
    tables = jnp.array([(x - x[train].mean(axis=0)) / x[train].std(axis=0) for train, _ in folds])
    labels = jnp.array(y, dtype=jnp.float32)
    held = jnp.array([np.isin(np.arange(len(x)), valid) for _, valid in folds])

    def loss(layers, rows, targets, counted):
        for weight, bias in layers[:-1]:
            rows = jax.nn.relu(rows @ weight + bias)
        logits = (rows @ layers[-1][0] + layers[-1][1])[:, 0]
        return ((jax.nn.softplus(logits) - targets * logits) * counted).sum() / counted.sum()

    def member(lr, l2, seed, fold, batches):
        keys = jax.random.split(jax.random.key(seed), 3)
        start = [
            (jax.random.uniform(key, shape, minval=-1) / shape[0] ** 0.5, jnp.zeros(shape[1]))
            for key, shape in zip(keys, pairwise(sizes), strict=True)
        ]

        def step(state, rows):
            layers, first, second, count = state
            found = jax.grad(loss)(layers, tables[fold, rows], labels[rows], rows >= 0)
            found = [(dw + 2 * l2 * w, db) for (dw, db), (w, _) in zip(found, layers, strict=True)]
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, found)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, found)
            size = lr * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
            layers = jax.tree.map(lambda w, m, v: w - size * m / (jnp.sqrt(v) + 1e-8), layers, first, second)
            return (layers, first, second, count + 1), None

        zeros = jax.tree.map(jnp.zeros_like, start)
        (layers, *_), _ = jax.lax.scan(step, (start, zeros, zeros, 1.0), batches)
        return loss(layers, tables[fold], labels, held[fold])

    program = jax.jit(jax.vmap(member)) if devices == 1 else jax.pmap(jax.vmap(member))

    def order(seed, fold):
        rows = np.random.default_rng(seed).permuted(np.tile(folds[fold][0], (epochs, 1)), axis=1)
        return np.pad(rows, [(0, 0), (0, 32 * steps - rows.shape[1])], constant_values=-1).reshape(-1, 32)

    times = []
    for _ in range(3):
        begun = time.perf_counter()
        orders = {key: order(*key).astype(np.int32) for key in {own[2:] for own in members}}
        inputs = [*map(np.array, zip(*members, strict=True)), np.array([orders[own[2:]] for own in members])]
        losses = np.asarray(program(*(a if devices == 1 else a.reshape(devices, -1, *a.shape[1:]) for a in inputs)))
        times.append(time.perf_counter() - begun)
    return times[0], min(times[1:]), losses.ravel()
