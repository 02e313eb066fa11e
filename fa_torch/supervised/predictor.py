"""A trained model with all that it needs to read new rows, and the model/ folder that stores it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np
import torch
from torch import nn

from fa_torch.arrays import Array, nest, unnest
from fa_torch.config.supervised import DataConfig, ModelConfig
from fa_torch.data.columns import Columns, ColumnSpec
from fa_torch.data.dataset import Label, n_outputs
from fa_torch.data.encoding import Encoder, TensorEncoder, batches
from fa_torch.data.tables import Table, read_for_prediction, write_csv
from fa_torch.data.tensors import input_specs, read_new_inputs
from fa_torch.data.unfamiliar import UnfamiliarCells
from fa_torch.errors import UserError
from fa_torch.storage.files import read_arrays, read_json, write_arrays, write_text
from fa_torch.supervised.fitted import FittedModel, blank_module
from fa_torch.supervised.metrics import decide, probabilities
from fa_torch.supervised.prepared import FitSpec
from fa_torch.supervised.saved_module import check_module, save_module, saved_config

if TYPE_CHECKING:
    import pandas as pd

    Rows: TypeAlias = str | os.PathLike[str] | pd.DataFrame | torch.Tensor | Array | torch.utils.data.Dataset[Any]

FORMAT = 2  # Format 1 lacks the columns' verbatim, span and empty, whose defaults read it as before.
_CHUNK_CELLS = 2**21


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unlike a state_dict, this has every buffer."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@dataclass(frozen=True)
class Predictor:
    models: list[FittedModel]  # Their outputs are averaged.
    inputs: tuple[ColumnSpec, ...]
    targets: tuple[ColumnSpec, ...]
    class_names: tuple[str, ...]  # In the order of the logits. Of two, the positive one is last.
    labels: tuple[Label, ...]  # The same, as Python would hold the table's cells.
    threshold: float
    data: DataConfig
    model: ModelConfig
    precision: str

    @classmethod
    def of(cls, spec: FitSpec, model: FittedModel, threshold: float = 0.5) -> "Predictor":
        data, config = spec.data, spec.config
        described = data.inputs.specs, data.targets, data.spellings or data.classes, data.labels or data.classes
        return cls([model], *described, threshold, config.data, config.model, config.precision)

    @property
    def module(self) -> nn.Module:
        """From `encode`'s rows to targets in the data's units, or to logits."""
        [only] = self.models
        return only.module

    @property
    def encoder(self) -> Encoder:
        return self.models[0].encoder

    @property
    def classes(self) -> Array:
        """The labels, in the order of `predict_proba`'s columns."""
        return np.array(self.labels, dtype=object if str in map(type, self.labels) else None)

    @torch.no_grad()
    def outputs(self, columns: Columns) -> Array:
        """(N, K), holding only a chunk of the features at a time."""
        outputs = np.zeros((len(columns), n_outputs(self.class_names, self.targets)))
        for encoder, module in self.models:
            width = max(encoder.width, len(getattr(module, "terms", ())), *self.model.hidden)
            for rows in batches(np.arange(len(columns)), width):
                outputs[rows[0] : rows[-1] + 1] += module(torch.from_numpy(encoder.transform(columns, rows))).numpy()
        return outputs / len(self.models)

    def _read(self, rows: "Rows") -> Iterator[tuple[Table | None, Columns]]:
        """A chunk at a time. At the end, standard error is told of cells unlike those of training."""
        if isinstance(encoder := self.encoder, TensorEncoder):
            yield from ((None, columns) for columns in read_new_inputs(rows, encoder.inputs, self.inputs))
            return
        if isinstance(rows, torch.Tensor | np.ndarray | torch.utils.data.Dataset):
            raise UserError(
                "This run learned from a table, whose columns it finds by name. Pass a DataFrame or a file."
            )
        table, unfamiliar = read_for_prediction(rows, self.inputs, self.data), UnfamiliarCells()
        for chunk in table.chunks(max(1024, _CHUNK_CELLS // len(table.names))):
            unfamiliar.add(columns := chunk.read_as(self.inputs))
            yield chunk, columns
        unfamiliar.report()

    def _all_outputs(self, rows: "Rows") -> Array:
        return np.concatenate([self.outputs(columns) for _, columns in self._read(rows)])

    def encode(self, rows: "Rows") -> torch.Tensor:
        """What `module` takes: a float64 matrix, or a Dataset's inputs as they are if the module is the user's."""
        return torch.cat([torch.from_numpy(self.encoder.transform(own)) for _, own in self._read(rows)]).contiguous()

    def predict(self, rows: "Rows") -> Array:
        """For rows like those of training: (N,) labels or values, or (N, K) for several targets."""
        outputs = self._all_outputs(rows)
        if self.class_names:
            return self.classes.take(decide(outputs, self.threshold))
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict_proba(self, rows: "Rows") -> Array:
        """(N, classes)."""
        if not self.class_names:
            raise ValueError("A regression model has no class probabilities. Call predict.")
        return probabilities(self._all_outputs(rows))

    def columns(self, outputs: Array) -> dict[str, Array]:
        """Outputs as the columns of a table of predictions."""
        if self.class_names:
            labels = np.array(self.class_names, dtype=object)[decide(outputs, self.threshold)]
            names = ["prediction", *(f"probability_{name}" for name in self.class_names)]
            return dict(zip(names, [labels, *probabilities(outputs).T], strict=True))
        if len(self.targets) == 1:
            return {"prediction": outputs[:, 0]}
        return {f"prediction_{column.name}": values for column, values in zip(self.targets, outputs.T, strict=True)}

    def write(self, rows: "Rows", out: Path | BinaryIO) -> int:
        """Write the table's own columns and then the predictions as CSV. Returns the number of rows."""
        return write_csv(out, ((chunk, self.columns(self.outputs(inputs))) for chunk, inputs in self._read(rows)))

    def save(self, folder: Path, factories: dict[str, str]) -> None:
        """factories: by config key, the import paths whose sources are to be kept."""
        weights = {name: tensor.detach().numpy() for name, tensor in _tensors(self.module).items()}
        write_arrays(folder / "weights.safetensors", nest("module", weights) | nest("encoder", self.encoder.arrays()))
        document = {
            "format": FORMAT,
            "model": save_module(folder, self.module, self.model, self.encoder, factories),
            "precision": self.precision,
            "terms": getattr(self.module, "terms", None),
            "inputs": [] if isinstance(self.encoder, TensorEncoder) else [column.stated() for column in self.inputs],
            "levels": self.encoder.levels,
            "targets": [column.stated() for column in self.targets],
            "classes": self.class_names,
            "labels": self.labels,
            "threshold": self.threshold,
            "data": self.data.model_dump(exclude={"factory", "kwargs"}),
        }
        write_text(folder / "model.json", json.dumps(document, ensure_ascii=False))

    @classmethod
    def load(cls, folder: Path) -> "Predictor":
        saved: dict[str, Any] = read_json(folder / "model.json", FORMAT)
        arrays, _ = read_arrays(folder / "weights.safetensors")
        encoder = Encoder.restore(unnest("encoder", arrays), saved["levels"])
        model = saved_config(folder, saved["model"])
        inputs, targets = (tuple(ColumnSpec(**column) for column in saved[name]) for name in ("inputs", "targets"))
        inputs = input_specs(encoder.inputs.shape[1:]) if isinstance(encoder, TensorEncoder) else inputs
        classes = tuple(saved["classes"])
        module = blank_module(model, encoder, n_outputs(classes, targets), saved["terms"], saved["precision"])
        weights, tensors = unnest("module", arrays), _tensors(module)
        if {name: values.shape for name, values in weights.items()} != {n: tuple(t.shape) for n, t in tensors.items()}:
            raise UserError(
                f"The weights in {folder} do not fit the model. Has {model.factory} changed since training?"
            )
        for name, tensor in tensors.items():
            tensor.data.copy_(torch.from_numpy(weights[name]))
        check_module(folder, module, model)
        described = inputs, targets, classes, tuple(saved["labels"]), saved["threshold"], DataConfig(**saved["data"])
        return cls([FittedModel(encoder, module)], *described, model, saved["precision"])
