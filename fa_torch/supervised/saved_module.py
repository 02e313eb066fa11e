"""What model/ keeps of a user's module: a copy of its source, and its outputs for a few made-up rows."""

import ast
import os
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array
from fa_torch.config.supervised import ModelConfig
from fa_torch.errors import UserError
from fa_torch.imports import module_file, split_path
from fa_torch.storage.files import read_arrays, replacing, write_arrays
from fa_torch.study.trust import SOURCES, Code, model_factory

_PROBES = "probes.safetensors"
_N_PROBES = 32
_TOLERANCE = 1e-4  # Of a row's largest output, or of 1. Another processor rounds float32 differently.


def _source_files(folder: Path, module: str) -> list[Path]:
    """The module's file, and those in the same folder that its import statements reach."""
    found, waiting = list[Path](), [module]
    while waiting:
        name = waiting.pop()
        if "." in name:
            waiting.append(name.rpartition(".")[0])
        path = module_file(folder, name)
        if path is None or (file := path.relative_to(folder)) in found or file.parts[0] == "fa_torch":
            continue
        found.append(file)
        with suppress(SyntaxError, ImportError):  # Python would not have imported such a file either.
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    waiting += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    parent = resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
                    waiting += [f"{parent}.{alias.name}" for alias in node.names]
    return sorted(found)


def _write_sources(path: Path, folder: Path, module: str) -> None:
    files = _source_files(folder, module)
    with replacing(path) as draft, ZipFile(draft, "w") as archive:
        for package in sorted({parent for file in files for parent in file.parents[:-1]}):
            archive.mkdir(package.as_posix())  # A package without __init__.py is found by this entry.
        for file in files:
            archive.writestr(ZipInfo(file.as_posix()), (folder / file).read_bytes())


@torch.no_grad()
def _outputs(module: nn.Module, inputs: Array) -> Array:
    """The user's own outputs, before they are put in the data's units. Random draws are the same each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        x = torch.tensor(inputs, dtype=next(module.parameters()).dtype)
        return module.get_submodule("inner")(x).reshape(len(x), -1).double().numpy()  # type: ignore[no-any-return]


def _agree(found: Array, expected: Array) -> bool:
    size = np.abs(expected).max(axis=1, keepdims=True, initial=1, where=np.isfinite(expected))
    return np.allclose(found / size, expected / size, rtol=0, atol=_TOLERANCE, equal_nan=True)


def _write_probes(path: Path, module: nn.Module, width: int) -> None:
    inputs = np.random.default_rng(0).normal(size=(_N_PROBES, width)) * np.geomspace(0.3, 10, _N_PROBES)[:, None]
    inputs[::4] = abs(inputs[::4])  # For a module that takes logarithms or roots.
    try:
        outputs = _outputs(module, inputs)
    except Exception:  # It takes only some values, perhaps as indices. Every module has been tried on zeros.
        outputs = _outputs(module, inputs := np.zeros((2, width)))
    repeats = _agree(_outputs(module, inputs), outputs)  # Not so if it draws from a generator of its own.
    write_arrays(path, {"inputs": inputs, "outputs": outputs} if repeats else {})


def save_module(folder: Path, module: nn.Module, model: ModelConfig, width: int) -> dict[str, Any]:
    """Write what a user's module needs in the model/ folder. Returns the `model` section to store there."""
    section = model.model_dump()
    if model.factory is not None:
        _write_probes(folder / _PROBES, module, width)
        index, name, function = split_path(model.factory)
        (folder / SOURCES).unlink(missing_ok=True)
        if index is not None:
            _write_sources(folder / SOURCES, index, name)
            run = folder.parent.resolve()  # On Windows no relative path leads to another drive.
            index = Path(os.path.relpath(index, run) if index.drive == run.drive else ".")
            section["factory"] = f"{index.as_posix()}/{name}:{function}"
            Code.stored(folder.parent, section["factory"], model.kwargs).remember()
    return section


def saved_config(folder: Path, section: dict[str, Any]) -> ModelConfig:
    """The stored `model` section, with the import path under which its module is found on this machine."""
    return ModelConfig.model_validate(section | {"factory": model_factory(folder.parent)})


def check_module(folder: Path, module: nn.Module, model: ModelConfig) -> None:
    """Refuse a user's module that no longer computes what it did. A run from version 0.1 has no probes."""
    if model.factory is None or not ((folder / _PROBES).exists() or (folder / SOURCES).exists()):
        return
    probes, _ = read_arrays(folder / _PROBES)
    with suppress(Exception):  # It gave these outputs once, so an error is a change too.
        if not probes or _agree(_outputs(module, probes["inputs"]), probes["outputs"]):
            return
    copy = f" Moved out of its project, the run uses the source as it was trained, in model/{SOURCES}."
    raise UserError(
        f"{model.factory} now computes something else than when {folder.parent} was trained. "
        f"Undo the change to it or to what it imports, or train again into a new folder."
        f"{copy if (folder / SOURCES).exists() else ''}"
    )
