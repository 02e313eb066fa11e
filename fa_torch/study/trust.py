"""Which code a run's files may name: what this user has trained with, or has said that they trust.

The record lies in the user's own state folder, because whoever sends a run can put anything inside it.
"""

import hashlib
import os
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_state_path

from fa_torch.config import text
from fa_torch.config.study import Study, import_keys
from fa_torch.errors import UserError
from fa_torch.imports import file_hash, is_in, module_file, split_path
from fa_torch.storage.files import read_json

SOURCES = "code.zip"  # In model/: a copy of the user's module, as it was trained.
_remembered: set[Path] = set()  # Serves this process where the state folder cannot be written.


class Code(NamedTuple):
    """One call. Its arguments count, because an installed function such as subprocess.run does what they say."""

    name: str
    kwargs: dict[str, Any]
    sources: str = ""  # A hash of the files, if they lie in the run. Otherwise `name` says where they are.

    @classmethod
    def stored(cls, run: Path, factory: str, kwargs: dict[str, Any]) -> "Code":
        return cls(factory, kwargs, hashlib.sha256((run / "model" / SOURCES).read_bytes()).hexdigest())

    def _record(self) -> Path:
        return user_state_path("fa_torch") / "trusted" / hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()

    def is_trusted(self) -> bool:
        return (record := self._record()) in _remembered or os.path.isfile(record)

    def remember(self) -> bool:
        """Returns whether other processes will know it too."""
        _remembered.add(record := self._record())
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
        return os.path.isfile(record)


def named_code(study: Study[Any], submitting: bool = False) -> list[Code]:
    """All that the study would import or, when it is submitted, give to a shell."""
    found = []
    for name in import_keys(type(study.config)):
        section, _, short = name.rpartition(".")
        for setting in study.settings:
            part = attrgetter(section)(setting.config)
            if ":" in (getattr(part, short) or ""):  # A plain Gymnasium ID imports no module of the config's choice.
                found.append(Code(getattr(part, short), part.kwargs))
    if submitting and ((cluster := study.config.cluster).setup or cluster.options):
        found.append(Code("cluster", {"setup": cluster.setup, "options": cluster.options}))
    return list({repr(code): code for code in found}.values())


def remember_study(study: Study[Any], submitting: bool = False) -> bool:
    return all([code.remember() for code in named_code(study, submitting)])  # noqa: C419


def _written_here(run: Path, file: Path) -> bool:
    """Whether this user's training wrote the file where it lies.

    The kernel stamps a file's ctime, and a copy or an archive cannot set it. Only a log that was written in place
    has the time that its last TensorBoard event states, and training writes that after the files that name code.
    """
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    with suppress(OSError, ValueError):
        log = max(run.glob("tensorboard/*/events.*"), key=lambda path: path.lstat().st_ctime)
        stated = max(event.wall_time for event in EventFileLoader(str(log)).Load())
        events = log.lstat()
        in_place = file.stat().st_ctime <= events.st_ctime == events.st_mtime and abs(events.st_ctime - stated) < 1
        return in_place and _is_mine(log) and _is_mine(file)
    return False


def _is_mine(file: Path) -> bool:
    return os.name != "posix" or file.stat().st_uid == os.getuid()


def _names_own_file(run: Path, factory: str, fingerprint: str) -> bool:
    """Whether the module is a file of the user's present project, at the very path and with the very text recorded."""
    folder, module, _ = split_path(factory)
    if folder is None or (file := module_file(folder, module)) is None or file != file.resolve():
        return False
    others = (run, sys.prefix, sys.base_prefix, site.getuserbase())
    in_project = file.is_relative_to(Path.cwd()) and not any(file.is_relative_to(Path(o).resolve()) for o in others)
    return in_project and _is_mine(file) and file_hash(file) in fingerprint


def _is_own_unrecorded(run: Path, file: Path, factory: str) -> bool:
    """Version 0.1 kept no record of trust, and none is kept where the state folder cannot be written."""
    try:
        record = read_json(run / "study.json", newest=None)
    except UserError:
        return False
    if record.get("trust_recorded"):
        return False
    return _names_own_file(run, factory, str(record.get("data"))) or _written_here(run, file)


def _refusal(file: Path, code: Code) -> UserError:
    called = f"{code.name!r}{f' with {text.inline(code.kwargs)}' if code.kwargs else ''}"
    return UserError(
        f"{file} names code to run, {called}, and you have not trained or trusted it here. It could do anything that "
        "you can. If the run is yours, or you trust whoever made it, add --trust once (in Python, trust=True)."
    )


def is_runs_config(path: Path) -> bool:
    marks = ("study.json", "summary.json", "model/model.json")
    paths = (path, path.resolve())
    return any(own.name == "config.yaml" and (own.parent / mark).exists() for own in paths for mark in marks)


def check_config(path: Path, study: Study[Any], submitting: bool) -> None:
    """Refuse the config.yaml of a run from elsewhere, if it names code."""
    for code in named_code(study, submitting):
        if not (code.is_trusted() or _is_own_unrecorded(path.resolve().parent, path, code.name)):
            raise _refusal(path, code)


def _candidate_paths(run: Path, factory: str) -> Iterator[str]:
    """The import paths, outside the run's own copy, that the saved one may stand for. The likeliest comes first."""
    folder, module, name = split_path(factory)
    if folder is None:
        yield factory
        return
    run = run.resolve()
    folders = [run / folder]
    if folder.is_absolute():  # The project may have moved: try ever shorter ends of its old path.
        ends = [Path(*folder.parts[start:]) for start in range(1, len(folder.parts) + 1)]
        folders += [base / end for end in ends for base in (run, *run.parents[:2], Path.cwd())]
    yield from (f"{os.path.abspath(own / module)}:{name}" for own in folders if is_in(own, module))


def model_factory(run: Path, trust: bool = False) -> str | None:
    """The import path from which to build the run's saved model, if that names code. Refuses what is not trusted."""
    if not (file := run / "model" / "model.json").exists():
        return None
    saved = read_json(file, newest=None)["model"]
    if (factory := saved.get("factory")) is None:
        return None
    kwargs, (_, module, name) = saved.get("kwargs", {}), split_path(factory)
    choices = {path: Code(path, kwargs) for path in [*_candidate_paths(run, factory)][:1]}
    if (sources := run / "model" / SOURCES).is_file() and not Path(factory).is_absolute():
        choices[f"{sources.absolute() / module}:{name}"] = Code.stored(run, factory, kwargs)
    if not choices:
        raise UserError(
            f"{run} needs your module {module}, which is no longer where {factory!r} says. "
            f"Put {module.partition('.')[0]}.py in the run folder or the current folder."
        )
    if trust or (not any(map(Code.is_trusted, choices.values())) and _is_own_unrecorded(run, file, factory)):
        for code in choices.values():
            code.remember()
    for path, code in choices.items():
        if code.is_trusted():
            return path
    raise _refusal(file, next(iter(choices.values())))
