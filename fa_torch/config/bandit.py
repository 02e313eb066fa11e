"""The keys of a simulated contextual bandit, and the keywords of a live one."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fa_torch import limits
from fa_torch.config.online import ReplayConfig
from fa_torch.config.section import (
    Count,
    Counts,
    Name,
    NonNegative,
    Positive,
    Probability,
    Section,
    TaskConfig,
    When,
    Whole,
    key,
    section,
)
from fa_torch.config.table import TableConfig
from fa_torch.errors import UserError

_TABLE: When = {"name": ("table",)}
_SYNTHETIC: When = {"name": ("linear",)}
_RIDGE: When = {"name": ("linucb", "lints", "greedy")}
_TABULAR: When = {"name": ("ucb",)}
_NEURAL: When = {"name": ("neural",)}
EPSILON = 0.05
Rates = Annotated[list[Probability], Field(min_length=4, max_length=4)]


class BanditEnvConfig(TableConfig):
    name: Literal["ads", "linear", "table"] = key("ads", "The environment. With a `path`, the default is table.")
    standardize: bool = key(True, "Let agents centre and scale numbers, by the contexts that they have met.")
    target: Name | None = key(None, "The column of classes, each of which is an arm.", when=_TABLE)
    min_category_rows: Count = key(5, "Categories with fewer rows than this are pooled.", when=_TABLE)
    max_categories: Count = key(
        100, "Most one-hot columns per column; rarer ones are pooled.", when=_TABLE, le=limits.CATEGORIES
    )
    click_rates: list[Rates] = key(
        [[0.6, 0.4, 0.4, 0.2], [0.4, 0.6, 0.2, 0.4], [0.4, 0.2, 0.6, 0.4], [0.2, 0.4, 0.4, 0.6]],
        "For each ad, its click rates on NYT politics, NYT sports, WSJ politics and WSJ sports.",
        when={"name": ("ads",)},
        min_length=2,
        max_length=limits.ARMS,
    )
    features: Count = key(10, "Numbers in a context.", when=_SYNTHETIC, le=limits.COLUMNS)
    arms: Count = key(5, "How many arms.", when=_SYNTHETIC, le=limits.ARMS)
    noise: NonNegative = key(0.5, "Standard deviation of the rewards' normal noise.", when=_SYNTHETIC, le=1e6)
    nonlinear: Probability = key(0.0, "Share of the expected reward that is quadratic in the context.", when=_SYNTHETIC)


class BanditAgentConfig(Section):
    name: Literal["linucb", "lints", "ucb", "neural", "greedy", "uniform"] = key("linucb", "The agent.")
    explore: Literal["squarecb", "epsilon", "ucb", "ts"] = key(
        "squarecb", "Inverse-gap weighting, ε-greedy, NeuralUCB or NeuralTS.", when=_NEURAL
    )
    alpha: NonNegative = key(
        2.0,
        "Multiplies the bonus, or the spread of Thompson samples. The default is 1 for ucb and 0.5 for Thompson.",
        when={"name": ("linucb", "lints", "ucb", "neural")},
        le=1e6,
    )
    gamma: Positive = key(
        30.0, "Greed of inverse-gap weighting: higher explores less.", when={"explore": ("squarecb",)}, le=1e12
    )
    epsilon: Probability = key(
        0.0,
        f"Share of choices made uniformly. The default is {EPSILON} in a live bandit and with explore: epsilon.",
        when={"name": ("linucb", "lints", "ucb", "neural", "greedy")},
    )
    forgetting: Positive = key(
        1.0,
        "Each round multiplies the weight of all earlier ones by this. 0.999 remembers about 1,000 rounds.",
        when={"name": ("linucb", "lints", "ucb", "neural", "greedy")},
        le=1,
    )
    degree: Whole = key(1, "Highest total power of the features. 0 ignores the context.", when=_RIDGE, ge=0, le=4)
    l2: Positive = key(1.0, "Ridge penalty on each arm's summed squared error.", when=_RIDGE, ge=1e-6, le=1e12)
    delta: Positive = key(0.05, "The δ of the bonus: the chance that any interval fails.", when=_TABULAR, lt=1)
    hidden: Counts = key([100], "Widths of the ReLU layers.", when=_NEURAL, min_length=1, max_length=1000)
    lr: Positive = key(0.005, "Adam's step size.", when=_NEURAL)
    weight_decay: NonNegative = key(0.1, "Each step shrinks weights by lr x this, as in AdamW.", when=_NEURAL)
    replay: ReplayConfig = section(ReplayConfig, "What the network learns from.", when=_NEURAL)

    @property
    def is_thompson(self) -> bool:
        return self.name == "lints" or (self.name == "neural" and self.explore == "ts")

    def defaults(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self.is_thompson or self.name == "ucb":
            found["agent.alpha"] = 0.5 if self.is_thompson else 1.0
        if self.name == "neural":
            found["agent.replay.start"] = 8
            if self.explore == "epsilon":
                found["agent.epsilon"] = EPSILON
        return found

    def unused(self) -> dict[str, str]:
        if self.name == "neural" and self.explore == "epsilon":
            return {"agent.alpha": "agent.explore is epsilon"}
        return {}


class BanditConfig(TaskConfig):
    task: Literal["bandit"]
    env: BanditEnvConfig = section(BanditEnvConfig, "Where contexts and rewards come from.")
    agent: BanditAgentConfig = section(BanditAgentConfig, "What chooses the arms.")
    rounds: Count = key(10_000, "Decisions that each member makes.")

    def defaults(self) -> dict[str, Any]:
        tabled = self.env.path is not None or self.env.target is not None
        return self.agent.defaults() | ({"env.name": "table"} if tabled else {})

    def unused(self) -> dict[str, str]:
        table_keys = [] if self.env.name == "table" else TableConfig.model_fields
        idle = {f"env.{name}": f"env.name is {self.env.name}, not table" for name in table_keys}
        if self.agent.name != "neural" and self.engine not in ("auto", "numba"):
            idle["engine"] = f"agent.name: {self.agent.name} runs only on numba"
        return self.agent.unused() | idle

    def metrics(self) -> dict[str, Literal["min", "max"]]:
        return {"regret": "min", "reward": "max"}

    def check(self) -> None:
        if self.env.name == "table" and self.env.target is None:
            raise UserError("env.target is required: name the column of classes.")
        if self.agent.name == "ucb" and self.env.name == "linear":
            raise UserError("agent.name: ucb needs a finite set of contexts, which env.name: linear lacks. Use linucb.")
        if self.agent.name == "neural":
            self.agent.replay.check(self.rounds, "rounds")


class LiveConfig(Section):
    """The keywords of `Bandit`, which documents them."""

    agent: BanditAgentConfig = section(BanditAgentConfig, "What chooses the arms.")
    reward_window: Annotated[float, Field(ge=0, allow_inf_nan=True)] = 600.0
    default_reward: Annotated[float, Field(ge=-limits.MAGNITUDE, le=limits.MAGNITUDE)] = 0.0
    feedback: Literal["auto", "clicks", "all"] = "auto"
    max_inputs: Annotated[Count, Field(le=limits.COLUMNS)] | None = None
    history: Count = 100_000
    seed: Annotated[Whole, Field(ge=0, lt=2**62)] | None = None
    fsync: bool = False

    def defaults(self) -> dict[str, Any]:
        return self.agent.defaults() | {"agent.epsilon": EPSILON}
