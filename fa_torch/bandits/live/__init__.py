"""The live bandit: decisions for a service, with rewards that arrive late or never."""

from fa_torch.bandits.live.bandit import Bandit, Decision

__all__ = ["Bandit", "Decision"]
