"""Find a user's own class or function by its import path."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fa_torch.errors import UserError

_folders: list[Path] = []  # Those that users' modules came from, the latest last.


def split_path(path: str) -> tuple[Path | None, str, str]:
    """`FOLDER/module:name` in its parts. An installed module has no folder."""
    place, _, name = path.rpartition(":")
    folder, module = os.path.split(place)
    return Path(folder) if folder else None, module.removesuffix(".py"), name


def is_in(folder: Path, module: str) -> bool:
    top = folder / module.partition(".")[0]
    return top.is_dir() or top.with_suffix(".py").is_file()


def module_file(folder: Path, module: str) -> Path | None:
    """The file that Python would import for a dotted name."""
    stem = folder.joinpath(*module.split("."))
    return next((file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()), None)


def file_hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _home(name: str) -> Path | None:
    """The folder from which a top-level module or package was imported."""
    if not isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
        return None
    return Path(file).parents[Path(file).name == "__init__.py"]


def _unload_same_named_modules(folder: Path, top: str) -> None:
    """Another config may have had modules of the same names as this folder's."""
    stale = {top} if _home(top) not in (None, folder) else set()
    if _folders[-1:] != [folder]:
        others = set(_folders) - {folder}
        names = [name for name in list(sys.modules) if others and "." not in name and _home(name) in others]
        stale |= {name for name in names if name != "fa_torch" and PathFinder.find_spec(name, [str(folder)])}
        _folders.append(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] in stale] if stale else ():
        del sys.modules[name]


def load_module(place: str, key: str) -> ModuleType:
    """Import `module` or `FOLDER/module`. Reading a config adds the folder that holds the module."""
    folder, module = Path(place).parent, Path(place).name.removesuffix(".py")
    if folder.parts:
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        _unload_same_named_modules(folder, module.partition(".")[0])
    try:
        return importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"{key}: cannot import {place} ({error}). Put the module beside the config.") from error
    except OSError as error:
        stored = " This is the run's copy. To use the module in its project, add --trust." * (folder.suffix == ".zip")
        raise UserError(f"{key}: cannot import {place} ({error}).{stored}") from error


def find(path: str, key: str) -> Callable[..., Any]:
    """The class or function at `module:name`."""
    place, _, name = path.rpartition(":")
    if not place or not name:
        raise UserError(f"{key}: {path!r} should be module:name, such as my_models:Net.")
    module = load_module(place, key)
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{key}: {module.__name__} has no class or function {name}.")
    return found  # type: ignore[no-any-return]


def source_hash(path: str | None) -> str:
    """Of the module that an import path names, if that is a user's own file. An edit makes it another study."""
    if path is None or not Path(path).is_absolute():
        return ""
    folder, module, _ = split_path(path)
    return file_hash(file) if folder and (file := module_file(folder, module)) else ""
