import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import fa_torch
from fa_torch.data import wpbc

ROWS = [
    f"{i},{'RN'[i % 3 > 0]},{i}," + ",".join(map(str, np.random.default_rng(i).random(31))) + ",?" for i in range(12)
]
CONTENT = "\n".join(ROWS).encode()


@pytest.fixture
def served(monkeypatch, tmp_path):
    """A loopback server in place of UCI's, an empty cache, and a small stand-in for the file."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = replies.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(wpbc, "URL", f"http://127.0.0.1:{server.server_port}/wpbc.data")
    monkeypatch.setattr(wpbc, "SHA256", hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setattr(wpbc, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FA_TORCH_DATA", raising=False)
    yield replies
    server.shutdown()
    server.server_close()


def test_it_is_downloaded_once(served):
    served += [(200, CONTENT), (500, b"")]
    assert wpbc.fetch() == wpbc.fetch() == CONTENT.decode() and len(served) == 1


@pytest.mark.parametrize("reply", [(404, b""), (200, CONTENT[:-9])])
def test_a_failed_download_caches_nothing_and_says_what_to_do(served, tmp_path, reply):
    served.append(reply)
    with pytest.raises(ValueError, match=r"Get wpbc.data from .* FA_TORCH_DATA"):
        wpbc.fetch()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("task", "clinical", "count"), [("classification", False, 30), ("regression", True, 32)])
def test_the_named_folder_comes_first_and_neither_target_nor_id_is_an_input(
    served, tmp_path, monkeypatch, train, task, clinical, count
):
    (tmp_path / "wpbc.data").write_bytes(CONTENT.replace(b"\n", b"\r\n"))
    monkeypatch.setenv("FA_TORCH_DATA", str(tmp_path))
    model = fa_torch.load(train(task, data={"name": "wpbc", "clinical": clinical}))
    assert len(model.inputs) == count and model.encoder.fill.max() < 1


def test_recurrence_is_barely_predictable_and_time_a_little(reference, train):
    scores = [train("classification", data={"name": "wpbc"}, seed=seed).summary for seed in range(5)]
    assert np.mean([s["best"]["metrics"]["valid_auc"] for s in scores]) == pytest.approx(0.61, abs=0.05)
    assert scores[0]["positive"] == "recurrence" and scores[0]["baseline"]["accuracy"] == pytest.approx(151 / 198)
    run = train(data={"name": "wpbc"}, fit={"l2": "auto"}, validation={"test_fraction": 0})
    assert run.summary["best"]["metrics"]["valid_rmse"] == pytest.approx(31.6, abs=0.8)
