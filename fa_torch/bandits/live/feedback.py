"""Decide which unanswered decisions to count as the default reward before their window has ended.

If a service leaves some outcomes unreported, waiting would show the agent recent clicks without their misses.
If it reports all of them late, not waiting would show it misses that never were. The order of rewards tells which:
a decision is *skipped* while it has no reward and a later one has.
"""

from dataclasses import dataclass
from math import inf, sqrt

_AVERAGED_REWARDS = 256
_NEGLIGIBLE_SHARE = 0.02  # Of skipped decisions. So few can wait for the window.
_FEW_REWARDS = 16


@dataclass(slots=True)
class FeedbackPattern:
    latest: int = 0  # The latest decision that has a reward.
    # A moving average of how far behind `latest` a reward arrives. Reported default rewards are left out,
    # because counting one of those early is no error.
    disorder: float = 0.0
    averaged: int = 0
    delay: int = 0  # Decisions that had been made after `latest` when its reward was noticed,
    delay_of: int = 0  # and the `latest` that this was measured for.
    lowest: float = inf  # Of the reported rewards.
    highest: float = -inf
    in_order: bool = False  # Whether a reward for a later decision would change nothing but `latest`.

    def observe(self, decision: int, reward: float, is_default: bool) -> None:
        behind = self.latest - decision
        if behind < 0:
            self.latest, behind = decision, 0
        if not is_default:
            self.averaged = min(self.averaged + 1, _AVERAGED_REWARDS)
            self.disorder += (behind - self.disorder) / self.averaged
        self.lowest, self.highest = min(self.lowest, reward), max(self.highest, reward)
        self.in_order = self.averaged == _AVERAGED_REWARDS and self.disorder < 1e-3 and self.lowest < self.highest

    def last_overdue(self, decisions: int, rewards: int, imported: int) -> int:
        """The last decision whose reward would have come by now, or 0 if the service seems to report every outcome."""
        answered, skipped = rewards - imported, self.latest - rewards
        if not answered:
            return 0
        if self.delay_of != self.latest:
            self.delay, self.delay_of = decisions - self.latest, self.latest
        all_equal = self.lowest == self.highest
        if not skipped:
            return decisions if all_equal or answered < _FEW_REWARDS < decisions - rewards - self.delay else 0
        # If every outcome is reported, about `disorder` decisions are skipped at any moment (Little's law).
        explained = 2 * self.disorder + 4 * sqrt(self.disorder) + _NEGLIGIBLE_SHARE * answered
        if skipped <= min(explained, answered) and not all_equal:
            return 0
        # A short stretch without rewards is chance. A longer one is the time that rewards take to come.
        spacing = (self.latest - imported) / answered
        return decisions - self.delay if self.delay > 8 * spacing else decisions
