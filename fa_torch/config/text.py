"""YAML as people mean it: 1e-3 is a number, 12:00:00 and `no` are text, and no key may come twice."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fa_torch import limits
from fa_torch.errors import UserError

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,40})",
    "float": r"[-+]?((\d[\d_]*\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}


class _Scalars(yaml.resolver.BaseResolver):
    pass


for _name, _pattern in _SCALARS.items():
    _Scalars.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$", re.ASCII), None)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = _Scalars.yaml_implicit_resolvers


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text this reader, or one that follows YAML 1.1, would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> Any:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence(_TAG + "seq", data, flow_style=flat or self.default_flow_style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_implicit_resolver(_TAG + "float", re.compile(f"(?:{_SCALARS['float']})$"), None)


class _Budget:
    """Counts values as aliases repeat them, so that a small file cannot unfold into a huge config."""

    def __init__(self) -> None:
        self.left = limits.CONFIG_VALUES

    def spend(self, path: tuple[str, ...]) -> None:
        self.left -= 1
        if len(path) > limits.CONFIG_DEPTH:
            raise UserError(f"{path[0]} nests more than {limits.CONFIG_DEPTH} levels deep, or holds itself.")
        if self.left < 0:
            raise UserError(f"{path[0]} takes the config past {limits.CONFIG_VALUES:,} values, counting aliases.")


def _inspect(node: yaml.Node, path: tuple[str, ...], budget: _Budget) -> None:
    budget.spend(path)
    if isinstance(node, yaml.SequenceNode):
        for place, item in enumerate(node.value):
            _inspect(item, (*path, str(place)), budget)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for name, item in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"line {line}: a key should be a plain name.")
            if name.value in lines:
                dotted = ".".join((*path, name.value))
                raise UserError(f"{dotted} is given twice, on lines {lines[name.value]} and {line}. Keep one.")
            lines[name.value] = line
            _inspect(item, (*path, name.value), budget)


def parse(text: str) -> Any:
    try:
        loader = _Loader(text)
        if (node := loader.get_single_node()) is None:
            return None
        _inspect(node, (), _Budget())
        return loader.construct_document(node)
    except RecursionError:
        raise UserError(f"the config nests more than {limits.CONFIG_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if odd := re.search(r"^[^#\n]*?(^ *|:)[\xa0\u202f\u3000]", text, re.MULTILINE):
            line = text.count("\n", 0, odd.end()) + 1
            hint += f" Line {line} has a no-break or wide space, as pasted text may. Type a plain space there."
        raise UserError(f"{place}not valid YAML: {error.problem}.{hint}") from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"not valid YAML: {error}") from None


def read(path: Path) -> Any:
    from charset_normalizer import from_bytes

    try:
        with path.open("rb") as file:
            data = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read this config: {error.strerror}.") from None
    if len(data) > limits.CONFIG_BYTES:
        raise UserError(f"a config may have at most {limits.CONFIG_BYTES:,} bytes. Is this the right file?")
    decoded = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if decoded is None:
        raise UserError("this is not a text file. Save the config as UTF-8.")
    return parse(str(decoded))


def plain(value: Any, path: tuple[str, ...] = (), budget: _Budget | None = None) -> Any:
    """A copy of a config from Python in YAML's own types, with no tuples, paths or NumPy values."""
    budget = budget or _Budget()
    budget.spend(path)
    if isinstance(value, Mapping):
        return {name: plain(item, (*path, str(name)), budget) for name, item in value.items()}
    if type(value).__module__ == "numpy":
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item, (*path, str(place)), budget) for place, item in enumerate(value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=False)


def inline(value: Any) -> str:
    """A value on one line, as it could be typed in a config."""
    if isinstance(value, float):
        return repr(value)
    text = yaml.dump([value], Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=True, width=10**9)
    return text.strip()[1:-1]
