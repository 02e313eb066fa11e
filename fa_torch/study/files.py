"""Writes that a crash or a full disk cannot tear, in formats that run no code when read."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fa_torch.arrays import State
from fa_torch.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the path's place only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _strict(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    """Standard JSON: a number that is not finite becomes null."""
    write_text(path, json.dumps(_strict(value), indent=1, ensure_ascii=False) + "\n")


def check_format(path: Path, found: Any, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise UserError(f"{path} has format {found}, and this fa_torch reads up to {newest}. Upgrade fa_torch.")


def read_json(path: Path, newest: int = 1) -> dict[str, Any]:
    """A stored document, whose `format` must be one that this version knows."""
    try:
        document = dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    check_format(path, document.get("format"), newest)
    return document


def write_arrays(path: Path, arrays: State, header: dict[str, Any] | None = None) -> None:
    with replacing(path) as draft:
        whole = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        save_file(whole, draft, metadata={"header": json.dumps(header or {})})
        draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner reads.


def read_arrays(path: Path, only_header: bool = False) -> tuple[State, dict[str, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            names = [] if only_header else file.keys()
            return {name: np.array(file.get_tensor(name)) for name in names}, json.loads(file.metadata()["header"])
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged ({error}).") from None
