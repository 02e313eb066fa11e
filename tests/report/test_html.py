import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from html.parser import HTMLParser
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import fa_torch

MARKUP = "<script>document.title='run'</script><b id=x>$\\frac$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def marked(train, houses):
    frame = houses.assign(price=houses.price.gt(2e5).map({True: MARKUP, False: "[/red]"})).rename(
        columns={"age": MARKUP}
    )
    return train("classification", frame, data={"target": "price"}, sweep={"fit.l2": [1e-3, 1e-2, 0.1]}, report=True)


def test_the_page_is_self_contained_leads_with_the_answer_and_keeps_text_as_text(marked, cli):
    page = Page((marked.path / "report.html").read_text())
    assert all(own["src"].startswith("data:image/png") for _, own in page.tags if "src" in own)
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags} and MARKUP in page.text
    order = [
        "The best of 3 settings",
        "untouched test rows",
        "95% interval",
        "Always guessing",
        "Ranked settings",
        "Confusion",
    ]
    assert [page.text.index(words) for words in order] == sorted(page.text.index(words) for words in order)
    assert {"roc.png", "importance.png", "sweep_0.png", "path_l2.png"} <= {
        p.name for p in (marked.path / "figures").iterdir()
    }


def test_report_rebuilds_one_run_and_compares_two(train, cli, tmp_path):
    runs = [
        train(data={"name": "lecture"}, model={"name": "polynomial", "degree": d}, validation={"folds": "loo"})
        for d in (1, 2)
    ]
    assert cli("report", runs[0].path)[0] == 0 and "1.61017" in (runs[0].path / "report.html").read_text()
    assert cli("report", *(run.path for run in runs), "--out", tmp_path / "both.html")[0] == 0
    compared = Page((tmp_path / "both.html").read_text()).text
    assert "0.3543" in compared and "0.307" in compared and "model.degree" in compared


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_real_browser_shows_markup_as_text(marked, tmp_path):
    quiet = [
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    command = ["chromium", "--headless", "--disable-gpu", *quiet, f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    shown = subprocess.run(
        [*command, "--dump-dom", (marked.path / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    page = Page(shown.stdout)
    assert "<title>classification</title>" in shown.stdout and MARKUP in page.text
    assert sum(tag == "img" for tag, _ in page.tags) == 4 and "b" not in {tag for tag, _ in page.tags}


@pytest.mark.slow
def test_a_real_tensorboard_serves_curves_hparams_and_figures(configs, tmp_path):
    run = fa_torch.train(configs / "wdbc_mlp.yaml", tmp_path, overrides=["seeds=1"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def get(path, body=None):
        request = Request(
            f"http://127.0.0.1:{port}/data/{path}", body and json.dumps(body).encode(), {"Content-Type": "text/plain"}
        )
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=10))

    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        run.path / "tensorboard",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "startIndex": 0, "sliceSize": 99}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            groups, deadline = [], time.monotonic() + 90
            while sum(len(g["metricValues"]) > 4 for g in groups) < 8 and time.monotonic() < deadline:
                time.sleep(1)
                with suppress(OSError):
                    groups = get("plugin/hparams/session_groups", query)["sessionGroups"]
            tags, images = get("plugin/scalars/tags"), get("plugin/images/tags")
        finally:
            server.terminate()
    scores = {
        (g["hparams"]["fit.lr"], g["hparams"]["fit.l2"]): m["value"]
        for g in groups
        for m in g["metricValues"]
        if m["name"]["tag"] == "score/valid_log_loss"
    }
    assert scores == pytest.approx(run.results.set_index(["fit.lr", "fit.l2"]).valid_log_loss.to_dict())
    assert all({"loss/train", "loss/valid"} <= set(own) for own in tags.values()) and "figures/roc" in images["figures"]


def test_a_narrow_terminal_gets_whole_numbers_and_names(cli, train, monkeypatch):
    models = [{"name": "polynomial", "degree": 2, "cross": False}, {"name": "linear"}]
    run = train(data={"name": "lecture"}, sweep={"model": models, "fit.l2": [0]}, validation={"folds": "loo"})
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "60")
    output = cli("train", run.path / "config.yaml", "--out", run.path)[1]
    assert "valid_mse" in output and "0.3543" in output and "train_mse" not in output
