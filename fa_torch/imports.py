"""Find a user's own class or function by its import path."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fa_torch.errors import UserError


def find(path: str, key: str) -> Callable[..., Any]:
    """Import `module:name` or `FOLDER/module:name`. Reading a config adds the folder that holds the module."""
    place, _, name = path.rpartition(":")
    if not place or not name:
        raise UserError(f"{key}: {path!r} should be module:name, such as my_models:Net.")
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
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(f"{key}: cannot import {path} ({error}). Put the module beside the config.") from error
    if not callable(found):
        raise UserError(f"{key}: {path} is not a class or a function.")
    return found  # type: ignore[no-any-return]
