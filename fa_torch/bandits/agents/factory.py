"""From an agent's name in a config to its class."""

from collections.abc import Sequence
from importlib import import_module

from fa_torch.bandits.agents.base import BanditAgent, BanditSpec
from fa_torch.config.bandit import BanditAgentConfig

_CLASSES = {"ucb": "tabular:TabularAgent", "neural": "neural:NeuralAgent"}  # Any other name is a linear agent.


def agent_class(config: BanditAgentConfig) -> type[BanditAgent]:
    """Imported on demand, so that a service with a linear agent never loads torch."""
    module, _, name = _CLASSES.get(config.name, "linear:LinearAgent").partition(":")
    found: type[BanditAgent] = getattr(import_module(f"fa_torch.bandits.agents.{module}"), name)
    return found


def make_agent(configs: Sequence[BanditAgentConfig], seeds: Sequence[int], spec: BanditSpec) -> BanditAgent:
    return agent_class(configs[0])(configs, seeds, spec)
