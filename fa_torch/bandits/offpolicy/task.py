"""task: offpolicy. Evaluate each policy of a study on one log, and say when the log cannot."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xxhash

from fa_torch.arrays import State, nest, unnest
from fa_torch.bandits.agents.saved import SavedAgent
from fa_torch.bandits.environments import AdsEnvironment
from fa_torch.bandits.logs.reader import LoggedRounds, read_actions, read_logged
from fa_torch.bandits.offpolicy import estimators, reward_model
from fa_torch.bandits.offpolicy.policies import TargetPolicy, make_policy
from fa_torch.config.bandit import BanditEnvConfig
from fa_torch.config.offpolicy import ESTIMATORS, OffPolicyConfig, RewardModelConfig
from fa_torch.config.study import Study
from fa_torch.data.tables import write_csv
from fa_torch.errors import UserError
from fa_torch.jit.threads import one_core
from fa_torch.report.elements import Bars, Element, TextTable, number
from fa_torch.seeds import generator
from fa_torch.study.intervals import Bounds, Estimate, PairedScores, block_means, mean_and_margin
from fa_torch.study.results import Curve, Scores, StackResult
from fa_torch.study.task import Conclusion, Stack, StudyResults, Task

_SLICE_SECONDS = 0.25
_THREADED_TERMS = 256
_NAMES = {"dr": "doubly robust", "snips": "self-normalised IPS", "ips": "IPS", "dm": "direct method"}


def example_log(size: int, seed: int) -> pd.DataFrame:
    """The lecture's ads, as shown by a policy that favours ad0. `matched` is the best ad for each page."""
    ads = AdsEnvironment(BanditEnvConfig())
    x, expected, rewards = (values[0] for values in ads.rounds([seed], 0, size))
    probabilities, names = np.array([0.55, 0.15, 0.15, 0.15]), np.array(ads.arms)
    taken = generator(seed, "logging").choice(len(probabilities), size, p=probabilities)
    logged = {"action": names[taken], "reward": rewards[np.arange(size), taken], "propensity": probabilities[taken]}
    return pd.DataFrame({"newspaper": x[:, 0], "topic": x[:, 1], **logged, "matched": names[expected.argmax(axis=1)]})


class PolicyEvaluation:
    """One policy. It advances by fitting the reward model of one arm after another."""

    device, engine = torch.device("cpu"), "exact"

    def __init__(self, logged: LoggedRounds, policy: TargetPolicy, model: RewardModelConfig, seed: int) -> None:
        self._logged, self._policy, count = logged, policy, len(logged.rewards)
        self._x = reward_model.design(logged.columns, model.degree)
        self._folds = generator(seed, "folds").permutation(count) % model.folds
        self._predictions, self._done = np.zeros((3, count, len(reward_model.PENALTIES))), 0

    @property
    def progress(self) -> float:
        return self._done / len(self._policy.arms)

    def advance(self) -> None:
        logged, stop = self._logged, time.monotonic() + _SLICE_SECONDS
        while self.progress < 1:
            own = np.flatnonzero(logged.actions == self._done)
            probabilities = self._policy.probabilities(self._done)
            with one_core(self._x.shape[1] < _THREADED_TERMS):
                reward_model.fit_arm(self._x, logged.rewards, self._folds, own, probabilities, self._predictions)
            self._done += 1
            if time.monotonic() >= stop:
                break

    def curves(self) -> dict[str, Curve]:
        return {}

    def state(self) -> State:
        return {"found": self._predictions, "done": np.array([self._done])}

    def restore(self, state: State) -> None:
        self._predictions[:], self._done = state["found"], int(state["done"][0])

    def outcome(self) -> State:
        logged, policy = self._logged, self._policy
        weights = policy.probabilities(logged.actions) / logged.propensities
        taken = np.bincount(logged.actions, minlength=len(policy.arms)) > 0
        shares, beyond = np.zeros((2, len(policy.arms)))
        for arm in range(len(policy.arms)):
            probabilities = policy.probabilities(arm)
            shares[arm] = probabilities.mean()
            beyond[arm] = (probabilities * ~(taken[arm] & policy.offers[policy.offer, arm])).mean()
        shortfall, rows = estimators.weight_shortfall(weights), estimators.effective_rows(weights)
        unsupported = max(beyond.sum(), shortfall)
        outcome = {"effective_rows": rows, "unsupported": unsupported, "mean_weight": weights.mean()}
        found = {name: np.full(3, np.nan) for name in ESTIMATORS}
        if unsupported <= estimators.MAX_UNSUPPORTED and rows >= estimators.MIN_EFFECTIVE_ROWS:
            errors = np.square(self._predictions[0] - logged.rewards[:, None]).sum(axis=0)
            model = estimators.Predictions(*self._predictions[:, :, errors.argmin()])
            estimated = estimators.estimate(weights, logged.rewards, model, unsupported)
            found = {name: np.array(estimate) for name, estimate in estimated.items()}
            by_row = estimators.contributions(weights, logged.rewards, model)
            found |= nest("blocks", {name: block_means(values) for name, values in by_row.items()})
        numbers = {name: np.array([value]) for name, value in (outcome | {"shortfall": shortfall}).items()}
        return numbers | found | {"shares": shares, "beyond": beyond}


