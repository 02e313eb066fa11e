"""A stage trains the members that are wanted and still missing, in full stacks that the ranks share out.

A plain study is one stage. Halving has one for each rung. A stage's plan is saved when it is made, so a resumed study
goes through the same stages again, and finds their stacks in the checkpoints.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from fa_torch.errors import OutOfTime
from fa_torch.study import folder as folders
from fa_torch.study import kept
from fa_torch.study.checkpoints import Checkpoints, Plan, name_stacks
from fa_torch.study.cluster.ranks import Ranks
from fa_torch.study.curve_writer import CurveWriter
from fa_torch.study.member import Lineage
from fa_torch.study.progress import ProgressListener
from fa_torch.study.results import StackResult
from fa_torch.study.scheduler import StackScheduler
from fa_torch.study.task import Continuable, Stack, Task
from fa_torch.study.trained import Trained, Wanted


class Stages:
    def __init__(self, task: Task[Any], folder: Path, listener: ProgressListener, ranks: Ranks) -> None:
        """folder: where the study has been started."""
        self._folder, self._listener, self._ranks, self._checkpoints = folder, listener, ranks, Checkpoints(folder)
        self.study, self.record = task.study, folders.read_record(folder)[0]
        self._only_plan = name_stacks(self.record["stacks"])  # Empty unless the study is a plain one.
        self._needs_results = ranks.is_main or not self._only_plan
        self.trained = Trained(kept.read(task, folder.parent) if "grown_from" in self.record else ())
        self.restarted: set[Lineage] = set()  # Members kept by the smaller study that must train again.
        self.scheduler = StackScheduler(folder, task.config.checkpoint_seconds, listener, Ranks())
        self.curve_writer = CurveWriter(folder, task, range(len(task.members))) if self._only_plan else None

    def plan(self, task: Task[Any], wanted: Wanted, workers: int) -> Plan:
        """Members share a stack only if they start and stop at the same point. Saved by the first call."""
        if self._only_plan:
            return self._only_plan
        groups: dict[tuple[int, int | None], list[int]] = defaultdict(list)
        for member, stop in self.trained.missing(task, wanted).items():
            state = self.trained.state(task, member, stop)
            groups[int(state["done"]) if state else 0, stop].append(member)
            if not state and task.lineages[member] in self.trained.kept:
                self.restarted.add(task.lineages[member])
        if not groups:
            return {}
        named = [(key, [(member, task.lineages[member]) for member in members]) for key, members in groups.items()]
        name = f"stack-{xxh3_64_hexdigest(repr((named, task.lengths)).encode())}"
        if (plan := self._checkpoints.plan(name)) is None:
            stacks = [[own[i] for i in stack] for own in groups.values() for stack in task.only(own).plan(workers)]
            plan = self._checkpoints.save_plan(name, stacks)
        return plan

    def _build(self, task: Task[Any], wanted: Wanted, members: list[int]) -> Stack:
        stack, stop = task.build(members), wanted[members[0]]
        if isinstance(stack, Continuable):
            if states := [state for member in members if (state := self.trained.state(task, member, stop))]:
                stack.continue_from(states)
            n_finishing = sum(own is None for own in wanted.values())
            stack.end_at(stop, None if stop else task.state_bytes * len(members) // n_finishing)
        return stack

    def train_share(self, task: Task[Any], wanted: Wanted, share: Plan, worker: int, peers: Ranks) -> None:
        """Finish some of a stage's stacks, and leave their outcomes in the folder."""
        members = (index for own in share.values() for index in own)
        curve_writer = CurveWriter(self._folder, task, members, worker, is_final=bool(self._only_plan))
        scheduler = StackScheduler(self._folder, task.config.checkpoint_seconds, self._listener, peers)
        scheduler.deadline = self.scheduler.deadline
        scheduler.train("training", share, partial(self._build, task, wanted), curve_writer)
        scheduler.save()

    def _train_on_ranks(self, task: Task[Any], wanted: Wanted, plan: Plan) -> None:
        ranks, late = self._ranks, False
        todo = ranks.from_main(lambda: self._checkpoints.unfinished(plan))
        share = {name: plan[name] for name in (todo if task.data_parallel else todo[ranks.rank :: ranks.size])}
        try:
            self.train_share(task, wanted, share, ranks.rank, ranks if task.data_parallel else Ranks())
        except OutOfTime:
            late = True
        if ranks.maximum(late):
            raise OutOfTime

    def train(self, task: Task[Any], wanted: Wanted, title: str) -> None:
        ranks = self._ranks
        plan = ranks.from_main(lambda: self.plan(task, wanted, 1 if task.data_parallel else ranks.size))
        if ranks.size > 1:
            self._train_on_ranks(task, wanted, plan)
        if plan and self._needs_results:
            members = (index for own in plan.values() for index in own)
            curves = self.curve_writer or CurveWriter(self._folder, task, members, is_final=False)
            build = partial(self._build, task, wanted)
            for result in self.scheduler.train(title, plan, build, curves if ranks.is_main else None):
                self.trained.add(task, result, wanted[result.members[0]])

    def results(self, task: Task[Any], wanted: Wanted) -> list[StackResult]:
        """Of members that have been trained. In a plain study only rank 0 gets them."""
        return self.trained.results(task, wanted) if self._needs_results else []
