"""TD against its peers, each given every core. Run: python scripts/benchmarks/td.py [CASE ...]"""

import numpy as np
import td_peers as peers
from td_peers import CORES, DQN
from timing import main, show, study, timed

SARSA = {
    "task": "td",
    "env": "mountain_car",
    "features": {"name": "tiles", "tilings": peers.TILINGS, "tiles": peers.TILES},
    "agent": {"name": "sarsa", "lr": peers.SARSA_LR, "discount": 1, "epsilon": 0},
    "greedy_episodes": 0,
}
NETWORK = {
    "task": "td",
    "env": "cart_pole",
    "features": {"name": "raw", "scale": False},
    "model": {"name": "mlp", "hidden": [64, 64]},
    "agent": {"name": "q", "loss": "huber", **{name: value for name, value in DQN.items() if name != "batch"}},
    "greedy_episodes": 0,
}


def warm_study(config, repeats=2):
    """The time and the summary, once the kernels are loaded."""
    study({**config, "steps": 100, "seeds": 1})
    return timed(lambda: study(config), repeats)


def sarsa():
    """tile-coded SARSA on mountain car, 1,000 members of 50,000 steps"""
    members, steps = 1000, 50_000
    ours, summary = warm_study({**SARSA, "seeds": members, "steps": steps})
    show("fa_torch", ours, f"{members * steps / summary['episodes']:.0f} steps an episode")
    seconds, episodes = timed(peers.compiled(peers.jax_sarsa(steps), members, spread=True), 2)
    show("JAX pmap + vmap + scan, warm", seconds, f"{steps / episodes.mean():.0f} steps an episode", ours, 2)
    seconds, lengths = peers.on_every_core(peers.numpy_sarsa, steps)
    name = f"NumPy + Gymnasium, scaled from {CORES} members"
    show(name, seconds * members / CORES, f"{np.mean(lengths):.0f} steps an episode", ours, 200)


def our_dqn(seeds, steps):
    ours, summary = warm_study({**NETWORK, "seeds": seeds, "steps": steps})
    show("fa_torch", ours, f"final return {summary['best']['metrics']['final_return']:.0f}")
    return ours


def dqn_one():
    """DQN on cart-pole, 64-64, an update of 64 at each of 10,000 steps, one seed"""
    ours = our_dqn(1, 10_000)
    for threads in sorted({1, CORES}):
        seconds, final = peers.sb3_dqn(0, 10_000, threads)
        show(f"Stable-Baselines3, {threads} threads", seconds, f"final return {final:.0f}", ours, 8)


def dqn_many():
    """the same, 32 seeds of 6,000 steps"""
    seeds, steps = 32, 6000
    ours = our_dqn(seeds, steps)
    seconds, finals = peers.on_every_core(peers.sb3_dqn, steps)
    name = f"Stable-Baselines3, scaled from {CORES} seeds"
    show(name, seconds * seeds / CORES, f"final return {np.mean(finals):.0f}", ours, 20)
    for name, spread, target in (("JAX vmap + scan", False, 1.5), ("JAX pmap + vmap + scan", True, None)):
        seconds, finals = timed(peers.compiled(peers.jax_dqn(steps), seeds, spread))
        show(f"{name}, warm", seconds, f"final return {finals.mean():.0f}", ours, target)


def gymnasium_rate(name, features, steps):
    seeds = 4 * CORES
    config = {**SARSA, "env": {"id": name}, "features": features, "agent": "sarsa", "seeds": seeds, "steps": steps}
    ours, summary = warm_study(config, repeats=1)
    show(f"fa_torch, {name}", ours, f"final return {summary['best']['metrics']['final_return']:.3g}")
    seconds, _ = peers.on_every_core(peers.bare_steps, name, steps * seeds // CORES)
    show("the environment alone", seconds, f"our rate is {seconds / ours:.0%} of its (target 70%)")


def gymnasium():
    """tile-coded SARSA in Gymnasium, 4 members a core, with the start of our workers counted"""
    gymnasium_rate("MountainCar-v0", "tiles", 400_000)
    bounds = [2.4, 3, 0.21, 3.5]
    gymnasium_rate("CartPole-v1", {"name": "tiles", "low": [-most for most in bounds], "high": bounds}, 400_000)


def short_episodes():
    """the same with tabular SARSA on FrozenLake, whose short episodes each need a seeded reset"""
    gymnasium_rate("FrozenLake-v1", "tabular", 300_000)


if __name__ == "__main__":
    main(
        {
            "sarsa": sarsa,
            "dqn_one": dqn_one,
            "dqn_many": dqn_many,
            "gymnasium": gymnasium,
            "short_episodes": short_episodes,
        }
    )
