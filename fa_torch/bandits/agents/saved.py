"""The agent that a simulated run leaves in its model/ folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from fa_torch.arrays import State
from fa_torch.bandits.inputs import ContextInput
from fa_torch.errors import UserError
from fa_torch.storage.files import read_arrays, read_json, write_arrays, write_json
from fa_torch.study.folder import Run

FORMAT = 1


@dataclass(frozen=True)
class SavedAgent:
    agent: dict[str, Any]  # The keys of the `agent` section that apply, by their dotted names.
    inputs: list[ContextInput]
    arms: list[str]
    rounds: int
    state: State

    @cached_property
    def digest(self) -> str:
        found = xxhash.xxh3_128(ascii((self.agent, self.inputs, self.arms)).encode())
        for name in sorted(self.state):
            found.update(self.state[name].tobytes())
        return found.hexdigest()

    def write(self, run: Path) -> None:
        write_arrays(run / "model" / "agent.safetensors", self.state)
        described = {"agent": self.agent, "inputs": self.inputs, "arms": self.arms, "rounds": self.rounds}
        write_json(run / "model" / "agent.json", {"format": FORMAT, **described})

    @classmethod
    def read(cls, run: Path) -> Self:
        if (task := Run(run).summary["task"]) != "bandit":
            raise UserError(f"{run} holds a run of task: {task}, which has no bandit agent. Name one of task: bandit.")
        found = read_json(run / "model" / "agent.json", FORMAT)
        state, _ = read_arrays(run / "model" / "agent.safetensors")
        inputs = [ContextInput(*entry) for entry in found["inputs"]]
        return cls(found["agent"], inputs, found["arms"], found["rounds"], state)
