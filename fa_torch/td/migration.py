"""Read an `AgentStack`'s state from a checkpoint of format 1, which held each member's record as raw bytes."""

import numpy as np

from fa_torch.arrays import State

_FIELDS = [  # In their stored order, under today's names.
    ("f8", "first_lr final_lr second_lr first_epsilon final_epsilon epsilon_fraction discount trace_decay"),
    ("i8", "method trace budget point_every episode_limit give_up_limit greedy_budget greedy_limit target_every"),
    ("?", "by_steps scheduled geometric pauses_at_points needs_reset paused explored"),
    ("i8", "phase steps episodes episode_steps points next_point_at action log_row phi_row n_entries"),
    ("f8", "lr epsilon old_value largest_reward episode_return total_return point_return point_squared_errors"),
    ("f8", "greedy_return"),
    ("i8", "total_length point_length point_episodes steps_at_last_point greedy_episodes greedy_truncated"),
    ("i8", "history_stride trial_every next_trial_at"),
    ("f8", "best_trial_return training_epsilon"),
    ("i8", "last_tenth_from residual_count"),
    ("f8", "residual_squares residual_cross coefficient_squares"),
    ("128u1", "padding"),
]
_RECORD = np.dtype([(name, kind) for kind, names in _FIELDS for name in names.split()], align=True)


def from_format_1(old: State, new: State) -> State:
    """new: the state of a stack just built for the same members, which gives the shapes and the added settings."""
    records = old["records"].view(_RECORD)
    fields = {name: records[name] for name in _RECORD.names or ()}
    phase = records["phase"]  # 3 was finished, 4 diverged and 5 stalled.
    fields |= {"phase": phase.clip(max=3), "diverged": phase == 4, "stalled": phase == 5}
    fields["action_value"] = records["old_value"]
    state = new | old | {f"members/{name}": values for name, values in fields.items()}
    state |= {"transitions": old["mail"][:, : new["transitions"].shape[1]], "return_history": old["marks"]}
    if "last" in old:
        state["last_states"] = old["last"]
    if "second" in old:  # This array held TDC's second weights, or LSTD's A and then b.
        starts = {"second_weights": 0, "lstd_a": 0, "lstd_b": new["lstd_a"].shape[1]}
        state |= {name: old["second"][:, start : start + new[name].shape[1]] for name, start in starts.items()}
    return state
