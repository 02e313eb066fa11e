"""Data parallelism: ranks share each minibatch, and average their gradients."""

import numpy as np
import torch
from torch import distributed

from fa_torch.arrays import Array
from fa_torch.training.learner import Learner, Tables


def train_together(learner: Learner, tables: Tables, rows: Array, lr: Array) -> None:
    """`Learner.train`, with every rank calling it on the same arguments and ending with the same weights."""
    counts = (rows >= 0).sum(axis=2)
    own = rows[:, :, distributed.get_rank() :: distributed.get_world_size()]
    if own.shape[2] == 0:
        own = np.full_like(rows[:, :, :1], -1)
    # The mean over a batch weighs each rank's mean by its share of the rows.
    shares = torch.as_tensor((own >= 0).sum(axis=2) / np.maximum(counts, 1)).to(learner.weights)
    losses = torch.zeros_like(learner.totals)
    for step in range(rows.shape[1]):
        gradients, totals = learner.gradient(tables, own[:, step])
        losses += totals
        distributed.all_reduce(gradients.mul_(shares[:, step, None]))
        learner.apply(gradients, np.where(counts[:, step] > 0, lr[:, step], -1.0))
    distributed.all_reduce(losses)
    learner.totals += losses
