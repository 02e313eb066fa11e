"""The building blocks of the schema: sections, keys, and the keys that every task has."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from fa_torch import limits

When = Mapping[str, tuple[Any, ...] | Literal["set"]]
REQUIRED: Any = PydanticUndefined


def key(
    default: Any,
    description: str,
    *,
    when: When | None = None,
    refers: Literal["file", "import"] | None = None,
    **bounds: Any,
) -> Any:
    """Declare a config key.

    when: the key applies only while each named key has one of the listed values, or with "set", any
        value but null. A dotted name starts from the top of the config; a plain one is a sibling.
    refers: the value is a path, or an import path, to be found beside the config.
    """
    extra: dict[str, Any] = {"when": dict(when or {}), "refers": refers}
    return Field(default, description=description, json_schema_extra=extra, **bounds)


def field_metadata(field: FieldInfo, name: Literal["when", "refers"]) -> Any:
    """What `key` recorded about a field."""
    return field.json_schema_extra.get(name) if isinstance(field.json_schema_extra, dict) else None


def _as_text(value: Any) -> Any:
    # A column may be called 2020 or true, which YAML does not hand over as text.
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


def _as_whole(value: Any) -> Any:
    if isinstance(value, int | float) and abs(value) >= 2**62:
        raise ValueError("should be below 2^62")
    return int(value) if isinstance(value, float) and value.is_integer() else value  # 1e5 rounds.


Name = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)]
Names = Annotated[list[Name], BeforeValidator(_as_list, json_schema_input_type=list[Name] | Name)]
Whole = Annotated[int, BeforeValidator(_as_whole)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_as_whole)]
Counts = Annotated[list[Count], BeforeValidator(_as_list, json_schema_input_type=list[Count] | Count)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
EngineName = Literal["auto", "module", "stacked", "numba", "triton"]
Probability = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A frozen group of keys that forbids unknown ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


def section(kind: type[Section], description: str, *, when: When | None = None) -> Any:
    """Declare a section that may be left out."""
    extra: dict[str, Any] = {"when": dict(when or {})}
    return Field(default_factory=kind, description=description, json_schema_extra=extra)


def subsection(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, if it holds one."""
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def walk(kind: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every section and key by its dotted name, each section before its keys."""
    for name, field in kind.model_fields.items():
        yield prefix + name, field
        if inner := subsection(field):
            yield from walk(inner, f"{prefix}{name}.")


def _as_duration(value: Any) -> Any:
    text = _as_text(value)
    if isinstance(text, str) and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError("should be minutes, HH:MM:SS or D-HH:MM:SS")
    return text


class ClusterConfig(Section):
    partition: Name | None = key(None, "Slurm partition.")
    account: Name | None = key(None, "Account to charge.")
    time: Annotated[str, BeforeValidator(_as_duration)] = key(
        "1:00:00", "Time limit of one job, in Slurm's spelling. A job that reaches it is requeued."
    )
    gpus: Literal[0, 1] = key(0, "GPUs per job. For more GPUs, ask for more jobs.")
    cpus: Count = key(2, "CPU cores per job.")
    memory: Name | None = key(None, "Memory per job, such as 16G. Stacks are sized to fit it.")
    jobs: Count = key(1, "Most jobs in the array; there are never more jobs than stacks.", le=1000)
    setup: Names = key([], "Shell lines that run before each job, such as `module load cuda`.")
    options: dict[str, str | int | bool] = key({}, "Further sbatch options, by their long names.")
    warning_seconds: Count = key(90, "How long before the time limit a job saves and requeues.")

    def memory_bytes(self) -> int | None:
        """What a job asks Slurm for. None leaves it to the partition, and so does 0, which means a whole node."""
        options = {name.lstrip("-"): value for name, value in self.options.items()}
        for request, count in ((self.memory or options.get("mem"), 1), (options.get("mem-per-cpu"), self.cpus)):
            if size := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", str(request).upper()):
                return int(size[1]) * count << 10 * " KMGT".index(size[2] or "M") or None
        return None


class SearchConfig(Section):
    samples: Count | None = key(
        None,
        "How many settings to draw from the sweep's sampled ranges. By default 27, or as many as `minutes` allows.",
        le=limits.SETTINGS,
    )
    halving: Annotated[int, Field(ge=2), BeforeValidator(_as_whole)] | None = key(
        None, "Successive halving: at each rung, the best one in this many settings goes on. 3 is usual."
    )
    minutes: Positive | None = key(None, "Time budget of the whole run, refit and report included.")


class TaskConfig(Section):
    """The keys of every task. One validated instance describes one setting."""

    # Keys, or whole sections, that all settings of a study must share.
    unsweepable: ClassVar[tuple[str, ...]] = (
        *("task", "seed", "seeds", "device", "select", "report", "checkpoint_seconds"),
        *("search", "cluster", "engine", "precision", "parallel"),
    )
    rivals: ClassVar[dict[str, str]] = {}  # An override of the first key takes the place of the second.

    task: str = key(REQUIRED, "regression, classification, bandit, offpolicy or td.")
    seed: Whole = key(0, "First seed. Splits depend on it alone.", ge=0, lt=2**62)
    seeds: Count = key(1, "How many seeds each setting trains: seed, seed + 1, ...", le=limits.MEMBERS)
    device: Literal["auto", "cpu", "cuda"] = key("auto", "Where to compute. auto weighs the size of the work.")
    precision: Literal["float32", "float64", "tf32", "bfloat16"] = key(
        "float32", "Arithmetic of gradient training. Exact solvers always use float64."
    )
    engine: EngineName = key("auto", "What takes the gradient steps. auto picks the fastest that can do the work.")
    select: str | None = key(None, "Metric that picks the best setting. Each task has its default.")
    report: bool = key(True, "Write report.html and the figures.")
    checkpoint_seconds: NonNegative = key(30.0, "Time between checkpoints.")
    parallel: Literal["auto", "members", "data"] = key(
        "auto", "What torchrun's ranks share out. auto shares each minibatch when there is only one member."
    )
    search: SearchConfig = section(SearchConfig, "How the sweep's settings are drawn, and how much work they get.")
    cluster: ClusterConfig = section(ClusterConfig, "Resources for `fa-torch submit`.")

    def defaults(self) -> dict[str, Any]:
        """Defaults that depend on other keys, by dotted name. They never replace a given value."""
        return {}

    def unused(self) -> dict[str, str]:
        """Keys or sections that do not apply for a reason that `when` cannot state, each with that reason."""
        return {}

    def metrics(self) -> dict[str, Literal["min", "max"]]:
        """What `select` may name, and which way is better. The first is its default."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise a UserError for keys that are valid alone but not together."""
