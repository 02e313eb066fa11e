"""The keys of off-policy evaluation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from fa_torch.config.section import Count, Name, Names, Probability, Section, TaskConfig, When, Whole, key, section
from fa_torch.config.table import TableConfig
from fa_torch.errors import UserError

_SIMULATED: When = {"name": ("ads",)}
ESTIMATORS = ("dr", "snips", "ips", "dm")


class LogConfig(TableConfig):
    action: Name = key("action", "The column of the actions that were taken.")
    reward: Name = key("reward", "The column of their rewards.")
    propensity: Name = key("propensity", "The column of the probabilities with which they were taken.")
    offered: Name | None = key(
        None, 'The column that lists the actions on offer, as in ["a", "b"]. The default is `offered`, if it exists.'
    )


class LogSourceConfig(LogConfig):
    name: Literal["table", "ads"] = key("table", "The table at `path`, or a built-in example log of the lecture's ads.")
    size: Count = key(10_000, "Rounds in the example log.", when=_SIMULATED, le=10**7)


class PolicyConfig(Section):
    name: Literal["uniform", "run", "column", "constant"] = key("uniform", "The policy to judge.")
    actions: Names | None = key(
        None,
        "The actions that it draws from. The default is those on offer, or else all that the log shows.",
        when={"name": ("uniform",)},
        min_length=1,
    )
    path: str | None = key(
        None, "A finished bandit run, whose agent plays its best estimate.", when={"name": ("run",)}, refers="file"
    )
    column: Name | None = key(None, "The log's column of the actions that it takes.", when={"name": ("column",)})
    action: Name | None = key(None, "The action that it always takes.", when={"name": ("constant",)})
    epsilon: Probability = key(
        0.0, "Share of its choices that are uniform instead.", when={"name": ("run", "column", "constant")}
    )


class RewardModelConfig(Section):
    degree: Whole = key(1, "Highest total power of the features. 0 ignores the context.", ge=0, le=4)
    folds: Annotated[Count, Field(ge=2, le=100)] = key(5, "Each row is predicted by a model fitted on the other folds.")


class OffPolicyConfig(TaskConfig):
    unsweepable: ClassVar[tuple[str, ...]] = (*TaskConfig.unsweepable, "data")

    task: Literal["offpolicy"]
    data: LogSourceConfig = section(LogSourceConfig, "The log. Its other columns are the context.")
    policy: PolicyConfig = section(PolicyConfig, "What would have chosen the actions instead.")
    model: RewardModelConfig = section(RewardModelConfig, "The ridge regression of each action's reward.")

    def defaults(self) -> dict[str, Any]:
        implied = [name for name, needed in _NEEDS.items() if getattr(self.policy, needed) is not None]
        return {"policy.name": implied[0]} if implied else {}

    def unused(self) -> dict[str, str]:
        idle = {"seeds": "the intervals come from the log's rows"} if self.seeds > 1 else {}
        if self.engine != "auto":
            idle["engine"] = "off-policy evaluation takes no gradient steps"
        if self.data.name != "table":
            idle |= {
                f"data.{name}": f"data.name is {self.data.name}, which is built in" for name in LogConfig.model_fields
            }
        return idle

    def metrics(self) -> dict[str, Literal["min", "max"]]:
        return dict.fromkeys((*ESTIMATORS, "effective_rows"), "max")

    def check(self) -> None:
        if (needed := _NEEDS.get(self.policy.name)) and getattr(self.policy, needed) is None:
            raise UserError(f"policy.name: {self.policy.name} needs policy.{needed}.")
        if len({self.data.action, self.data.reward, self.data.propensity}) < 3:
            raise UserError("data.action, data.reward and data.propensity should name three different columns.")


_NEEDS = {"run": "path", "column": "column", "constant": "action"}
