"""The run folder: who may write to it, which study it holds, and whether that is finished."""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fa_torch.config import text
from fa_torch.config.study import Study
from fa_torch.config.tasks import SCHEMAS
from fa_torch.errors import UserError
from fa_torch.imports import is_in, source_hash, split_path
from fa_torch.storage.files import RESTORE, damaged, interpreting, read_json, write_text
from fa_torch.study.trust import named_code, remember_study

if TYPE_CHECKING:
    import pandas as pd

    from fa_torch.study.task import Task

FORMAT = 1  # Of summary.json.
RECORD_FORMAT = 2  # Of study.json. In format 1, `stacks` was never empty, and there was no growth.
GROWING = ".growing"  # The subfolder in which a finished run's larger study trains.
_WAIT_SECONDS = 120
# What a study writes. study.json, which marks them as the study's, comes last, so that it is removed last.
_OWNED = (
    *("summary.json", "config.yaml", "results.csv", "members.csv", "coefficients.csv", "out_of_fold.csv"),
    *("blocks.csv", "curves.parquet", "report.html", "report.json", "model", "figures", "tensorboard", "checkpoints"),
    *("members.safetensors", GROWING, "study.json"),
)


def as_started(folder: Path, task: "Task[Any]") -> "Task[Any]":
    """The task with the splits, and the defaults of the version, that started the folder's run, if it holds one."""
    if not (folder / "study.json").is_file():
        return task
    record, unset = read_record(folder)[0], {name for name, value in task.study.identity.items() if value is None}
    task = task.as_started(record["keys"])
    task = task.with_keys({name: value for name, value in record.get("frozen", {}).items() if name in unset})
    task.started_in_format_1 = record["format"] == 1
    return task


def home_folder(folder: Path) -> Path:
    """Where the files of the study that trains in this folder will end up."""
    return folder.parent if folder.name == GROWING else folder


def working_folder(folder: Path) -> Path:
    """Where the run's unfinished study trains, if it has one."""
    return folder / GROWING if (folder / GROWING / "study.json").is_file() else folder


def adopt_growth(folder: Path) -> None:
    """If the larger study is finished, put its files in place of the run's. After a kill, another call goes on."""
    grown, replaced = folder / GROWING, folder / GROWING / "replaced"
    if not (grown / "summary.json").is_file():
        return
    if not replaced.exists():  # Set the old files aside first, because the larger study may not have one of each.
        (aside := grown / "aside").mkdir(exist_ok=True)
        for name in _OWNED:
            if name not in (GROWING, "study.json") and (folder / name).exists():
                (folder / name).replace(aside / name)
        aside.rename(replaced)
    for name in reversed(_OWNED):  # summary.json is last.
        if name != "checkpoints" and (grown / name).exists():
            (grown / name).replace(folder / name)
    shutil.rmtree(grown)


def default_folder(task: "Task[Any]") -> Path:
    """The latest folder under runs/ in which this study was left unfinished, or else a new one."""
    study = task.study
    for folder in sorted(Path("runs").glob(f"{glob.escape(study.name)}-[0-9]*"), reverse=True):
        with suppress(UserError):  # It holds another study.
            free = not (is_finished(folder) or (folder / "cluster").exists() or is_held(folder, "folder"))
            if free and check_same(folder, (started := as_started(folder, task)).study, started.fingerprint):
                return folder
    stem = f"{study.name}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        try:
            (folder := Path("runs", stem if number == 1 else f"{stem}-{number}")).mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"cannot make a folder under runs/: {error.strerror}. Name another with --out.") from None
        break
    return folder


def is_finished(folder: Path) -> bool:
    return (folder / "summary.json").is_file() and (folder / "study.json").is_file()


class AnotherStudy(UserError):
    """The folder holds a study that is not this one."""


def another_study(folder: Path, name: str, before: Any, now: Any, advice: str = "") -> AnotherStudy:
    change = f"{name} was {text.inline(before)} and is now {text.inline(now)}. {advice}".strip()
    return AnotherStudy(f"{folder} holds another study: {change} Choose another --out, or remove that folder.")


