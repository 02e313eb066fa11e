"""Every shipped config and every documented command and code block runs, shortened."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest

import fa_torch
from fa_torch.config import reference, text
from fa_torch.config.study import read_study

ROOT = Path(__file__).parents[1]
CONFIGS = sorted(path.relative_to(ROOT) for path in (ROOT / "configs").rglob("*.yaml"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def shortened(path, overrides=()):
    study = read_study(path, overrides)
    resolved, most = study.resolved, {"seeds": 2, "rounds": 300, "episodes": 5, "steps": 300}
    overrides = [f"{name}={min(resolved[name], size)}" for name, size in most.items() if resolved.get(name)]
    return overrides + (["fit.epochs=3"] if "epochs" in resolved.get("fit", {}) else [])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def workplace(tmp_path, monkeypatch, houses):
    """A folder with the configs, and with the tables that the pages speak of."""
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    houses.to_csv(tmp_path / "houses.csv", index=False)
    houses.drop(columns="price")[:9].to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", CONFIGS, ids=str)
def test_a_shipped_config_trains_and_its_resolved_form_is_the_same_study(path, tmp_path, request):
    if "wpbc" in path.name:
        request.getfixturevalue("reference")
    run = fa_torch.train(ROOT / path, tmp_path, overrides=shortened(ROOT / path))
    assert len(run.results) == run.summary["settings"] and "<table" in (tmp_path / "report.html").read_text()
    assert fa_torch.train(tmp_path / "config.yaml", tmp_path).summary == run.summary


def test_the_generated_files_are_current():
    assert (ROOT / "docs" / "config.md").read_text() == reference.markdown(), "run scripts/generate"
    assert (ROOT / "fa_torch" / "config.schema.json").read_text() == reference.json_schema(), "run scripts/generate"


def test_the_json_schema_accepts_the_shipped_configs_and_refuses_a_typo():
    checker = jsonschema.Draft202012Validator(json.loads(reference.json_schema()))
    assert [path for path in CONFIGS if not checker.is_valid(text.read(ROOT / path))] == []
    assert not checker.is_valid({"task": "regression", "model": {"degre": 2}})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_configs_are_valid(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()
    for block in blocks(page, "yaml"):
        if "task" in (config := text.parse(block)):
            assert read_study(config).settings


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:python|sh)")], ids=lambda page: page.name)
def test_a_pages_commands_and_code_run(page, workplace, cli, request):
    names = {"__name__": "example"}
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(block, str(page), "exec"), names)
            continue
        for words in (shlex.split(line, comments=True) for line in block.splitlines()):
            # Installing, testing and launching on a cluster have tests of their own.
            if words[:1] not in (["fa-torch"], ["scripts/run"]):
                continue
            if "wpbc" in " ".join(words):
                request.getfixturevalue("reference")
            words, target = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
            extra = (
                shortened(words[1], [word for word in words if "=" in word])
                if words[0] == "train"
                else ["--dry-run"] * (words[0] == "submit")
            )
            status, output, error = cli(*words, *extra)
            assert status == 0, (words, error)
            if target:
                Path(target).write_text(output)
