"""The folder of `Trainer(out=...)`: TensorBoard's curves, and a checkpoint from which the same call resumes."""

import pickle
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.utils.data import TensorDataset

from fa_torch.config.fit import FitConfig
from fa_torch.errors import UserError
from fa_torch.report.tensorboard import EventFile, scalars
from fa_torch.storage import objects
from fa_torch.storage.files import check_format, damaged, replacing
from fa_torch.training.engines.base import Engine
from fa_torch.training.engines.module import ModuleEngine
from fa_torch.training.inputs import Batch, fingerprint
from fa_torch.training.trainer.loader import Loader

FORMAT = 1
_TAGS = {"loss": "loss/train", "valid_loss": "loss/valid"}


def _named(thing: object, values: Mapping[str, Any]) -> str:
    """The object's name, with the values that are numbers, text or lists of them."""
    simple = (int, float, str, bool)

    def is_plain(value: Any) -> bool:
        return isinstance(value, simple) or (isinstance(value, tuple | list) and all(map(is_plain, value)))

    plain = {name: value for name, value in values.items() if is_plain(value) and not name.startswith("_")}
    plain.pop("training", None)
    return f"{getattr(thing, '__name__', type(thing).__name__)} {plain}"


def _describe_data(data: Batch | Loader | None) -> str:
    if not isinstance(data, Loader):
        return "none" if data is None else f"{data.n_rows} rows with hash {fingerprint(data)}"
    dataset, size = getattr(data.source, "dataset", None), getattr(data.source, "batch_size", None)
    if type(dataset) is TensorDataset:  # Other data cannot be compared without reading all of it.
        return f"batches of {size} from rows with hash {fingerprint(dataset.tensors)}"
    return f"batches of {size} from {len(dataset) if isinstance(dataset, Sized) else 'a stream of'} rows"


def describe_call(
    fit: FitConfig, seed: int | None, engine: Engine, data: Batch | Loader, valid: Batch | Loader | None
) -> dict[str, str]:
    """What a resumed call must share with the first, by name. The engine has not trained yet."""
    work, keys = engine.work, fit.model_dump(exclude={"loss", "optimizer", "scheduler"})
    keys["epochs"] = fit.epochs if fit.average or fit.schedule == "cosine" else "any"  # Both use the total.
    call = {name: str(value) for name, value in (keys | {"seed": seed or 0, "precision": work.precision}).items()}
    call |= {"the data": _describe_data(data), "valid": _describe_data(valid), "optimizer": "none", "scheduler": "none"}
    shapes = {name: (tuple(p.shape), p.requires_grad) for name, p in work.modules[0].named_parameters()}
    call["the model"] = f"{[type(part).__name__ for part in work.modules[0].modules()]} {shapes}"
    call["loss"] = _named(work.loss.function, getattr(work.loss.function, "__dict__", {}))
    if isinstance(engine, ModuleEngine) and (own := work.optimizer.own):
        optimizer, scheduler = engine.learners[0].optimizer, engine.learners[0].scheduler
        if not optimizer.state:  # An object that has trained before holds its latest settings, not its first.
            call["optimizer"] = str([_named(optimizer, group) for group in optimizer.param_groups])
            call["scheduler"] = (
                f"{_named(scheduler, vars(scheduler))} each {own.scheduler_every}" if scheduler else "none"
            )
        else:
            del call["optimizer"], call["scheduler"]
    return call


class TrainerFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._checkpoint = path, path / "checkpoint.pt"
        self._events, self._n_logged = EventFile(path / "tensorboard"), 0

    @contextmanager
    def opened(self, call: Mapping[str, str]) -> Iterator[dict[str, Any] | None]:
        """Hold the folder, and yield the last state in it. call: what a resumed call must share with the first."""
        if (self.path / "study.json").exists():
            raise UserError(f"out: {self.path} holds a study. Choose another folder.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock", timeout=1).acquire()
        except Timeout:
            raise UserError(f"out: another Trainer is working in {self.path}. Choose another folder.") from None
        except OSError as error:
            raise UserError(f"out: cannot write to {self.path}: {error.strerror}.") from None
        with held:
            self._events, self._n_logged = EventFile(self.path / "tensorboard"), 0
            self._call = dict(call)
            yield self._load(call)

    def _load(self, call: Mapping[str, str]) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            saved = objects.load(self._checkpoint)
        except (RuntimeError, OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
            why = str(error).partition(". ")[0] or type(error).__name__
            raise damaged(self._checkpoint, why, "Delete it to start again, or choose another folder.") from None
        if not isinstance(saved, dict) or "call" not in saved:
            raise UserError(
                f"out: {self._checkpoint} is not a Trainer's, and would be overwritten. Choose another folder."
            )
        check_format(self._checkpoint, saved.get("format"), FORMAT)
        for name in call.keys() & saved["call"].keys():
            if call[name] != saved["call"][name]:
                raise UserError(
                    f"out: {self.path} holds other work: {name} was {saved['call'][name][:200]} and is now "
                    f"{call[name][:200]}. Choose another folder, or remove that one."
                )
        return saved

    def save(self, state: Mapping[str, Any]) -> None:
        with replacing(self._checkpoint) as draft, draft.open("wb") as file:
            objects.save({**state, "call": self._call}, file)

    def log(self, history: Mapping[str, list[float]]) -> None:
        """Add the epochs that are new. A resumed run writes all afresh, so that none is doubled or lost."""
        tags = {name: _TAGS.get(name, name.replace("_", "/", 1)) for name in history if name != "epoch"}
        new = range(self._n_logged, len(history["epoch"]))
        if not new:
            return
        self._events.append(
            [scalars(int(history["epoch"][at]), {tag: history[name][at] for name, tag in tags.items()}) for at in new]
        )
        self._n_logged = len(history["epoch"])