def changed_data(folder: Path) -> AnotherStudy:
    return AnotherStudy(f"the data or your own module has changed since {folder} was started. Choose another --out.")


class FolderLocked(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Path, job: int | None = None, wait: bool = False) -> Iterator[None]:
    """Hold the whole folder, or only the share of one cluster job. A killed process releases its locks.

    wait: for jobs that are about to end.
    """
    locks = folder / ".locks"
    with ExitStack() as held:
        try:
            locks.mkdir(parents=True, exist_ok=True)
            whole = held.enter_context(FileLock(locks / "folder", timeout=1 if job is None else _WAIT_SECONDS))
            for share in sorted(locks.glob("job-*")) if job is None else [locks / f"job-{job}"]:
                held.enter_context(FileLock(share, timeout=_WAIT_SECONDS if wait or job is not None else 1))
            if job is not None:
                whole.release()
        except Timeout:
            raise FolderLocked(
                f"another command is working in {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from None
        yield


def is_held(folder: Path, name: str) -> bool:
    """Whether a live process holds the lock of this name."""
    if not (path := folder / ".locks" / name).exists():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except OSError:  # Includes filelock's Timeout. A lock that cannot be opened counts as held too.
        return True


_parsed = lru_cache(4)(text.parse)  # A run reads its record several times, and a long sweep is slow to parse.


def read_record(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """study.json, and the config's keys that it holds."""
    path, remedy = folder / "study.json", f"If it is your own file, choose another folder. Otherwise: {RESTORE}"
    record = read_json(path, RECORD_FORMAT, remedy)
    try:
        fields = {"identity": str, "keys": list, "settings": str, "data": str, "stacks": list}
        if wrong := [name for name, kind in fields.items() if not isinstance(record.get(name), kind)]:
            raise ValueError(f"it lacks {wrong[0]}")
        return record, dict(_parsed(record["identity"]))
    except (ValueError, TypeError) as error:
        raise damaged(path, error, remedy) from None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def moved_modules(before: dict[str, Any], study: Study[Any], fingerprint: str) -> dict[str, str]:
    """The earlier import path of each of the user's modules that has moved since."""
    earlier, moved = {path for path in _strings(before) if os.path.isabs(path)}, dict[str, str]()
    for now in {code.name for code in named_code(study) if os.path.isabs(code.name)} - earlier:
        for path in earlier:
            folder, module, name = split_path(path)
            # A module of the same name is the same module if its text is compared too, or if the earlier one has gone.
            if folder and (module, name) == split_path(now)[1:]:
                compared = (digest := source_hash(now)) and digest in fingerprint
                moved |= {now: path} if compared or not is_in(folder, module) else {}
    return moved


def renamed(value: Any, names: dict[str, str]) -> Any:
    if not names:
        return value
    if isinstance(value, dict):
        return {key: renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def check_same(folder: Path, study: Study[Any], fingerprint: str) -> dict[str, Any] | None:
    """The folder's record of this study, or None if it holds no study. Refuses a folder that holds another."""
    if not (folder / "study.json").is_file():
        if taken := [name for name in _OWNED if (folder / name).exists()]:
            raise UserError(f"{folder} is not a run, and its {taken[0]} would be overwritten. Choose another --out.")
        return None
    record, before = read_record(folder)
    if not record["data"]:  # Version 0.1 recorded no hash of an environment's module.
        fingerprint = ""
    moved = moved_modules(before, study, fingerprint)
    now = renamed(study.identity, moved)
    # A key that only one side has came with a newer version, or follows from a key that differs.
    for name in ["sweep", "search.halving", "search.minutes", *(name for name in now if name in before)]:
        if text.inline(before.get(name)) != text.inline(now.get(name)):
            raise another_study(folder, name, before.get(name), now.get(name))
    if record["settings"] != _settings_hash(study, record["keys"], moved):
        raise AnotherStudy(f"{folder} holds a study with other settings. Choose another --out, or remove that folder.")
    if record["data"] != fingerprint and "trust_recorded" not in record:  # A key that version 0.1 lacked.
        remedy = "It is finished, and still loads" if is_finished(folder) else "Finish it with version 0.1"
        raise UserError(
            f"{folder} was started by version 0.1, and its data is not read as it was then. If neither the data nor "
            "your own module has changed since, the cause is a corrected reading: NA or 3.10 as a category, a column "
            "that varies only by rounding, or a log of widely spaced state IDs. One run cannot mix two readings, so "
            f"the folder is left as it was. {remedy}. To train on the data as it is read now, choose another --out."
        )
    if record["data"] != fingerprint:
        raise changed_data(folder)
    return record


def _settings_hash(study: Study[Any], names: list[str], moved: dict[str, str]) -> str:
    """Covers what `identity` cannot: keys whose defaults differ between settings."""
    from xxhash import xxh3_128_hexdigest

    flats = (renamed(setting.values(), moved) for setting in study.settings)
    return xxh3_128_hexdigest(repr([[flat.get(name) for name in names] for flat in flats]).encode())


def start(folder: Path, study: Study[Any], fingerprint: str, further: dict[str, Any]) -> None:
    """further: the record's `stacks`, and after a growth the first start's `keys`, `frozen` and `grown_from`."""
    names = further.get("keys") or list(study.settings[0].values())
    record = {"identity": text.dump(study.identity), "keys": names, "settings": _settings_hash(study, names, {})}
    rest = {"data": fingerprint, "trust_recorded": remember_study(study)}
    write_text(folder / "study.json", json.dumps({"format": RECORD_FORMAT, **record, **rest, **further}))


def record_allowed(folder: Path, study: Study[Any]) -> None:
    """Note which study the time budget allowed. It is the one that config.yaml states, and that may grow."""
    write_text(folder / "study.json", json.dumps(read_record(folder)[0] | {"allowed": text.dump(study.identity)}))
    write_config(folder, study)


def write_config(folder: Path, study: Study[Any]) -> None:
    write_text(folder / "config.yaml", text.dump(study.resolved))


def owns(folder: Path, path: Path) -> bool:
    """Whether the path is one of the run's own files."""
    return any(path.resolve().is_relative_to((folder / name).resolve()) for name in _OWNED)


def clear(folder: Path) -> None:
    """Remove a study that gave no result, so that the folder can take a corrected one."""
    for path in (folder / name for name in _OWNED):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path

    def __post_init__(self) -> None:
        if not (self.path / "summary.json").is_file():
            started = (self.path / "study.json").is_file()
            problem = "is unfinished. Train into it again to finish it" if started else "is not a run folder"
            raise UserError(f"{self.path} {problem}.")

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def summary(self) -> dict[str, Any]:
        with interpreting(path := self.path / "summary.json"):
            summary = read_json(path, FORMAT)
            if summary["task"] not in SCHEMAS or not isinstance(summary["best"]["metrics"], dict):
                raise ValueError("it names no task or no metrics")
        return summary

    @cached_property
    def results(self) -> "pd.DataFrame":
        """A row per setting, in the sweep's order."""
        return self._table("results.csv", self.summary["settings"])

    @cached_property
    def members(self) -> "pd.DataFrame":
        return self._table("members.csv", self.summary["members"])

    def tables(self) -> list[Path]:
        """The files that the run's config names."""
        try:
            config = text.read(self.path / "config.yaml")
        except UserError as error:
            raise damaged(self.path / "config.yaml", error) from None
        return [Path(os.path.realpath(path)) for path in _strings(config) if os.path.isabs(path)]

    def _table(self, name: str, n_rows: int) -> "pd.DataFrame":
        import pandas as pd

        try:
            table = pd.read_csv(self.path / name, keep_default_na=False, na_values=[""])
        except (OSError, ValueError) as error:
            raise damaged(self.path / name, error) from None
        if len(table) < n_rows or table.iloc[-1:, -1].isna().any():
            raise damaged(self.path / name, f"it should have {n_rows:,} whole rows")
        return table
