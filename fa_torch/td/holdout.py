"""`validation_error`: a copy of each member trains on most of a log, and predicts the returns of the rest."""

from dataclasses import replace

import numpy as np

from fa_torch.arrays import Array, State, nest, unnest
from fa_torch.study.results import Curve
from fa_torch.td.environments.dynamics import log_env
from fa_torch.td.policy import ValueFunction
from fa_torch.td.problem import TDProblem
from fa_torch.td.records import RATIO, REWARD, STATE, TERMINAL, TRUNCATED
from fa_torch.td.stack import TDStack

_PARTS = 10  # One of which is held out.
_MOST_ROWS = 10_000
_MEMBERS_AT_ONCE = 256


def _rows(log: Array, chosen: Array) -> Array:
    """The chosen rows, with an episode cut wherever the next row is left out."""
    log = log.copy()
    log[:-1, TRUNCATED] = np.maximum(log[:-1, TRUNCATED], ~chosen[1:])
    return np.asarray(log[chosen])


def split(problem: TDProblem) -> tuple[TDProblem, Array]:
    """The problem without a tenth of its episodes, and those episodes' rows. Of few episodes, the last rows."""
    env = problem.compiled_env
    rows, count = np.arange(len(env.log)), len(env.starts)
    order = rows[::-1]
    if count >= _PARTS:
        order = np.random.default_rng(0).permutation(count)[np.searchsorted(env.starts, rows, side="right") - 1]
    held = order < np.sort(order)[min(_MOST_ROWS, max(1, len(rows) // _PARTS)) % len(rows)]
    if not held.any():  # The first episode drawn is more than a tenth of the rows, or there is only one row.
        held = order == 0
    training = log_env(_rows(env.log, ~held), env.shuffled) if len(rows) > 1 else env
    return replace(problem, env=replace(problem.env, source=training)), _rows(env.log, held)


def return_errors(problem: TDProblem, weights: Array, log: Array) -> Array:
    """The root mean square of G - v(s) over a log, where G = ρ(r + γG′) and G′ is v(s′) at a cut. (M, P) -> (M,)."""
    states, next_states = np.split(log[:, STATE:], 2, axis=1)
    values, next_values = (ValueFunction.of(problem).values(weights, x)[:, :, 0].T for x in (states, next_states))
    following, squares = np.zeros((2, len(weights)))
    for t in reversed(range(len(log))):
        following[:] = 0.0 if log[t, TERMINAL] else next_values[t] if log[t, TRUNCATED] else following
        following = log[t, RATIO] * (log[t, REWARD] + problem.config.agent.discount * following)
        squares += np.square(following - values[t])
    return np.asarray(np.sqrt(squares / len(log)))


class ValidatedStack:
    """A stack on a whole log, after its copy on the training part. The copy gives only `validation_error`."""

    def __init__(self, whole: TDStack, copy: TDStack, problem: TDProblem, held_out: Array) -> None:
        self._whole, self._copy, self._problem, self._held_out = whole, copy, problem, held_out
        self.device, self.engine, self.seconds = whole.device, whole.engine, whole.seconds

    @property
    def progress(self) -> float:
        return (self._whole.progress + self._copy.progress) / 2

    def advance(self) -> None:
        stack = self._copy if self._copy.progress < 1 else self._whole
        stack.seconds = self.seconds
        stack.advance()

    def curves(self) -> dict[str, Curve]:
        return self._whole.curves()

    def state(self) -> State:
        return nest("whole", self._whole.state()) | nest("copy", self._copy.state())

    def restore(self, state: State) -> None:
        self._whole.restore(unnest("whole", state))
        self._copy.restore(unnest("copy", state))

    def outcome(self) -> State:
        weights = self._copy.outcome()["weights/0"]
        with np.errstate(all="ignore"):
            errors = [
                return_errors(self._problem, weights[start : start + _MEMBERS_AT_ONCE], self._held_out)
                for start in range(0, len(weights), _MEMBERS_AT_ONCE)
            ]
        return self._whole.outcome() | {"validation_error": np.concatenate(errors)}
