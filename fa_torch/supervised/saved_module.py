"""What model/ keeps of a user's code: a copy of its sources, and the module's outputs for a few made-up rows."""

import ast
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array
from fa_torch.config.supervised import ModelConfig, SupervisedConfig
from fa_torch.data.encoding import Encoder, TensorEncoder
from fa_torch.errors import UserError
from fa_torch.imports import file_hash, module_file, source_hash, split_path
from fa_torch.storage.files import read_arrays, replacing, write_arrays
from fa_torch.study.folder import home_folder
from fa_torch.study.trust import SOURCES, Code, model_factory
from fa_torch.supervised.fitted import as_input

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


def _sources(factory: str) -> tuple[Path, list[Path]]:
    """The folder of a user's factory, and its files in that. An installed one has none."""
    folder, module, _ = split_path(factory)
    return (folder, _source_files(folder, module)) if folder else (Path(), [])


def sources_fingerprint(configs: Iterable[SupervisedConfig]) -> str:
    """Changes when the user edits the code that these settings name."""
    named = {pair for config in configs for pair in config.factories().items()}
    if all(section == "model" for section, _ in named):  # Runs of version 0.1 recorded only the module's own file.
        return "".join(sorted({source_hash(factory) for _, factory in named}))
    found = (_sources(factory) for _, factory in named)
    return "".join(sorted({file_hash(folder / file) for folder, files in found for file in files}))


def _write_sources(path: Path, factories: dict[str, str]) -> None:
    """The first factory's folder is the archive's root. Any other folder goes under its section's name."""
    prefixes, entries = dict[Path, Path](), dict[Path, Path]()
    for section, factory in factories.items():
        folder, files = _sources(factory)
        for file in files:
            entries[prefixes.setdefault(folder, Path(f"{section}.factory" if prefixes else "")) / file] = folder / file
    path.unlink(missing_ok=True)
    if entries:
        with replacing(path) as draft, ZipFile(draft, "w") as archive:
            for package in sorted({parent for name in entries for parent in name.parents[:-1]}):
                archive.mkdir(package.as_posix())  # A package without __init__.py is found by this entry.
            for name, file in entries.items():
                archive.writestr(ZipInfo(name.as_posix()), file.read_bytes())


@torch.no_grad()
def _outputs(module: nn.Module, inputs: Array) -> Array:
    """The user's own outputs, before they are put in the data's units. Random draws are the same each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        x = as_input(inputs, next(module.parameters()).dtype)
        return module.get_submodule("inner")(x).reshape(len(x), -1).double().numpy()  # type: ignore[no-any-return]


def _agree(found: Array, expected: Array) -> bool:
    size = np.abs(expected).max(axis=1, keepdims=True, initial=1, where=np.isfinite(expected))
    return np.allclose(found / size, expected / size, rtol=0, atol=_TOLERANCE, equal_nan=True)


def _write_probes(path: Path, module: nn.Module, encoder: Encoder) -> None:
    inputs = encoder.examples
    if not isinstance(encoder, TensorEncoder):
        sizes = np.geomspace(0.3, 10, _N_PROBES)[:, None]
        inputs = np.random.default_rng(0).normal(size=(_N_PROBES, encoder.width)) * sizes
        inputs[::4] = abs(inputs[::4])  # For a module that takes logarithms or roots.
    try:
        outputs = _outputs(module, inputs)
    except Exception:  # It takes only some values, perhaps as indices. Every module has been tried on the examples.
        outputs = _outputs(module, inputs := encoder.examples)
    repeats = _agree(_outputs(module, inputs), outputs)  # False if it draws from a generator of its own.
    write_arrays(path, {"inputs": inputs, "outputs": outputs} if repeats else {})


def save_module(
    folder: Path, module: nn.Module, model: ModelConfig, encoder: Encoder, factories: dict[str, str]
) -> dict[str, Any]:
    """Write what a user's module needs in the model/ folder. Returns the `model` section to store there."""
    section = model.model_dump()
    _write_sources(folder / SOURCES, factories)
    if model.factory is not None:
        _write_probes(folder / _PROBES, module, encoder)
        home, name, function = split_path(model.factory)
        if home is not None:
            run = home_folder(folder.parent).resolve()  # On Windows no relative path leads to another drive.
            home = Path(os.path.relpath(home, run) if home.drive == run.drive else ".")
            section["factory"] = f"{home.as_posix()}/{name}:{function}"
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