class OffPolicyTask(Task[OffPolicyConfig]):
    def __init__(self, study: Study[OffPolicyConfig], frame: pd.DataFrame | None) -> None:
        super().__init__(study, frame)
        data, policies = self.config.data, [setting.config.policy for setting in self.settings]
        table = data.path if frame is None else frame
        source = example_log(data.size, self.config.seed) if data.name == "ads" else table
        if source is None:
            raise UserError("data.path is required: name the log.")
        excluded = [policy.column for policy in policies if policy.column] + ["matched"] * (data.name == "ads")
        self._logged = logged = read_logged(source, data, excluded=excluded)
        if len(logged.rewards) < 2:
            raise UserError(f"{logged.table.source} has one row, from which nothing can be estimated.")
        self._reward_bounds = estimators.reward_bounds(logged.rewards)
        self._runs = {policy.path: SavedAgent.read(Path(policy.path)) for policy in policies if policy.path}
        digest = xxhash.xxh3_128("".join([logged.fingerprint, *(run.digest for run in self._runs.values())]).encode())
        for column in dict.fromkeys(excluded):
            arms = list(logged.arms)
            digest.update(read_actions(logged.table, column, "policy.column", arms).tobytes() + ascii(arms).encode())
        self.fingerprint = digest.hexdigest()
        context = f"{len(logged.columns.specs):,} context columns"
        self.notes = [f"{len(logged.rewards):,} logged rounds, {len(logged.arms):,} actions and {context}."]
        self.notes += logged.table.notes

    def _policy(self, setting: int) -> TargetPolicy:
        config = self.settings[setting].config.policy
        return make_policy(config, self._logged, self._runs.get(config.path or ""))

    def plan(self, workers: int) -> list[list[int]]:
        return [[place] for place in range(len(self.members))]

    def build(self, members: list[int]) -> Stack:
        setting = self.members[members[0]].setting
        model = self.settings[setting].config.model
        return PolicyEvaluation(self._logged, self._policy(setting), model, self.config.seed)

    def score(self, finished: list[StackResult]) -> Scores:
        outcomes = [stack.outcome for stack in sorted(finished, key=lambda stack: stack.members)]
        names = (*self.config.metrics(), "unsupported", "mean_weight")
        settings = [{name: Estimate(*outcome[name].tolist()) for name in names} for outcome in outcomes]
        members = {name: np.array([found[name].value for found in settings]) for name in names}
        return Scores(members, np.zeros(len(settings), dtype=bool), settings)

    def bounds(self, setting: int) -> dict[str, Bounds]:
        return dict.fromkeys(ESTIMATORS, self._reward_bounds)

    def paired_scores(self, finished: list[StackResult], scores: Scores) -> PairedScores:
        rewards = self._logged.rewards
        values = np.full((len(self.settings), len(block_means(rewards))), np.nan)
        for stack in finished:
            values[stack.members] = unnest("blocks", stack.outcome).get(self.study.select, np.nan)
        return PairedScores(values, f"{len(rewards):,} logged rounds")

    def conclude(self, results: StudyResults) -> Conclusion:
        outcomes = {stack.members[0]: stack.outcome for stack in results.stacks}
        best, found = results.best, results.scores.settings[results.best]
        own = self._reward_bounds.estimate(*map(float, mean_and_margin(self._logged.rewards)))
        if blocks := unnest("blocks", outcomes[best]):  # For `report A B`.
            write_csv(results.folder / "blocks.csv", [(None, blocks)])
        lines = [self._headline(best, outcomes[best], found)]
        lines += [
            self._headline(setting, outcomes[setting], other)
            for setting, other in enumerate(results.scores.settings)
            if setting != best and np.isnan(other["dr"].value)
        ][:10]
        lines.append(f"The policy that made the log earned {_with_interval(own)}.")
        if outcomes[best]["shortfall"][0] < 0:
            lines.append(
                f"The weights average {number(found['mean_weight'].value)} and should average 1, so the logged "
                "propensities are too low. Do not rely on ips."
            )
        supported = bool(np.isfinite(found["dr"].value))
        summary = {"supported": supported, "logged": {"rows": len(self._logged.rewards), "reward": own._asdict()}}
        shown = [*ESTIMATORS, "effective_rows"]
        return Conclusion(lines, shown, summary=summary, elements=self._report_elements(outcomes[best], found))

    def _headline(self, setting: int, outcome: State, found: dict[str, Estimate]) -> str:
        own = self.settings[setting]
        name = f"the setting {own.label}" if own.swept else f"the {own.config.policy.name} policy"
        rows, unsupported = found["effective_rows"].value, found["unsupported"].value
        if np.isfinite(found["dr"].value):
            method = self.study.select if self.study.select in ESTIMATORS else "dr"
            return (
                f"T{name[1:]} would earn {_with_interval(found[method])} per round, by the {_NAMES[method]} "
                f"estimate, from {number(rows)} effective rows."
            )
        if outcome["beyond"].sum() > estimators.MAX_UNSUPPORTED:
            arms = self._policy(setting).arms
            listed = ", ".join(arms[arm] for arm in np.argsort(-outcome["beyond"])[:5] if outcome["beyond"][arm] > 0)
            reason = f"{outcome['beyond'].sum():.0%} of its choices were never logged or not on offer ({listed})"
        elif unsupported > estimators.MAX_UNSUPPORTED:
            reason = f"about {unsupported:.0%} of its choices are ones that the log never makes in such contexts"
        else:
            reason = f"it has only {rows:.1f} effective rows, and {estimators.MIN_EFFECTIVE_ROWS:g} are the fewest"
        return f"The log cannot support {name}: {reason}. There is no estimate."

    def _report_elements(self, outcome: State, found: dict[str, Estimate]) -> list[Element]:
        logged = self._logged
        rows = [[f"{label} ({name})", *map(number, found[name])] for name, label in _NAMES.items()]
        header = ["method", "value", "low", "high"]
        table = TextTable(name="estimates", title="Estimates of the best policy", header=header, rows=rows)
        shares = outcome["shares"][: len(logged.arms)]
        counts = np.bincount(logged.actions, minlength=len(shares))
        order = [arm for arm in np.argsort(-shares, kind="stable")[:20] if shares[arm] > 0]
        bars = Bars(
            name="support",
            title="Logged rounds of the policy's actions",
            caption="Beside each action is its share of the policy's choices. Short bars widen the intervals.",
            x_label="logged rounds",
            labels=[f"{logged.arms[arm]} ({shares[arm]:.0%})" for arm in order],
            values=counts[order],
        )
        return [table, bars] if order else [table]


def _with_interval(found: Estimate) -> str:
    return f"{number(found.value)} (95% interval {number(found.low)} to {number(found.high)})"
