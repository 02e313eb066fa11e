"""Atomic writes, safe from a crash or full disk, in formats that run no code when read."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fa_torch.arrays import State
from fa_torch.errors import UserError

RESTORE = "Copy it again from the original run, or train again into a new folder."


def damaged(path: Path, why: object, remedy: str = RESTORE) -> UserError:
    return UserError(f"{path} is missing or damaged ({getattr(why, 'strerror', None) or why}). {remedy}")


@contextmanager
def interpreting(path: Path, remedy: str = RESTORE) -> Iterator[None]:
    """Wraps the use of stored values: a file that parses may still lack one, or have the wrong type."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        why = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if path.is_dir():
            raise UserError(f"a file in {path} seems damaged ({why}). {remedy}") from error
        raise damaged(path, why, remedy) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the path's place only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)  # It might be a link to some other file.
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


def check_format(path: Path, found: Any, newest: int | None, remedy: str = RESTORE) -> None:
    if not isinstance(found, int):
        raise damaged(path, "it has no format number, so fa_torch may not have written it", remedy)
    if newest is not None and found > newest:
        raise UserError(f"{path} has format {found}, and this fa_torch reads up to {newest}. Upgrade fa_torch.")


def read_json(path: Path, newest: int | None = 1, remedy: str = RESTORE) -> dict[str, Any]:
    """A stored document, whose `format` must be one that this version knows. None accepts any."""
    try:
        document = dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise damaged(path, error, remedy) from None
    check_format(path, document.get("format"), newest, remedy)
    return document


def _checksum(arrays: State) -> str:
    """safetensors notices a wrong length, but not a block of zeros such as a crash or a broken copy leaves."""
    digest = xxhash.xxh3_64()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_arrays(path: Path, arrays: State, header: dict[str, Any] | None = None) -> None:
    with replacing(path) as draft:
        whole = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        save_file(whole, draft, metadata={"header": json.dumps({**(header or {}), "checksum": _checksum(whole)})})
        draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner reads.


def read_arrays(path: Path, only_header: bool = False, remedy: str = RESTORE) -> tuple[State, dict[str, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            names = [] if only_header else file.keys()
            arrays = {name: np.array(file.get_tensor(name)) for name in names}
            header = dict(json.loads(file.metadata()["header"]))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error, remedy) from None
    if (checksum := header.pop("checksum", None)) and not only_header and checksum != _checksum(arrays):
        raise damaged(path, "its checksum is wrong", remedy)
    return arrays, header
