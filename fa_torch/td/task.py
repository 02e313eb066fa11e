"""The TD task, as the runner sees it."""

from collections.abc import Hashable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fa_torch.arrays import Array, State, unnest
from fa_torch.config.study import Study
from fa_torch.config.td import CHAINS, FeaturesConfig, TDConfig, TDEnvConfig
from fa_torch.devices import Work, choose_device, require_memory
from fa_torch.errors import UserError
from fa_torch.jit.threads import n_threads
from fa_torch.models.description import Network
from fa_torch.models.networks import check_sizes
from fa_torch.report.elements import number
from fa_torch.storage.files import read_arrays
from fa_torch.study.curves import write_parquet
from fa_torch.study.intervals import Bounds
from fa_torch.study.member import Member
from fa_torch.study.results import Scores, StackResult
from fa_torch.study.task import Conclusion, StudyResults, Task
from fa_torch.td import policy
from fa_torch.td.agent_stack import TDMemberSpec
from fa_torch.td.environments.description import EnvDescription, describe_built_in, describe_gymnasium, solve_chain
from fa_torch.td.environments.dynamics import CompiledEnv
from fa_torch.td.environments.factory import GymnasiumFactory
from fa_torch.td.holdout import ValidatedStack, split
from fa_torch.td.linear.agents import CompiledLinearAgents, GymnasiumLinearAgents, linear_bytes
from fa_torch.td.metric_bounds import metric_bounds
from fa_torch.td.neural.agents import CPU, NeuralAgents, neural_bytes, value_workload
from fa_torch.td.neural.fused import FusedNeuralAgents
from fa_torch.td.problem import TDProblem, shape_of
from fa_torch.td.stack import MakeAgents, TDStack
from fa_torch.td.value_plots import value_plots
from fa_torch.td.workers import WorkerPool
from fa_torch.training.engines.select import select_engine

if TYPE_CHECKING:
    import pandas as pd

_RETURNS = ("final_return", "return", "greedy_return", "episode_steps")
_METRICS = (*_RETURNS, "value_rmse", "mean_value_rmse", "validation_error", "return_error", "td_error")
_STACK_BYTES = 2**29
_GUESSED_EPISODE = 200  # Steps, to weigh a GPU against the CPU.


def _environment(config: TDEnvConfig, features: FeaturesConfig, frame: "pd.DataFrame | None") -> EnvDescription:
    if config.name == "table":
        from fa_torch.td.environments.logs import read_log

        return read_log(config, features, frame)
    if frame is not None:
        raise UserError(f"a DataFrame was given, but env.name is {config.name}. Set env.name: table.")
    return describe_gymnasium(config) if config.name == "gymnasium" else describe_built_in(config)


def _member_bytes(problem: TDProblem) -> int:
    return neural_bytes(problem) if problem.neural else linear_bytes(problem)


