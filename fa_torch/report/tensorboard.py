"""TensorBoard's event files."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event as Event
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter


def scalars(step: int, values: Mapping[str, float]) -> Event:
    event = Event(step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def image(tag: str, png: bytes) -> Event:
    return Event(summary=Summary(value=[Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))]))


def hyperparameters(values: Mapping[str, float | str], trial: str) -> Event:
    return Event(summary=hparams_pb(values, trial_id=trial))


class EventFile:
    """One run of TensorBoard. Its first events replace those that fa_torch wrote there before."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def append(self, events: Sequence[Event]) -> None:
        now = time.time()
        if self._path is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            for old in self._folder.glob("events.out.tfevents.*.fa_torch"):
                old.unlink()
            self._path = self._folder / f"events.out.tfevents.{now:.6f}.fa_torch"
            # START tells a TensorBoard that is already open to forget the points that it has.
            start = SessionLog(status=SessionLog.START)
            events = [Event(file_version="brain.Event:2"), Event(session_log=start), *events]
        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                event.wall_time = now
                writer.write(event.SerializeToString())
