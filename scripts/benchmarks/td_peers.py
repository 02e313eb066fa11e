"""The peers of td.py: the same algorithms as people write them with NumPy, JAX and Stable-Baselines3.

Importing this file gives JAX one CPU device per core, for pmap.
"""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={CORES}"

TILINGS, TILES, SARSA_LR = 8, 8, 0.5 / 8
LOW, HIGH = np.array([-1.2, -0.07]), np.array([0.5, 0.07])
OFFSETS = np.outer(np.arange(TILINGS), [1, 3]) % TILINGS / TILINGS
STARTS = np.arange(TILINGS) * (TILES + 1) ** 2
DQN = {"lr": 1e-3, "discount": 0.99, "epsilon": 0.1, "target_every": 100, "batch": 64}


def on_every_core(work, *args):
    """Run work(seed, *args), which times itself, once per core at once. Returns the longest time and the results."""
    with ProcessPoolExecutor(CORES, mp_context=multiprocessing.get_context("spawn")) as pool:
        times, results = zip(*pool.map(work, range(CORES), *([arg] * CORES for arg in args)), strict=True)
    return max(times), results


def numpy_sarsa(seed, steps):
    """One member. Returns its time, and its mean steps per episode."""
    env, rng = gymnasium.make("MountainCar-v0", max_episode_steps=-1), np.random.default_rng(seed)
    w, scale, strides = np.zeros((TILINGS * (TILES + 1) ** 2, 3)), TILES / (HIGH - LOW), np.array([1, TILES + 1])

    def look(state):
        active = ((np.minimum(state, HIGH - 1e-9) - LOW) * scale + OFFSETS).astype(int) @ strides + STARTS
        q = w[active].sum(axis=0).tolist()
        best = [action for action in range(3) if q[action] == max(q)]
        action = best[0] if len(best) == 1 else best[rng.integers(len(best))]
        return active, action, q[action]

    started, episodes = time.perf_counter(), 0
    active, action, _ = look(env.reset(seed=seed)[0])
    for _ in range(steps):
        state, reward, terminated, _, _ = env.step(action)
        next_active, next_action, next_value = look(state)
        w[active, action] += SARSA_LR * (reward + (0 if terminated else next_value) - w[active, action].sum())
        active, action = (look(env.reset()[0])[:2]) if terminated else (next_active, next_action)
        episodes += terminated
    return time.perf_counter() - started, steps / max(episodes, 1)


def bare_steps(seed, name, steps):
    """Step an environment with no agent, on random actions drawn ahead."""
    env = gymnasium.make(name)
    actions = np.random.default_rng(seed).integers(env.action_space.n, size=steps).tolist()
    started = time.perf_counter()
    env.reset(seed=seed)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return time.perf_counter() - started, None


