"""task: bandit. Plan the simulations of a study, score them, and save the best agent."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from fa_torch.arrays import State, nest, unnest
from fa_torch.bandits.agents.base import BanditSpec, MemberCost, stack_shape
from fa_torch.bandits.agents.factory import agent_class, make_agent
from fa_torch.bandits.agents.saved import SavedAgent
from fa_torch.bandits.environments import BanditEnvironment, make_environment
from fa_torch.bandits.simulation import Simulation
from fa_torch.config import keys
from fa_torch.config.bandit import BanditConfig
from fa_torch.config.study import Study
from fa_torch.devices import Work, choose_device, require_memory
from fa_torch.report.elements import Element, number
from fa_torch.study import curves
from fa_torch.study.intervals import Bounds
from fa_torch.study.member import Member
from fa_torch.study.overview import learning_curves
from fa_torch.study.ranking import rank
from fa_torch.study.results import Scores, StackResult
from fa_torch.study.task import Conclusion, Stack, StudyResults, Task

if TYPE_CHECKING:
    import pandas as pd

_STACK_BYTES = {"cpu": 2**28, "cuda": 2**31}
_STACK_MEMBERS = {"cpu": 256, "cuda": 4096}


class BanditTask(Task[BanditConfig]):
    step_name = "round"
    length_keys, winner_only = ("rounds",), ("agent",)

    def __init__(self, study: Study[BanditConfig], frame: "pd.DataFrame | None") -> None:
        super().__init__(study, frame)
        known: dict[str, BanditEnvironment] = {}
        self._environments: list[BanditEnvironment] = []
        self._specs: list[BanditSpec] = []
        self._costs: list[MemberCost] = []
        for config in (setting.config for setting in self.settings):
            if (name := repr(config.env)) not in known:
                known[name] = make_environment(config.env, frame)
            found = known[name]
            n_contexts = found.n_contexts if config.agent.name == "ucb" else 0
            spec = BanditSpec(found.inputs, len(found.arms), config.rounds, n_contexts, precision=config.precision)
            cost = agent_class(config.agent).cost(config.agent, spec)
            remedy = "Use fewer arms or inputs, or lower agent.hidden or agent.replay."
            require_memory(2 * cost.n_bytes, "one agent", remedy)
            self._environments.append(found)
            self._specs.append(spec)
            self._costs.append(cost)
        self.fingerprint = "".join(found.fingerprint for found in known.values())
        self.notes = list(dict.fromkeys(found.note for found in known.values() if found.note))

    def _device(self, setting: int) -> torch.device:
        """Only networks can use a GPU."""
        config = self.settings[setting].config
        if config.agent.name != "neural":
            return torch.device("cpu")
        shape, cost, replay = stack_shape(config.agent), self._costs[setting], config.agent.replay
        n_members = sum(stack_shape(other.config.agent) == shape for other in self.settings) * config.seeds
        seconds, updates = cost.round_seconds * n_members * config.rounds, config.rounds / replay.every
        rows, float64 = updates * replay.batch_size, config.precision == "float64"
        work = Work(seconds, n_members, cost.n_weights, updates, config.rounds, rows, float64=float64)
        return choose_device(config.device, work)

    def plan(self, workers: int) -> list[list[int]]:
        shapes = [
            (id(found), setting.config.rounds, stack_shape(setting.config.agent))
            for found, setting in zip(self._environments, self.settings, strict=True)
        ]

        def most(member: Member) -> int:
            config = self.settings[member.setting].config
            asks_for_gpu = config.agent.name == "neural" and config.device == "cuda"
            kind = "cuda" if asks_for_gpu or self._device(member.setting).type == "cuda" else "cpu"
            return min(_STACK_MEMBERS[kind], int(_STACK_BYTES[kind] / self._costs[member.setting].n_bytes))

        return self.partition(lambda member: shapes[member.setting], most, workers)

    def build(self, members: list[int]) -> Stack:
        own = [self.members[place] for place in members]
        setting = own[0].setting
        spec = replace(self._specs[setting], device=self._device(setting), engine=self.config.engine)
        configs = [self.settings[member.setting].config.agent for member in own]
        agent = make_agent(configs, [member.seed for member in own], spec)
        saved = [m for m, member in enumerate(own) if member.seed == self.config.seed]
        return Simulation(agent, self._environments[setting], self._costs[setting].round_seconds, saved)

    def take(self, outcome: State, rows: list[int]) -> State:
        taken = {name: values[rows] for name, values in outcome.items() if not name.startswith("agent")}
        with_agents = {name.partition("/")[0] for name in outcome}
        for new, old in enumerate(rows):
            if f"agent{old}" in with_agents:
                taken |= nest(f"agent{new}", unnest(f"agent{old}", outcome))
        return taken

    def score(self, finished: list[StackResult]) -> Scores:
        metrics = {name: self.collect(finished, name) for name in self.config.metrics()}
        return self.over_seeds(metrics, self.collect(finished, "diverged") > 0)

    def bounds(self, setting: int) -> dict[str, Bounds]:
        config = self.settings[setting].config
        if config.env.name not in ("ads", "table"):  # These two pay 0 or 1.
            return {"regret": Bounds(0)}
        widest_gap = np.ptp(config.env.click_rates, axis=0).max() if config.env.name == "ads" else 1
        return {"regret": Bounds(0, config.rounds * float(widest_gap)), "reward": Bounds(0, 1)}

    def remedy(self, finished: list[StackResult]) -> str:
        return "Lower agent.lr."

    def conclude(self, results: StudyResults) -> Conclusion:
        best, config = results.best, self.settings[results.best].config
        place = int(self.members_by_setting()[best][0])
        [stack] = [stack for stack in results.stacks if place in stack.members]
        idle = keys.idle_keys(config, config.unused())
        agent = {name: v for name, v in keys.values(config.agent, "agent.").items() if name not in idle}
        state = unnest(f"agent{stack.members.index(place)}", stack.outcome)
        # A grown study has kept only its earlier winner's agent.
        state = state or unnest("agent0", results.train_stack("agent", lambda: self.build([place])))
        found = self._environments[best]
        SavedAgent(agent, found.inputs, found.arms, config.rounds, state).write(results.folder)
        curves.write_parquet(self, results.stacks, results.folder / "curves.parquet")
        # A logarithmic axis hides whether regret levels off, so such a plot is repeated with a linear one.
        plots = learning_curves(self, curves.by_setting(self, results.stacks), rank(self, results.scores))
        changes = {"name": "regret", "title": "Regret on a linear axis", "log_y": False}
        logarithmic = [plot for plot in plots if plot.y_label == "regret" and plot.log_y]
        linear: list[Element] = [plot.model_copy(update=changes) for plot in logarithmic]
        return Conclusion(self._headline(results), ["regret", "reward"], elements=linear)

    def _headline(self, results: StudyResults) -> list[str]:
        best, scores = self.settings[results.best], results.scores
        regret, reward = (scores.settings[results.best][name] for name in ("regret", "reward"))
        interval = f" (95% interval {number(regret.low)} to {number(regret.high)})" if self.config.seeds > 1 else ""
        name = f"The best setting, {best.label}," if best.swept else f"The {best.config.agent.name} agent"
        return [
            f"{name} has a regret of {number(regret.value)}{interval} after {best.config.rounds:,} rounds, "
            f"and a mean reward of {number(reward.value)}."
        ]
