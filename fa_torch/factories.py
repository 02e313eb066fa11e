"""Call the class or function that a section of the config names with its `factory` and `kwargs`."""

from copy import deepcopy
from typing import Any, Protocol

from fa_torch.errors import UserError
from fa_torch.imports import find


class NamesFactory(Protocol):
    @property
    def factory(self) -> str | None: ...

    @property
    def kwargs(self) -> dict[str, Any]: ...


def call_factory(key: str, section: NamesFactory, parameters: str, /, *args: Any, **keywords: Any) -> Any:
    """key: the section's. parameters: how a message spells the arguments that come before its kwargs."""
    factory = find(section.factory or "", f"{key}.factory")
    try:
        return factory(*args, **keywords, **deepcopy(section.kwargs))
    except (TypeError, ValueError) as error:
        call = f"f({parameters}{', ' * bool(parameters)}**{key}.kwargs)"
        raise UserError(f"{key}.factory is called as {call}, which failed: {error}") from error
