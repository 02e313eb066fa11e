"""Pick the learner that suits a model and a device."""

import os

import torch
from torch import Tensor, nn

from fa_torch.devices import real_type
from fa_torch.training.autograd import GraphLearner
from fa_torch.training.explicit import ExplicitLearner
from fa_torch.training.layout import Network
from fa_torch.training.learner import Learner, Rule
from fa_torch.training.modules import ModuleLearner


def make_learner(
    model: Network | nn.Module, weights: Tensor, rule: Rule, device: torch.device, precision: str = "float32"
) -> Learner:
    """A stack that starts from weights, (M, P). FA_TORCH_ENGINE=graph rehearses the GPU's path on a CPU."""
    weights = weights.to(device, real_type(precision))
    if not isinstance(model, Network):
        return ModuleLearner(model, weights, rule, precision)
    if device.type != "cpu" or precision == "bfloat16" or os.environ.get("FA_TORCH_ENGINE") == "graph":
        return GraphLearner(model, weights, rule, precision)
    return ExplicitLearner(model, weights, rule)
