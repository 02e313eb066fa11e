"""Find a user's own class or function by its import path."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fa_torch.errors import UserError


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


def load_module(place: str, key: str) -> ModuleType:
    """Import `module` or `FOLDER/module`. Reading a config adds the folder that holds the module."""
    folder, module = Path(place).parent, Path(place).name.removesuffix(".py")
    if folder.parts:
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        top = module.partition(".")[0]
        loaded = getattr(sys.modules.get(top), "__file__", None)
        if loaded and Path(loaded) not in (folder / f"{top}.py", folder / top / "__init__.py"):
            # Another config had a module of the same name.
            for stale in [known for known in sys.modules if known.partition(".")[0] == top]:
                del sys.modules[stale]
    try:
        return importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"{key}: cannot import {place} ({error}). Put the module beside the config.") from error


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
    module = sys.modules[split_path(path)[1]]
    return file_hash(Path(module.__file__)) if module.__file__ else ""