class TDTask(Task[TDConfig]):
    length_keys = ("episodes", "steps", "env.passes")
    in_saved_model = ("weights/",)

    def __init__(self, study: Study[TDConfig], frame: "pd.DataFrame | None") -> None:
        super().__init__(study, frame)
        self.problems = self._read_problems(frame)  # One for each setting; those of one shape share it.
        distinct = list({id(problem): problem for problem in self.problems}.values())
        if len({problem.by_steps for problem in distinct}) > 1:
            raise UserError(
                "sweep: some settings run for episodes and others for steps, as mlp and baird do by default. "
                "Set one of the two for the whole study, such as steps: 50000."
            )
        for problem in distinct:
            problem.check()
            check_sizes(problem.sizes)
            require_memory(_member_bytes(problem), "One member", "Use fewer features, or a smaller agent.replay.size.")
        kept = sum(8 * (Network(p.sizes).layout.size + 4 * len(p.points)) for p in self.problems) * self.config.seeds
        require_memory(3 * kept, "Keeping all members' weights and curves", "Use fewer seeds, settings or features.")
        self.step_name = "step" if distinct[0].by_steps else "episode"
        if not any(problem.config.agent.controls for problem in distinct):
            self.plotted = ("value_rmse", "td_error", "return", "episode_steps")
        self.fingerprint = "".join(dict.fromkeys(problem.env.fingerprint for problem in distinct))
        self.notes = list(dict.fromkeys(note for problem in distinct for note in problem.env.notes))
        self.notes += self._choices()
        self._pool = WorkerPool(n_threads())

    def _read_problems(self, frame: "pd.DataFrame | None") -> list[TDProblem]:
        envs: dict[str, EnvDescription] = {}
        truths, shapes, problems = {}, {}, []
        for setting in self.settings:
            config, shape = setting.config, shape_of(setting.config)
            if shape not in shapes:
                # Whether a log's numbers are IDs depends on the features.
                counted = config.env.name == "table" and config.features.name in ("auto", "tabular")
                name = repr((config.env, counted and config.features))
                env = envs[name] = envs.get(name) or _environment(config.env, config.features, frame)
                if config.env.name in CHAINS and (name, config.agent.discount) not in truths:
                    assert isinstance(env.source, CompiledEnv)
                    uniform = config.env.weighting == "uniform"
                    truths[name, config.agent.discount] = solve_chain(env.source, config.agent.discount, uniform)
                shapes[shape] = TDProblem(config, env, truths.get((name, config.agent.discount)))
            problems.append(shapes[shape])
        return problems

    def _choices(self) -> list[str]:
        """What was chosen for the user, in sentences."""
        bases: dict[str, None] = {}
        sizes: dict[str, None] = {}
        for setting, problem in zip(self.settings, self.problems, strict=True):
            config, name = setting.config, problem.basis_name
            if config.features.name == "auto":
                unbounded = config.env.name == "gymnasium" and not all(own.bounded for own in problem.space)
                bases[name + (" (with features.low and features.high, other bases can be used)" * unbounded)] = None
            if config.agent.lr is None and config.agent.name != "lstd" and not problem.neural:
                sizes[f"{problem.default_lr:g} for {name}"] = None
        return [
            *([f"The features are {', '.join(bases)}."] if bases else []),
            *([f"The step size agent.lr is {', '.join(list(sizes)[:8])} features."] if sizes else []),
        ]

    @cached_property
    def _wants_gpu(self) -> bool:
        if self.config.device != "auto":
            return self.config.device == "cuda"
        work = []
        for problem in {id(problem): problem for problem in self.problems if problem.neural}.values():
            replay, network = problem.config.agent.replay, Network(problem.sizes)
            n_members = sum(other is problem for other in self.problems) * self.config.seeds
            length = problem.budget * (1 if problem.by_steps else _GUESSED_EPISODE)
            updates, float64 = length / replay.every, self.config.precision == "float64"
            rows = updates * replay.batch_size
            seconds = 1.5 * rows * n_members * network.row_seconds()  # Computing TD targets adds 50%.
            work.append(Work(seconds, n_members, network.layout.size, updates, length, rows, float64=float64))
        return choose_device("auto", *work).type != "cpu"

    def _stack_key(self, member: Member) -> Hashable:
        problem = self.problems[member.setting]
        if isinstance(problem.env.source, GymnasiumFactory) and not (problem.neural and self._wants_gpu):
            return problem.neural, problem.budget, len(problem.points)  # Any shapes can share the worker processes.
        return id(problem)

    def _stack_size(self, member: Member) -> int:
        problem = self.problems[member.setting]
        if problem.neural and self._wants_gpu:
            return min(4096, 8 * _STACK_BYTES // _member_bytes(problem))
        few = problem.neural or isinstance(problem.env.source, GymnasiumFactory)
        return min(32 * n_threads() if few else 4096, _STACK_BYTES // _member_bytes(problem))

    def plan(self, workers: int) -> list[list[int]]:
        return self.partition(self._stack_key, self._stack_size, workers)

    def build(self, members: list[int]) -> TDStack | ValidatedStack:
        chosen = [self.members[place] for place in members]
        problems = [self.problems[member.setting] for member in chosen]
        specs = [TDMemberSpec(self.settings[member.setting].config, member.seed) for member in chosen]
        in_gymnasium, neural = problems[0].config.env.name == "gymnasium", problems[0].neural
        in_workers = all(isinstance(p.env.source, GymnasiumFactory) and p.env.source.picklable for p in problems)
        pool = self._pool if in_workers else WorkerPool(1)
        device, engine = choose_device("cuda") if neural and self._wants_gpu else CPU, "numba"
        make: MakeAgents = GymnasiumLinearAgents if in_gymnasium else CompiledLinearAgents
        if neural:
            work = value_workload(
                problems[0].sizes, np.zeros((1, 0)), self.config.precision, device, specs[0].config.agent
            )
            engine = select_engine(work, self.config.engine).name
            make = NeuralAgents if in_gymnasium else FusedNeuralAgents
        if engine != "numba":  # One process drives the networks, and the workers hold only environments.
            make, pool = partial(NeuralAgents, device=device, pool=pool), WorkerPool(1)
        stack = TDStack(problems, specs, make, pool, device)
        stack.engine = engine
        if self.study.select != "validation_error":
            return stack
        training, held_out = split(problems[0])
        return ValidatedStack(stack, TDStack([training] * len(chosen), specs, make, pool, device), training, held_out)

    def take(self, outcome: State, rows: list[int]) -> State:
        taken = {name: values[rows] for name, values in outcome.items() if "/" not in name}
        for group, members in unnest("members", outcome).items():
            _, old, new = np.intersect1d(members, rows, return_indices=True)
            taken |= {f"members/{group}": new, f"weights/{group}": outcome[f"weights/{group}"][old]} if len(new) else {}
        return taken

    def from_saved_model(self, folder: Path, outcome: State, members: list[tuple[int, int]]) -> State:
        saved = read_arrays(folder / "model" / "weights.safetensors")[0]
        weights = [saved[f"weights/{setting}"][seed - self.config.seed] for setting, seed in members]
        return {f"weights/{g}": np.array([weights[m] for m in own]) for g, own in unnest("members", outcome).items()}

    def score(self, finished: list[StackResult]) -> Scores:
        self._pool.close()
        names = [name for name in _METRICS if any(name in stack.outcome for stack in finished)]
        metrics = {name: self.collect(finished, name) for name in names}
        return self.over_seeds(metrics, self.collect(finished, "diverged") > 0)

    def bounds(self, setting: int) -> dict[str, Bounds]:
        return metric_bounds(self.problems[setting], self.settings[setting].config.greedy_steps)

    def remedy(self, finished: list[StackResult]) -> None:
        """Divergence is a result here: it is what Baird's counterexample is run to show."""

    def _weights(self, finished: list[StackResult]) -> list[Array]:
        """For each setting, (seeds, P)."""
        rows: dict[int, Array] = {}
        for stack in finished:
            for group, members in unnest("members", stack.outcome).items():
                rows |= zip(np.array(stack.members)[members].tolist(), stack.outcome[f"weights/{group}"], strict=True)
        return [np.array([rows[place] for place in places.tolist()]) for places in self.members_by_setting()]

    def conclude(self, results: StudyResults) -> Conclusion:
        best, finished, weights = results.best, results.stacks, self._weights(results.stacks)
        diverged = np.ones((len(self.settings), len(self.seeds)), dtype=bool)  # Halving leaves some seeds untrained.
        for setting, places in enumerate(self.members_by_setting()):
            diverged[setting, : len(places)] = results.scores.diverged[places]
        swept = [setting.swept for setting in self.settings]
        policy.save(results.folder, self.problems, swept, weights, diverged, self.seeds, best)
        write_parquet(self, finished, results.folder / "curves.parquet")
        totals = {name: int(self.collect(finished, name).sum()) for name in ("steps", "episodes", "stalled")}
        shown = [name for name in _METRICS if name in self.settings[best].config.metrics()]
        elements = value_plots(self.problems[best], weights[best][~diverged[best]])
        return Conclusion(self._headline(results, totals["stalled"]), shown, summary=totals, elements=list(elements))

    def _headline(self, results: StudyResults, stalled: int) -> list[str]:
        setting, places = self.settings[results.best], self.members_by_setting()[results.best]
        scores, select = results.scores.settings[results.best], self.study.select
        lines = []
        if select in scores and np.isfinite(scores[select].value):
            value, low, high = scores[select]
            interval = f" (95% interval {number(low)} to {number(high)})" if np.isfinite(low) else ""
            lead = f"Best: {setting.label}, with" if setting.swept else "Result:"
            lines.append(f"{lead} {select} {number(value)}{interval}.")
            if setting.config.agent.controls and setting.config.greedy_episodes and select != "greedy_return":
                lines.append(f"Without exploration, its greedy_return is {number(scores['greedy_return'].value)}.")
        if cut := int(self.collect(results.stacks, "greedy_cut")[places].sum()):
            total = len(places) * setting.config.greedy_episodes
            lines.append(f"{cut:,} of its {total:,} greedy episodes had not ended at greedy_steps, and were cut there.")
        if stalled:
            lines.append(
                f"{stalled:,} members were stopped in an episode that had not ended at give_up_steps, and count as "
                "diverged. Set env.max_episode_steps, or give steps in place of episodes."
            )
        elif results.scores.diverged.all():
            lines.append("Every member diverged. Lower agent.lr, or off-policy use agent.name: tdc.")
        return lines