def sb3_dqn(seed, steps, threads=1):
    """Returns its time, and its mean return over the last tenth of its episodes."""
    import torch
    from stable_baselines3 import DQN as Agent

    torch.set_num_threads(threads)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first optimiser imports much of torch.
    started = time.perf_counter()
    agent = Agent(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=DQN["lr"],
        buffer_size=steps,
        learning_starts=DQN["batch"],
        batch_size=DQN["batch"],
        gamma=DQN["discount"],
        train_freq=1,
        target_update_interval=DQN["target_every"],
        exploration_initial_eps=DQN["epsilon"],
        exploration_final_eps=DQN["epsilon"],
        policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
    ).learn(steps, log_interval=None)
    returns = agent.get_env().envs[0].get_episode_rewards()
    return time.perf_counter() - started, float(np.mean(returns[len(returns) * 9 // 10 :]))


def compiled(member, count, spread):
    """A warm function that runs `count` members: by vmap, and with `spread` by pmap over the cores too."""
    import jax

    keys = jax.random.split(jax.random.key(0), count)
    keys = keys.reshape(CORES, -1) if spread else keys
    run = (jax.pmap if spread else jax.jit)(jax.vmap(member)).lower(keys).compile()
    return lambda: np.asarray(run(keys))


def jax_sarsa(steps):
    """One member, in float32. It returns its count of episodes."""
    import jax
    import jax.numpy as jnp

    def look(w, state, chance):
        cells = ((jnp.minimum(state, HIGH - 1e-6) - LOW) * (TILES / (HIGH - LOW)) + OFFSETS).astype(jnp.int32)
        active = cells[:, 0] + (TILES + 1) * cells[:, 1] + STARTS
        q = w.at[active].get(mode="promise_in_bounds").sum(axis=0)
        ties = jnp.cumsum(q == q.max())
        action = jnp.argmax(ties > chance * ties[-1])
        return active, action, q[action]

    def step(carry, chance):
        w, (position, velocity), active, action, episodes = carry
        velocity = jnp.clip(velocity + (action - 1) * 0.001 - 0.0025 * jnp.cos(3 * position), -0.07, 0.07)
        position = jnp.clip(position + velocity, -1.2, 0.6)
        ended = position >= 0.5
        moved = jnp.array([position, jnp.where(position <= -1.2, jnp.maximum(velocity, 0), velocity)])
        state = jnp.where(ended, jnp.array([-0.6 + 0.2 * chance[0], 0]), moved)
        next_active, next_action, next_value = look(w, state, chance[1])
        error = -1 + jnp.where(ended, 0, next_value) - w.at[active, action].get(mode="promise_in_bounds").sum()
        w = w.at[active, action].add(SARSA_LR * error, mode="promise_in_bounds", unique_indices=True)
        return (w, state, next_active, next_action, episodes + ended), None

    def member(key):
        chances = jax.random.uniform(key, (steps + 1, 2))
        w, state = jnp.zeros((TILINGS * (TILES + 1) ** 2, 3)), jnp.array([-0.6 + 0.2 * chances[0, 0], 0])
        return jax.lax.scan(step, (w, state, *look(w, state, chances[0, 1])[:2], 0), chances[1:])[0][-1]

    return member


def jax_dqn(steps):
    """One member. It returns its mean return over the last tenth of its episodes."""
    import jax
    import jax.numpy as jnp
    from jax.tree import map as each

    def network(layers, x):
        for w, b in layers[:-1]:
            x = jax.nn.relu(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    def move(s, action):
        cos, sin = jnp.cos(s[2]), jnp.sin(s[2])
        push = (20.0 * action - 10 + 0.05 * s[3] ** 2 * sin) / 1.1
        turning = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        s = s + 0.02 * jnp.array([s[1], push - 0.05 * turning * cos / 1.1, s[3], turning])
        return s, (jnp.abs(s[0]) > 2.4) | (jnp.abs(s[2]) > 12 * np.pi / 180)

    def loss(layers, target, rows):
        wanted = 1 + rows[:, 9] * network(target, rows[:, 4:8]).max(axis=1)
        q = network(layers, rows[:, :4])
        error = jnp.abs(jnp.where(rows[:, 8] > 0, q[:, 1], q[:, 0]) - wanted)
        return jnp.where(error < 1, error**2, 2 * error - 1).mean()

    def step(carry, inputs):
        (layers, target, first, second, memory, s, age), (t, key) = carry, inputs
        chance = jax.random.uniform(key, (6 + DQN["batch"],))
        action = jnp.where(chance[0] < DQN["epsilon"], chance[1] < 0.5, network(layers, s).argmax())
        moved, fell = move(s, action)
        memory = memory.at[t].set(jnp.concatenate([s, moved, jnp.array([action, DQN["discount"] * ~fell])]))
        g = jax.grad(loss)(layers, target, memory[(chance[6:] * (t + 1)).astype(jnp.int32)])
        first, second = (
            each(lambda m, g: 0.9 * m + 0.1 * g, first, g),
            each(lambda v, g: 0.999 * v + 0.001 * g * g, second, g),
        )
        size = DQN["lr"] * (t + 1 >= DQN["batch"]) * jnp.sqrt(1 - 0.999 ** (t + 1)) / (1 - 0.9 ** (t + 1))
        layers = each(lambda w, m, v: w - size * m / (jnp.sqrt(v) + 1e-8), layers, first, second)
        target = jax.lax.cond((t + 1) % DQN["target_every"] == 0, lambda: layers, lambda: target)
        ended = fell | (age == 499)
        s = jnp.where(ended, 0.1 * chance[2:6] - 0.05, moved)
        return (layers, target, first, second, memory, s, jnp.where(ended, 0, age + 1)), ended * (age + 1)

    def member(key):
        keys = iter(jax.random.split(key, 8))
        layers = [
            [jax.random.uniform(next(keys), shape, minval=-1) / n_in**0.5 for shape in ((n_in, n_out), (n_out,))]
            for n_in, n_out in ((4, 64), (64, 64), (64, 2))
        ]
        zeros, s = each(jnp.zeros_like, layers), 0.1 * jax.random.uniform(next(keys), (4,)) - 0.05
        start = layers, layers, zeros, zeros, jnp.zeros((steps, 10)), s, 0
        returns = jax.lax.scan(step, start, (jnp.arange(steps), jax.random.split(next(keys), steps)))[1]
        count = jnp.cumsum(returns > 0)
        late = (returns > 0) & (count > count[-1] * 9 // 10)
        return (returns * late).sum() / late.sum()

    return member
