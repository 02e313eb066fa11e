"""The config reference and the JSON Schema, both made from the schema."""

import json
import re
from typing import Any

from pydantic.json_schema import models_json_schema

from fa_torch.config import keys, text
from fa_torch.config.section import Section, TaskConfig, field_metadata, subsection
from fa_torch.config.table import TableConfig
from fa_torch.config.tasks import SCHEMAS, schema_of

_SWEEP = "A grid of dotted keys, each with a list, {log: [low, high]} or {uniform: [low, high]}; or a list of grids."
_OPENING = """# Config reference

<!-- Made by scripts/generate. Edit the descriptions in fa_torch/config/ instead. -->

A config is a YAML file or a Python dict. A key that is unknown, given twice, of the wrong type, or of no use to
any setting is refused before work starts. `1e-3` is a number; `no`, `007` and `12:00:00` are text.
Paths lie beside the config file, or in the working folder when they come from an override or a dict.

`sweep` is a grid, such as `{fit.lr: [1e-3, 1e-2], model.hidden: [[64], [64, 64]]}`, or a list of grids.
`{log: [1e-4, 1], count: 9}` and `{uniform: [0, 1], count: 5}` stand for lists; without `count`, a range is
[sampled](search.md). A value may be a whole section, which is laid over the config's
own; keys that do not apply to a setting are left out of it, and settings that are then alike count once.
`task`, `seed`, the target, `validation` and the other keys of every task cannot be swept.

An override `KEY=VALUE` takes a YAML value and holds for every setting, so it replaces a sweep of that key.
`model={name: linear}` replaces a section, `sweep.fit.lr=[0.1, 1]` one list, and `sweep=null` the whole sweep.
`steps` replaces `episodes`, and the reverse.

For completion in an editor, run `fa-torch schema > fa_torch.schema.json`, and start a config with
`# yaml-language-server: $schema=fa_torch.schema.json`.
"""


def _tasks() -> dict[type[TaskConfig], list[str]]:
    found: dict[type[TaskConfig], list[str]] = {}
    for task in SCHEMAS:
        found.setdefault(schema_of(task), []).append(task)
    return found


def _rows(schema: type[Section], names: list[str]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name in names:
        field = keys.fields(schema)[name]
        words = field.description or ""
        choices = [
            w for group in re.findall(r"Literal\[(.*?)\]", str(field.annotation)) for w in re.findall("'(.*?)'", group)
        ]
        words += f" Takes {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
        for other, wanted in (field_metadata(field, "when") or {}).items():
            words += f" Only if `{other}` is {'set' if wanted == 'set' else ' or '.join(map(str, wanted))}."
        default = "" if subsection(field) else "required" if field.is_required() else f"`{text.inline(field.default)}`"
        cells = (f"**`{name}`**" if subsection(field) else f"`{name}`", default, words.strip())
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def markdown() -> str:
    common = keys.fields(TaskConfig)
    parts = [_OPENING, "## Every task\n", _rows(TaskConfig, list(common))]
    parts += [
        "## Reading a table\n",
        "Each section that names a table takes these.\n",
        _rows(TableConfig, list(keys.fields(TableConfig))),
    ]
    for schema, tasks in _tasks().items():
        fields = keys.fields(schema)
        tables = [name for name, field in fields.items() if issubclass(subsection(field) or Section, TableConfig)]
        shared = {*common, *(f"{name}.{key}" for name in tables for key in TableConfig.model_fields)}
        parts += [f"## {' and '.join(tasks)}\n", _rows(schema, [name for name in fields if name not in shared])]
    return "\n".join(parts)


def _without_traits(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _without_traits(item) for name, item in node.items() if name not in ("when", "refers", "title")}
    return [_without_traits(item) for item in node] if isinstance(node, list) else node


def json_schema() -> str:
    schemas = _tasks()
    _, document = models_json_schema([(schema, "validation") for schema in schemas])
    branches = []
    for schema, tasks in schemas.items():
        sweep = {"description": _SWEEP, "type": ["object", "array", "null"]}
        document["$defs"][schema.__name__]["properties"]["sweep"] = sweep
        branches.append(
            {"if": {"properties": {"task": {"enum": tasks}}}, "then": {"$ref": f"#/$defs/{schema.__name__}"}}
        )
    top = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "required": ["task"]}
    whole = {**top, "properties": {"task": {"enum": list(SCHEMAS)}}, "allOf": branches, **_without_traits(document)}
    return json.dumps(whole, separators=(",", ":")) + "\n"
