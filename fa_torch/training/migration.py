"""Read a training loop's state from a checkpoint of format 1."""

from fa_torch.arrays import State

_OLD_NAMES = {
    "step": "step",
    "steps": "learner/steps",
    "running": "book/running",
    "diverged": "book/diverged",
    "epochs_trained": "book/epochs",
    "train_loss": "book/train",
    "valid_loss": "book/valid",
    "weight_path": "book/path",
    "first_loss": "book/first_loss",
    "best_score": "book/best_loss",
    "best_epoch": "book/best_epoch",
    "best_weights": "kept",
    "mean_weights": "kept",
}


def from_format_1(state: State) -> State:
    """A later state is returned as it is."""
    if "learner/store" not in state:
        return state
    renamed = {name: state[old] for name, old in _OLD_NAMES.items() if old in state}
    renamed |= zip(("weights", "first_moment", "second_moment"), state["learner/store"], strict=True)
    return renamed | dict(zip(("loss_sum", "row_count"), state["learner/totals"].T, strict=True))
