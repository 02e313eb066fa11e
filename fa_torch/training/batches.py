"""Which rows each member reads at each step. The order follows from the seed and the epoch alone."""

import numpy as np

from fa_torch.arrays import Array
from fa_torch.compiled.jit import kernel
from fa_torch.compiled.streams import shuffle


@kernel
def fill_batches(
    start: int, stop: int, counts: Array, keys: Array, shuffled: bool, first: int, per_epoch: int, fewest: int,
    rows: Array, own_step: Array,
) -> None:  # fmt: skip
    """Write the stack's steps first ... first + S - 1 into rows, (M, S, B), padded with -1.

    counts: (M,) rows per member. A member with fewer rows than others idles at the end of each epoch,
    so own_step, (M, S), is how many steps it has taken by then. A last batch under `fewest` is left out.
    """
    size = rows.shape[2]
    for m in range(start, stop):
        order = np.empty(counts[m], np.int32)
        for s in range(rows.shape[1]):
            epoch, place = (first + s) // per_epoch, (first + s) % per_epoch
            if s == 0 or place == 0:
                for i in range(len(order)):
                    order[i] = i
                if shuffled and size < len(order):
                    shuffle(order, keys[m], epoch)
            left = len(order) - place * size
            for i in range(size):
                rows[m, s, i] = order[place * size + i] if i < left and left >= fewest else -1
            own_step[m, s] = epoch * ((len(order) + size - fewest) // size) + place


def spans(starts: Array, counts: Array) -> Array:
    """A run of rows for each member, as (M, longest) padded with -1."""
    steps = np.arange(max(1, counts.max()), dtype=np.int32)
    return np.where(steps < counts[:, None], starts[:, None].astype(np.int32) + steps, np.int32(-1))
