import importlib
from pathlib import Path

import pytest


@pytest.fixture
def user(monkeypatch):
    """The module code_of_a_user, which a config can name as an installed one."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("code_of_a_user")
