"""All of a neural agent's round but the network itself, and the loop that joins the two on a CPU.

An output is the logit of the expected reward, measured from the lowest remembered reward (0) to the highest (1).
Replay holds contexts and rewards unscaled, and each batch is scaled as it is drawn.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from fa_torch.arrays import Array
from fa_torch.bandits.agents import scaling
from fa_torch.bandits.agents.exploration import MEAN, OWN, WIDTH, choose, clip_reward, reward_std
from fa_torch.compiled.jit import kernel, part
from fa_torch.online.replay import claim, draw
from fa_torch.training.engines.numba.members import CompiledNetworks, predict_member, train_member

# The entries of a member's tally. The sums measure rewards from the first one.
_DUE: Final = 0  # The count of rounds at which to take a new scale.
LOW: Final = 1
HIGH: Final = 2
FIRST: Final = 3
REWARDS: Final = 4
REWARD_SQUARES: Final = 5


class Books(NamedTuple):
    scaled: Array  # (D + 1,) as `scaling` takes it.
    origin: Array  # (M, D)
    moments: Array  # (M, 5, D + 1)
    affine: Array  # (M, 2, D) the centre and gain that the network's first layer expects.
    tally: Array
    seen: Array  # (M, A, 1 + H): an arm's rounds, and for NeuralUCB and NeuralTS, its summed squared features.
    work: Array  # (M, D + 1) the constant 1, and then a shifted context.
    hyper: Array
    arm_scores: Array
    streams: Array
    inputs: Array  # (M, 1, D) the context, as the network reads it.


class Memory(NamedTuple):
    added: Array
    streams: Array
    contexts: Array  # (M, capacity, D)
    outcomes: Array  # (M, capacity, 3) reward, arm and clock.
    rows: Array  # (M, B) of the batch,
    x: Array  # (M, B, D)
    y: Array  # and (M, B, 2).


@part
def _standardise(shifted: Array, affine: Array, out: Array) -> None:
    bound, centre, gain = out.dtype.type(1e6), affine[0], affine[1]  # Bounded, so as never to overflow.
    for j in range(len(centre)):
        value = (out.dtype.type(shifted[j]) - centre[j]) * gain[j]
        out[j] = bound if value > bound else -bound if value < -bound else value


@part
def _present(books: Books, m: int, x: Array) -> None:
    scaling.shift(x, books.origin[m], False, books.work[m, 1:])
    _standardise(books.work[m, 1:], books.affine[m], books.inputs[m, 0])


@part
def _choose(books: Books, m: int, count: int, samples: int, logits: Array, offered: Array) -> int:
    """A width is σ/√(1 + n), or σ times what the sheet holds. Inverse-gap weighting takes γ = gamma √(A t) / σ."""
    tally, sheet, seen = books.tally[m], books.arm_scores[m], books.seen[m]
    unit = reward_std(count, tally[REWARDS], tally[REWARD_SQUARES])
    for arm in offered:
        sheet[MEAN, arm] = tally[LOW] + (tally[HIGH] - tally[LOW]) / (1 + np.exp(-np.float64(logits[arm])))
        sheet[WIDTH, arm] = unit * (1 / np.sqrt(1 + seen[arm, 0]) if seen.shape[1] == 1 else sheet[WIDTH, arm])
    gamma = books.hyper[m, OWN] * np.sqrt(len(offered) * count) / unit
    return choose(samples, books.hyper[m], gamma, sheet, offered, books.streams, m)


@part
def _count_reward(tally: Array, reward: float, sign: float) -> None:
    tally[LOW], tally[HIGH] = min(tally[LOW], reward), max(tally[HIGH], reward)
    tally[REWARDS] += sign * (reward - tally[FIRST])
    tally[REWARD_SQUARES] += sign * (reward - tally[FIRST]) ** 2


@part
def _remember(books: Books, memory: Memory, m: int, x: Array, arm: int, reward: float, clock: int) -> bool:
    """Add a round. Returns whether the moments now hold a new scale."""
    row, tally, work = claim(memory.added, m, memory.contexts.shape[1]), books.tally[m], books.work[m]
    scaling.shift(x, books.origin[m], True, work[1:])
    for j in range(len(x)):
        memory.contexts[m, row, j] = work[j + 1]
    memory.outcomes[m, row, 0], memory.outcomes[m, row, 1], memory.outcomes[m, row, 2] = reward, arm, clock
    books.seen[m, arm, 0] += 1
    reward = clip_reward(books.hyper[m], reward)
    if memory.added[m] == 1:
        tally[LOW] = tally[HIGH] = tally[FIRST] = reward
    _count_reward(tally, reward, 1.0)
    if scaling.observe(books.moments[m], work, 1.0) or memory.added[m] >= tally[_DUE]:
        tally[_DUE] = scaling.settle(books.moments[m], books.scaled, np.float64(memory.added[m]))
        return True
    return False


@part
def _draw_batch(books: Books, memory: Memory, m: int) -> None:
    rows, contexts, outcomes, x, y = memory.rows[m], memory.contexts[m], memory.outcomes[m], memory.x[m], memory.y[m]
    draw(memory.added, memory.streams, m, len(contexts), rows)
    low, span, affine = books.tally[m, LOW], books.tally[m, HIGH] - books.tally[m, LOW], books.affine[m]
    for i in range(len(rows)):
        y[i, 0] = min(max((outcomes[rows[i], 0] - low) / span, 0.0), 1.0) if span > 0 else 0.5
        y[i, 1] = outcomes[rows[i], 1]
    for i in range(len(rows)):
        _standardise(contexts[rows[i]], affine, x[i])


# Python passes plain tuples, whose types Numba tells much sooner than those of named ones.
@kernel
def present(books: Any, x: Array) -> None:
    for m in range(len(x)):
        _present(Books(*books), m, x[m])


@kernel
def choose_all(books: Any, added: Array, samples: int, logits: Array, offered: Array, places: Array) -> None:
    for m in range(len(places)):
        places[m] = _choose(Books(*books), m, added[m], samples, logits[m, 0], offered)


@kernel
def remember(books: Any, memory: Any, x: Array, arms: Array, rewards: Array, clock: int, stale: Array) -> bool:
    found = False
    for m in range(len(x)):
        stale[m] = _remember(Books(*books), Memory(*memory), m, x[m], arms[m], rewards[m], clock)
        found |= stale[m]
    return found


@kernel
def draw_batches(books: Any, memory: Any, count: int) -> None:
    for m in range(count):
        _draw_batch(Books(*books), Memory(*memory), m)


@kernel
def exchange_reward(tally: Array, hyper: Array, old: float, new: float) -> None:
    _count_reward(tally, old, -1.0)
    _count_reward(tally, clip_reward(hyper, new), 1.0)


@kernel
def play(
    books: Books, memory: Memory, nets: CompiledNetworks, lr: Array, orders: Any, logits: Array, m: int, start: int,
    x: Array, rewards: Array, clock: int, due: Array, every: Array, arms: Array,
) -> int:  # fmt: skip
    """One member's rounds, in half steps from `start`: an even one acts, and an odd one trains if that is due.

    Returns the half step at which to go on once a new scale is applied, or 0 at the end.
    orders: the rows (M, 1, n) of `inputs` and of a batch.
    """
    for half in range(start, 2 * len(x)):
        t, trains = half // 2, half % 2
        if trains and due[t]:
            _draw_batch(books, memory, m)
            train_member(nets, m, memory.x, memory.y, orders[1], lr)
        elif not trains:
            _present(books, m, x[t])
            predict_member(nets, m, nets.weights, books.inputs, orders[0], logits)
            arm = arms[t] = _choose(books, m, memory.added[m], np.int64(0), logits[m], every)  # type: ignore[arg-type]
            if _remember(books, memory, m, x[t], arm, rewards[t, arm], clock + t):
                return half + 1
    return 0
