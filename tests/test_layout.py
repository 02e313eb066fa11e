"""The package's shape, as docs/contributing.md states it."""

import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_no_files_import_one_another_in_a_cycle():
    graph = grimp.build_graph("fa_torch", cache_dir=None)
    modules = graph.modules - {"fa_torch"}  # It names the public classes for type checkers alone.
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert set(TopologicalSorter(imports).static_order()) == modules


def test_no_two_classes_have_one_name():
    sources = (
        path.read_text(encoding="utf-8") for path in (ROOT / "fa_torch").rglob("*.py") if "examples" not in path.parts
    )
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_guide_names_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8"))
    files = [path.as_posix() for folder in ("fa_torch", "scripts", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert named and [name for name in named if not any(file.endswith(name) for file in files)] == []
