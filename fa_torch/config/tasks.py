"""The schema of each task, by the task's name."""

from importlib import import_module
from typing import Any

from fa_torch.config.section import TaskConfig
from fa_torch.errors import UserError

SCHEMAS = {
    "regression": "supervised:SupervisedConfig",
    "classification": "supervised:SupervisedConfig",
    "bandit": "bandit:BanditConfig",
    "offpolicy": "offpolicy:OffPolicyConfig",
    "td": "td:TDConfig",
}


def schema_of(task: Any) -> type[TaskConfig]:
    if not isinstance(task, str) or task not in SCHEMAS:
        problem = "task is required" if task is None else f"task: {task!r} is not a task"
        raise UserError(f"{problem}. Choose from {', '.join(SCHEMAS)}.")
    module, _, name = SCHEMAS[task].partition(":")
    schema: type[TaskConfig] = getattr(import_module(f"fa_torch.config.{module}"), name)
    return schema
