"""Drive a team whose whole loop is one kernel, with its members spread over threads."""

import time
from collections.abc import Callable

from fa_torch.arrays import Array
from fa_torch.compiled.threads import n_threads, spread
from fa_torch.td.agent_stack import Team

Play = Callable[[Array, int], None]  # Takes each of some members this many ticks on, or until it must be measured.


def _round(team: Team, members: Array, play: Play, step_seconds: float, seconds: float) -> None:
    ticks = max(1, int(seconds * min(n_threads(), len(members)) / (len(members) * step_seconds)))
    # Members that are measured stop at the next point, which is about as far as the last one was.
    records = team.records
    to_pause = records["steps"].max() / max(1, records["point"].max()) if records["measured"][0] else 0
    work = len(members) * min(ticks, to_pause or ticks) * step_seconds
    spread(lambda start, stop: play(members[start:stop], ticks), len(members), work)


def play_rounds(team: Team, play: Play, step_seconds: float, seconds: float) -> float:
    """Work for about this many seconds, and return the progress. step_seconds: a guess at one member's step."""
    deadline = time.monotonic() + seconds / 2
    while len(members := team.running()):
        _round(team, members, play, step_seconds, seconds)
        team.measure()
        if time.monotonic() >= deadline:
            break
    return team.progress()
