"""The keys that the neural agents of bandits and TD share."""

from fa_torch.config.section import Count, Section, key
from fa_torch.errors import UserError


class ReplayConfig(Section):
    batch_size: Count = key(64, "Remembered steps in each update, drawn with replacement.", le=10**6)
    start: Count = key(64, "Steps taken before the first update.")
    every: Count = key(1, "Steps from one update to the next.")
    size: Count = key(100_000, "Most steps that each member remembers. The oldest go first.", le=2**31 - 1)

    def due(self, steps: int) -> bool:
        """Whether an update follows once this many steps have been taken."""
        return steps >= self.start and steps % self.every == 0

    def check(self, steps: int | None, key: str = "steps") -> None:
        """Refuse a run of this many steps, where they are known, if it would end before its first update."""
        if steps is not None and steps // self.every * self.every < self.start:
            raise UserError(
                f"{key}: {steps} ends before the first update, with agent.replay.start: {self.start} and "
                f"agent.replay.every: {self.every}. Run for longer, or lower those."
            )
