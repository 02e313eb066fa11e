"""A config as dotted keys: checking them against a schema, and finding which of them apply."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from fa_torch.config.section import Section, field_metadata, subsection, walk
from fa_torch.config.text import plain
from fa_torch.errors import UserError, suggest

S = TypeVar("S", bound=Section)
Flat = dict[str, Any]  # Dotted key -> value.


@cache
def fields(schema: type[Section]) -> dict[str, FieldInfo]:
    return dict(walk(schema))


@cache
def leaves(schema: type[Section]) -> tuple[str, ...]:
    return tuple(name for name, field in fields(schema).items() if not subsection(field))


def within(name: str, section: str) -> bool:
    return name == section or name.startswith(section + ".")


@cache
def owner(schema: type[Section], name: str) -> str:
    """The schema's key for a dotted name, which may go on into a free mapping, as env.kwargs.size does."""
    known = fields(schema)
    if name in known:
        return name
    for leaf in leaves(schema):
        if within(name, leaf) and get_origin(known[leaf].annotation) is dict:
            return leaf
    parent, _, last = name.rpartition(".")
    siblings = [key for key in known if key.rpartition(".")[0] == parent] + ([] if parent else ["sweep"])
    hint = suggest(name, siblings or known)
    if hint.startswith("Choose") and (same := [key for key in known if key.rpartition(".")[2] == last]):
        hint = f"Did you mean {same[0]}?"
    raise UserError(f"{name} is not a setting. {hint}")


