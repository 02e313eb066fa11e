"""The least and the most that each metric of a TD study can be."""

from math import inf

from fa_torch.study.intervals import Bounds
from fa_torch.td.environments.dynamics import CompiledEnv
from fa_torch.td.problem import TDProblem
from fa_torch.td.records import REWARD

# By the name of a built-in environment, or a Gymnasium ID without its version. Gymnasium itself states no range.
_STEP_REWARDS = {
    **dict.fromkeys(("cart_pole", "CartPole"), Bounds(1, 1)),
    **dict.fromkeys(("mountain_car", "MountainCar"), Bounds(-1, -1)),
    **dict.fromkeys(("CliffWalking", "CliffWalkingSlippery"), Bounds(-100, -1)),
    **{"Acrobot": Bounds(-1, 0), "Taxi": Bounds(-10, 20)},
}
_RETURNS = {  # These do not depend on a limit of steps.
    **dict.fromkeys(("FrozenLake", "FrozenLake8x8"), Bounds(0, 1)),
    **{"random_walk": Bounds(-1, 1), "boyan": Bounds(-35, -2), "baird": Bounds(0, 0), "Blackjack": Bounds(-1, 1)},
}
_REWARD_KEYWORDS = {"sutton_barto_reward", "reward_schedule", "natural"}


def _returns(problem: TDProblem, longest: float) -> Bounds:
    config, source = problem.config.env, problem.env.source
    if config.kwargs.keys() & _REWARD_KEYWORDS:
        return Bounds()
    name = config.id.rpartition("-v")[0] if config.id else config.name
    if name in _RETURNS:
        return _RETURNS[name]
    low, high = _STEP_REWARDS.get(name, Bounds())
    if isinstance(source, CompiledEnv) and len(source.log):
        low, high = float(source.log[:, REWARD].min()), float(source.log[:, REWARD].max())
    return Bounds(low * longest if low < 0 else low, high * longest if high > 0 else high)


def metric_bounds(problem: TDProblem, greedy_steps: int) -> dict[str, Bounds]:
    """By metric or curve."""
    longest = problem.limit or inf
    errors = ("td_error", "value_rmse", "mean_value_rmse", "validation_error", "return_error")
    return {
        **dict.fromkeys(("return", "final_return"), _returns(problem, longest)),
        "greedy_return": _returns(problem, problem.limit or greedy_steps),
        "episode_steps": Bounds(1, longest),
        **dict.fromkeys(errors, Bounds(0)),
    }
