"""Random streams that follow from a seed and a purpose, never from a member's place in its stack.

Inside kernels a stream is SplitMix64 (Steele, Lea and Flood 2014), whose whole state is one uint64.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from fa_torch.arrays import Array
from fa_torch.jit.decorators import jit_internal
from fa_torch.seeds import seed_sequence

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(maxsize=4096)
def _key(seed: int, purpose: str) -> int:
    return int(seed_sequence(seed, purpose).generate_state(1, np.uint64)[0])


def stream_keys(seeds: Iterable[int], purpose: str) -> Array:
    """The first state of each member's stream. (M,) uint64."""
    return np.array([_key(seed, purpose) for seed in seeds], dtype=np.uint64)


@jit_internal
def bits_at(key: np.uint64, position: int) -> np.uint64:
    """The 64 random bits at one position of a stream, for draws that should need no saved state."""
    z = key + np.uint64(position) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit_internal
def _unit(bits: np.uint64) -> float:
    return np.int64(bits >> np.uint64(11)) * 2.0**-53


@jit_internal
def uniform(streams: Array, member: int) -> float:
    """Advance a member's stream, and return a number in [0, 1)."""
    streams[member] += _GOLDEN
    return _unit(bits_at(streams[member], 0))


@jit_internal
def below(streams: Array, member: int, count: int) -> int:
    """Advance a member's stream, and return one of 0 ... count - 1."""
    return int(uniform(streams, member) * count)


@jit_internal
def normal(streams: Array, member: int) -> float:
    """Advance a member's stream, and return a standard normal number (Box and Muller)."""
    radius = np.sqrt(-2.0 * np.log(1.0 - uniform(streams, member)))
    return float(radius * np.cos(2.0 * np.pi * uniform(streams, member)))


@jit_internal
def shuffle(values: Array, key: np.uint64, turn: int) -> None:
    """Permute in place (Fisher and Yates). Each (key, turn) gives another permutation."""
    key = bits_at(key, turn)
    for i in range(len(values) - 1, 0, -1):
        j = int(_unit(bits_at(key, i)) * (i + 1))
        values[i], values[j] = values[j], values[i]


@jit_internal
def permuted(place: int, count: int, key: np.uint64, n_rounds: int, first_bit: int) -> int:
    """One entry of a random permutation, which needs no memory: a Feistel network, repeated until it is in range.

    first_bit: where in a round's 64 random bits those that it uses begin.
    """
    bits = 2
    while 1 << 2 * bits < count:
        bits += 1
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for turn in range(n_rounds):
            drawn = np.int64(bits_at(key, n_rounds * right + turn) >> np.uint64(first_bit))
            left, right = right, left ^ (int(drawn) & mask)
        place = left << bits | right
        if place < count:
            return place
