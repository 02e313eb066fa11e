"""The keys of temporal-difference learning."""

from typing import Any, ClassVar, Literal

from fa_torch import limits
from fa_torch.config.online import ReplayConfig
from fa_torch.config.section import (
    Count,
    Counts,
    Name,
    Names,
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

CHAINS = ("random_walk", "boyan", "baird")  # No choices to make, and true values that can be solved for.
CONTROL = ("sarsa", "expected_sarsa", "q")
_WALK: When = {"name": ("random_walk",)}
_GYMNASIUM: When = {"name": ("gymnasium",)}
_LOG: When = {"name": ("table",)}
_TILES: When = {"name": ("tiles",)}
_BOUNDED: When = {"name": ("auto", "raw", "aggregate", "polynomial", "fourier", "rbf", "tiles")}
_CONTROL: When = {"agent.name": CONTROL}
_STEPPED: When = {"name": ("td", "tdc", *CONTROL)}
_LINEAR: When = {"model.name": ("linear",)}
_NEURAL: When = {"model.name": ("mlp",)}
_OWN_FEATURES = {
    "random_walk": "tabular",
    "boyan": "raw",
    "baird": "raw",
    "mountain_car": "tiles",
    "cart_pole": "tiles",
}

Bounds = float | list[float | None] | None


class TDEnvConfig(TableConfig):
    name: Literal["random_walk", "boyan", "baird", "mountain_car", "cart_pole", "gymnasium", "table"] = key(
        "random_walk", "A built-in environment, a Gymnasium one, or the table of logged transitions at `path`."
    )
    max_episode_steps: Count | None = key(
        None, "Cut episodes at this length. null keeps the environment's own limit; cart_pole's is 500."
    )
    states: Count = key(19, "States between the two ends.", when=_WALK, le=limits.WALK_STATES)
    jump: Count = key(
        1, "Longest move. From 100 states up, the default is a tenth of them.", when=_WALK, le=limits.WALK_STATES
    )
    weighting: Literal["visits", "uniform"] = key(
        "visits", "The weight of each state in value_rmse: its share of visits, or equal.", when={"name": CHAINS}
    )
    id: str | None = key(None, "For gymnasium.make: Name-v0 or module:Name-v0.", when=_GYMNASIUM, refers="import")
    factory: str | None = key(
        None,
        "Import path, module:name, of a class or function that returns an environment.",
        when=_GYMNASIUM,
        refers="import",
    )
    kwargs: dict[str, Any] = key({}, "Arguments of the environment.", when=_GYMNASIUM)
    state: Names | None = key(None, "The state's columns. By default, each X beside a next_X.", when=_LOG, min_length=1)
    next_state: Names | None = key(None, "The next state's columns, in the same order. By default, next_X.", when=_LOG)
    reward: Name = key("reward", "The reward's column.", when=_LOG)
    terminal: Name | None = key(
        "terminal", "The column that is true or 1 where the next state is terminal. null if none is.", when=_LOG
    )
    ratio: Name | None = key(None, "A column of importance ratios, π(a|s) / b(a|s), for off-policy logs.", when=_LOG)
    passes: Count = key(20, "Passes over the log, in place of episodes or steps. lstd's default is 1.", when=_LOG)
    shuffle: bool = key(True, "Visit the logged episodes in a new random order in each pass.", when=_LOG)


class FeaturesConfig(Section):
    name: Literal["auto", "raw", "tabular", "aggregate", "polynomial", "fourier", "rbf", "tiles"] = key(
        "auto", "The basis. auto chooses tabular, tiles or raw to suit the states. With mlp the default is raw."
    )
    low: Bounds = key(None, "Lower bound of all inputs, or of each. null keeps the environment's.", when=_BOUNDED)
    high: Bounds = key(None, "Upper bound of all inputs, or of each. null keeps the environment's.", when=_BOUNDED)
    scale: bool = key(
        False,
        "Map bounded inputs to [-1, 1], and standardise logged ones. The default is true with mlp, a log or bounds.",
        when={"name": ("auto", "raw")},
    )
    groups: Count = key(10, "Equal groups along each input.", when={"name": ("aggregate",)})
    degree: Whole = key(3, "Highest total power.", when={"name": ("polynomial",)}, ge=0, le=limits.POLYNOMIAL_DEGREE)
    order: Whole = key(5, "Highest frequency along each input.", when={"name": ("fourier",)}, ge=0, le=1000)
    cross: bool = key(True, "Include features of several inputs at once.", when={"name": ("polynomial", "fourier")})
    centers: Count = key(8, "Evenly spaced centres along each input.", when={"name": ("rbf",)}, ge=2, le=1000)
    width: Positive = key(0.7, "Each bump's standard deviation, in gaps between centres.", when={"name": ("rbf",)})
    tilings: Count = key(8, "Grids, each offset from the last.", when=_TILES, le=1024)
    tiles: Count = key(8, "Tile widths that span each input's range.", when=_TILES)


class ValueModelConfig(Section):
    name: Literal["linear", "mlp"] = key("linear", "The function of the features that gives values.")
    hidden: Counts = key([64, 64], "Widths of the ReLU layers.", when={"name": ("mlp",)}, min_length=1, max_length=1000)


class TDAgentConfig(Section):
    name: Literal["td", "tdc", "lstd", "sarsa", "expected_sarsa", "q"] = key(
        "td",
        "td, tdc and lstd predict; the others control. Where there are actions the default is sarsa, or q for mlp.",
    )
    lr: Positive | None = key(None, "Step size α. null is 0.1 / E‖φ‖²; with mlp it is 0.001.", when=_STEPPED)
    final_lr: NonNegative | None = key(None, "α moves to this over the whole run. null keeps it fixed.", when=_STEPPED)
    second_lr: Positive | None = key(
        None, "β, the step size of TDC's second weights. null is 0.1 / E‖φ‖².", when={"name": ("tdc",)}
    )
    ridge: Positive = key(1e-6, "LSTD solves (A + ridge I) w = b.", when={"name": ("lstd",)})
    discount: Probability = key(0.99, "γ. The default is 1 for random_walk, boyan and mountain_car.")
    trace_decay: Probability = key(0.0, "λ. With 0 there are no traces. It must be 0 with mlp.")
    trace: Literal["accumulating", "replacing", "true_online"] = key(
        "accumulating", "The kind of trace. true_online uses dutch traces.", when={"name": ("td", *CONTROL), **_LINEAR}
    )
    epsilon: Probability = key(0.1, "Chance of a random action, for control. An agent that predicts accepts only 0.")
    final_epsilon: Probability | None = key(None, "ε moves to this. null keeps it fixed.", when=_CONTROL)
    epsilon_fraction: Probability = key(
        0.5, "Share of the run over which ε moves.", when={"final_epsilon": "set"}, gt=0
    )
    schedule: Literal["linear", "geometric"] = key("linear", "How α and ε move to their final values.")
    optimizer: Literal["adam", "sgd"] = key("adam", "With sgd, a step is α times the mean of δ∇v.", when=_NEURAL)
    loss: Literal["squared", "huber"] = key("squared", "huber clips δ to [-1, 1].", when=_NEURAL)
    target_every: Count = key(
        100, "Steps between copies to the target network. 1, the default for td, means no such network.", when=_NEURAL
    )
    double: bool = key(False, "Double Q: the learning network picks the action.", when={"name": ("q",), **_NEURAL})
    replay: ReplayConfig = section(
        ReplayConfig, "What a network learns from. Except with q, batch_size: 1 learns on-line.", when=_NEURAL
    )

    @property
    def controls(self) -> bool:
        return self.name in CONTROL


class TDConfig(TaskConfig):
    rivals: ClassVar[dict[str, str]] = {"steps": "episodes", "episodes": "steps"}

    task: Literal["td"]
    env: TDEnvConfig = section(TDEnvConfig, "Where the transitions come from.")
    features: FeaturesConfig = section(FeaturesConfig, "How a state is represented.")
    model: ValueModelConfig = section(ValueModelConfig, "The value function.")
    agent: TDAgentConfig = section(TDAgentConfig, "The update rule and the exploration.")
    episodes: Count | None = key(None, "Episodes that each member trains for. The default is 500.")
    steps: Count | None = key(None, "Steps, in place of episodes: 1,000 for baird and 50,000 for mlp by default.")
    give_up_steps: Count = key(
        1_000_000,
        "A member whose episode has no limit and lasts this long is stopped, and marked. The default is "
        "100,000 with Gymnasium or mlp.",
        when={"episodes": "set"},
    )
    greedy_episodes: Whole = key(10, "Episodes after training, without exploring or learning.", when=_CONTROL, ge=0)
    greedy_steps: Count = key(5000, "Cut a greedy episode here, if the environment has no limit.", when=_CONTROL)
    keep_best: Count | None = key(
        None,
        "Try the greedy policy this many times, evenly over the run, and end with the weights that did best. "
        "greedy_return comes from further episodes.",
        when=_CONTROL,
    )

    def defaults(self) -> dict[str, Any]:
        env, agent, neural = self.env, self.agent, self.model.name == "mlp"
        found: dict[str, Any] = {"features.name": "raw" if neural else _OWN_FEATURES.get(env.name, "auto")}
        if env.id or env.factory:
            found["env.name"] = "gymnasium"
        elif env.path or env.state:
            found["env.name"] = "table"
        if env.name not in (*CHAINS, "table"):
            found["agent.name"] = "q" if neural else "sarsa"
        if env.name in ("random_walk", "boyan", "mountain_car"):
            found["agent.discount"] = 1.0
        if env.states >= 100:
            found["env.jump"] = env.states // 10
        if agent.name == "lstd":
            found["env.passes"] = 1
        if neural or env.name == "table" or (self.features.low, self.features.high) != (None, None):
            found["features.scale"] = True
        if neural or env.name == "gymnasium":
            found["give_up_steps"] = 100_000
        return found | self._default_length() | (self._neural_defaults() if neural else {})

    def _default_length(self) -> dict[str, int]:
        if self.env.name == "table":
            return {}
        if self.env.name == "baird" or self.model.name == "mlp":
            return {"steps": 1000 if self.env.name == "baird" else 50_000} if self.episodes is None else {}
        return {"episodes": 500} if self.steps is None else {}

    def _neural_defaults(self) -> dict[str, Any]:
        agent = self.agent
        found: dict[str, Any] = {"agent.lr": 1e-3}
        if agent.name == "sarsa":
            found["agent.replay.size"] = 5000  # Older steps hold the next actions of another policy.
        if agent.name != "q" and agent.replay.batch_size == 1:
            found |= {"agent.replay.size": 1, "agent.replay.start": 1, "agent.target_every": 1}
        if agent.name == "td":
            found["agent.target_every"] = 1
        return found

    def unused(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        if self.env.name != "table":
            idle |= dict.fromkeys((f"env.{name}" for name in TableConfig.model_fields), f"env.name is {self.env.name}")
        else:
            idle["env.max_episode_steps"] = "a log's episodes are played whole"
        if self.env.name in ("boyan", "baird") and self.features.name == "raw":
            idle |= {f"features.{name}": f"{self.env.name} has its own features" for name in ("low", "high", "scale")}
        if (self.episodes is None) != (self.steps is None):
            given, other = ("episodes", "steps") if self.steps is None else ("steps", "episodes")
            idle |= dict.fromkeys([other, "env.passes"], f"{given} sets the length of the run")
        if self.agent.final_lr is None and self.agent.final_epsilon is None:
            idle["agent.schedule"] = "neither agent.final_lr nor agent.final_epsilon is set"
        if not self.agent.controls and self.agent.epsilon > 0:
            idle["agent.epsilon"] = f"agent.name: {self.agent.name} only predicts, and does not explore"
        if self.model.name == "linear":
            idle["precision"] = "linear agents always use float64"
            if self.engine not in ("auto", "numba"):
                idle["engine"] = "linear agents run only on numba"
        return idle

    def metrics(self) -> dict[str, Literal["min", "max"]]:
        if self.agent.controls:
            returns = ["final_return", "return", *(["greedy_return"] if self.greedy_episodes else [])]
            return {**dict.fromkeys(returns, "max"), "episode_steps": "min", "td_error": "min"}
        known = ["value_rmse", "mean_value_rmse"] if self.env.name in CHAINS else []
        errors = ["return_error", "td_error"]
        if self.env.name == "table":  # Once rows repeat, return_error is an error on training rows.
            repeats = self.env.passes > 1 or self.episodes or self.steps
            errors.insert(0 if repeats else 2, "validation_error")
        return dict.fromkeys([*known, *errors], "min")

    def check(self) -> None:
        self._check_environment()
        self._check_agent()
        if self.episodes is not None and self.steps is not None:
            raise UserError(f"episodes: {self.episodes} and steps: {self.steps} are both given. Set one to null.")
        if self.episodes is None and self.steps is None and self.env.name != "table":
            raise UserError("episodes and steps are both null. Give one of them.")
        if self.keep_best and not self.greedy_episodes:
            raise UserError(f"keep_best: {self.keep_best} needs greedy_episodes above 0, to judge the weights by.")
        if self.model.name == "mlp":
            self.agent.replay.check(self.steps)

    def _check_environment(self) -> None:
        env = self.env
        if env.name == "gymnasium" and (env.id is None) == (env.factory is None):
            raise UserError("env.name: gymnasium needs either env.id, such as CartPole-v1, or env.factory, not both.")
        if env.name == "baird" and self.episodes is not None and env.max_episode_steps is None:
            raise UserError(f"episodes: {self.episodes} would never end, as baird has no terminal state. Give steps.")
        if env.name in (*CHAINS, "table") and self.agent.controls:
            raise UserError(
                f"agent.name: {self.agent.name} chooses actions, and env.name: {env.name} offers no choice. "
                "Use td, tdc or lstd."
            )

    def _check_agent(self) -> None:
        agent = self.agent
        if self.model.name == "mlp" and agent.name in ("tdc", "lstd"):
            raise UserError(f"agent.name: {agent.name} needs model.name: linear. With mlp, use td.")
        if self.model.name == "mlp" and agent.trace_decay > 0:
            raise UserError(f"agent.trace_decay: {agent.trace_decay} needs model.name: linear. With mlp it must be 0.")
        off_policy = agent.name not in ("td", "sarsa") or self.env.name == "baird" or self.env.ratio is not None
        if agent.trace == "true_online" and off_policy:
            raise UserError(
                "agent.trace: true_online is for sarsa, and td without importance ratios. Use accumulating."
            )
        ends = {"final_lr": agent.final_lr, "final_epsilon": agent.final_epsilon}
        ends["epsilon"] = None if agent.final_epsilon is None else agent.epsilon
        for name, value in ends.items():
            if agent.schedule == "geometric" and value == 0:
                raise UserError(f"agent.{name}: 0 cannot end or start a geometric schedule. Give a positive number.")