def flatten(schema: type[Section], tree: Mapping[Any, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for short, value in tree.items():
        name = f"{prefix}{short}"
        inner = subsection(fields(schema)[owner(schema, name)])
        if inner and isinstance(value, str) and "name" in inner.model_fields:
            value = {"name": value}
        if inner and not isinstance(value, Mapping | None):
            example = next(iter(inner.model_fields))
            raise UserError(f"{name}: {value!r} should be a section of keys, such as {{{example}: ...}}.")
        found = flatten(schema, value or {}, f"{name}.") if inner else {name: value}
        if twice := found.keys() & flat.keys():
            raise UserError(f"{twice.pop()} is given twice. Keep one.")
        flat |= found
    return flat


def unflatten(schema: type[Section], flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name in sorted(flat, key=lambda name: owner(schema, name) != name):  # A mapping before its entries.
        leaf = owner(schema, name)
        *sections, last = leaf.split(".")
        place = tree
        for section in sections:
            place = place.setdefault(section, {})
        if leaf == name:
            place[last] = flat[name]
        elif isinstance(place.setdefault(last, {}), dict):
            place[last] = place[last] | {name[len(leaf) + 1 :]: flat[name]}
    return tree


def with_absolute_paths(schema: type[Section], name: str, value: Any, folder: Path) -> Any:
    """A key's value, with any paths in it made absolute, so that it means the same from everywhere."""
    field = fields(schema)[owner(schema, name)]
    if subsection(field) and isinstance(value, Mapping):
        return {short: with_absolute_paths(schema, f"{name}.{short}", item, folder) for short, item in value.items()}
    if not isinstance(value, str) or not field_metadata(field, "refers"):
        return value
    if field_metadata(field, "refers") == "file":
        return value if "://" in value else os.path.abspath(folder / os.path.expanduser(value))
    place = Path(value.rpartition(":")[0])
    top = folder / place.parent / place.name.partition(".")[0]
    if place.name and (top.is_dir() or top.with_suffix(".py").is_file()):
        return os.path.abspath(folder / value)
    return value


def _explain(schema: type[Section], error: ValidationError) -> str:
    problems: dict[str, tuple[Any, list[str]]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        name = next(n for end in range(len(parts), 0, -1) if (n := ".".join(parts[:end])) in fields(schema))
        if problem["type"] == "missing":
            return f"{name} is required. {fields(schema)[name].description}"
        wanted = problem["msg"].removeprefix("Input ").removeprefix("Value error, ").replace("a valid ", "a ")
        wanted = wanted.replace("a integer", "a whole number").replace("a boolean", "true or false")
        if isinstance(given := problem["input"], str) and "number" in wanted and given.replace(".", "", 1).isdigit():
            wanted += ", without quotes"
        problems.setdefault(name, (problem["input"], []))[1].append(wanted.replace("a string", "text"))
    for name, (_, wants) in problems.items():
        wants += ["null"] * (type(None) in get_args(fields(schema)[name].annotation))
    return "\n".join(
        f"{name}: {repr(value)[:80]} {', or '.join([wants[0], *(w.removeprefix('should be ') for w in wants[1:])])}."
        for name, (value, wants) in problems.items()
    )


def validate(schema: type[S], flat: Flat) -> S:
    try:
        return schema.model_validate(unflatten(schema, flat))
    except ValidationError as error:
        raise UserError(_explain(schema, error)) from None


def values(config: Section, prefix: str = "") -> Flat:
    """Every key of a validated config."""
    flat: Flat = {}
    for name, value in config.__dict__.items():
        flat |= values(value, f"{prefix}{name}.") if isinstance(value, Section) else {prefix + name: value}
    return flat


@cache
def conditions(schema: type[Section]) -> list[tuple[str, str, Any]]:
    """(key or section, the key that it depends on, the values that let it apply)."""
    return [
        (name, other if "." in other or "." not in name else f"{name.rpartition('.')[0]}.{other}", wanted)
        for name, field in fields(schema).items()
        for other, wanted in (field_metadata(field, "when") or {}).items()
    ]


@cache
def _under(schema: type[Section], name: str) -> list[str]:
    return [leaf for leaf in leaves(schema) if within(leaf, name)]


def idle_keys(config: Section, besides: Mapping[str, str]) -> dict[str, str]:
    """The keys that do not apply to this config, each with the reason. `besides` gives further ones."""
    schema, flat = type(config), values(config)
    idle = {leaf: reason for name, reason in besides.items() for leaf in _under(schema, name)}
    while True:
        count = len(idle)
        for name, other, wanted in conditions(schema):
            if other in idle:
                reason = idle[other]
            elif flat[other] is None if wanted == "set" else flat[other] not in wanted:
                choices = "set" if wanted == "set" else " or ".join(map(str, wanted))
                reason = f"it applies only when {other} is {choices}"
            else:
                continue
            for leaf in _under(schema, name):
                idle.setdefault(leaf, reason)
        if len(idle) == count:
            return idle


def apply_defaults(
    schema: type[S], given: Flat, defaults: Callable[[S], Flat], unused: Callable[[S], Mapping[str, str]]
) -> tuple[S, dict[str, str]]:
    """Validate, fill in the defaults that depend on other keys, and reset the keys that do not apply.

    Returns the config, and the keys that do not apply to it with their reasons.
    """
    filled: Flat = {}
    config = validate(schema, given)
    while (wanted := defaults(config)) != filled:  # One default may depend on another.
        filled = wanted
        config = validate(schema, filled | given)
    idle = idle_keys(config, unused(config))
    kept = {name: value for name, value in given.items() if owner(schema, name) not in idle}
    return (config, idle) if len(kept) == len(given) else (apply_defaults(schema, kept, defaults, unused)[0], idle)


def unused_key(name: str, value: Any, reason: str) -> UserError:
    return UserError(f"{name}: {value!r} would not be used: {reason}. Change that, or remove {name}.")


def from_keywords(schema: type[S], keywords: Mapping[str, Any], defaults: Callable[[S], Flat] = lambda _: {}) -> S:
    """One section from Python keywords, checked as a config file's would be."""
    given = flatten(schema, plain(keywords))
    config, idle = apply_defaults(schema, given, defaults, lambda _: {})
    for name, value in given.items():
        if owner(schema, name) in idle and value is not None:
            raise unused_key(name, value, idle[owner(schema, name)])
    return config
