"""A command's output replaces only an earlier output of its own kind."""

import csv
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

from fa_torch.errors import UserError
from fa_torch.study.folder import owns

COMPARISON_TITLE = "Comparison of runs"
_START_BYTES = 2**24  # Room for the header of the widest table.


def _check(path: Path, kind: str, is_of_kind: Callable[[str], bool]) -> None:
    for folder in path.resolve().parents:
        if (folder / "study.json").is_file() and owns(folder, path):
            raise UserError(f"--out {path} is part of the run in {folder}. Choose another file.")
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            start = file.read(_START_BYTES)
        if start and not is_of_kind(start):
            raise UserError(f"--out {path} exists, and does not hold {kind}. Choose another file, or remove that one.")


def _is_predictions(start: str, inputs: Sequence[str], targets: Sequence[str]) -> bool:
    """Whether the table has the model's inputs, and its last columns are those that `predict` adds."""
    try:
        header = next(csv.reader(start.splitlines()))
    except csv.Error:
        return False
    names = {name.removeprefix("'").casefold() for name in header}
    is_labelled = header[-1:] == list(targets) and "prediction_input" not in header  # The target may be so named.
    if is_labelled or not names >= {name.casefold() for name in inputs}:
        return False
    added = list(takewhile(re.compile(r"prediction$|prediction_|probability_").match, reversed(header)))
    return "prediction" in added or sum(name.startswith("prediction_") for name in added) > 1


def check_predictions_path(path: Path, inputs: Sequence[str], targets: Sequence[str]) -> None:
    if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise UserError(f"--out {path}: predictions are written as CSV. Name a .csv file.")
    _check(path, "earlier predictions from these inputs", lambda start: _is_predictions(start, inputs, targets))


def check_comparison_path(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise UserError(f"--out {path} is a folder or a device. Name an .html file.")
    page = re.compile(rf"\s*<!doctype html>.{{0,500}}<title>{COMPARISON_TITLE}</title>", re.DOTALL)
    _check(path, "an earlier comparison", lambda start: bool(page.match(start)))
