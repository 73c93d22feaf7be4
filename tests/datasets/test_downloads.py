"""The stop-signal download, from a local server."""

import json
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from stopping import FileSizeLimit, Job, Signal

from braintl.datasets.downloads import fetch_stop_signal
from braintl.errors import InputError


@pytest.fixture
def server(real, monkeypatch):
    """Serve the original files. `server.transform_body` changes the body, but not its Content-Length."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = (real / "stop-signal-originals" / Path(self.path).name).read_bytes()
            self.server.request_count += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(self.server.transform_body(body))

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count, server.transform_body = 0, bytes
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("BRAINTL_STOP_SIGNAL_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_download_matches_the_stop_signal_task_and_is_cached(server, real, tmp_path):
    table = fetch_stop_signal(tmp_path)
    task = np.load(real / "tasks/stop-signal.npz")
    sorted_table, order = table.sort_values("component001"), np.argsort(task["X"][:, 0])
    np.testing.assert_allclose(sorted_table.iloc[:, 4:], task["X"][order], atol=2e-3, rtol=1e-3)
    assert list(sorted_table.dataset) == list(task["dataset"][order])
    assert len(set(zip(sorted_table.label, task["label"][order], strict=True))) == 3
    assert fetch_stop_signal(tmp_path).equals(table)
    assert server.request_count == 4


@pytest.mark.parametrize(
    ("transform_body", "message"),
    [
        (lambda body: pickle.dumps("other").ljust(len(body)), "SHA-256 differs"),
        (lambda body: body[:9000], "Cannot down"),
    ],
    ids=["corrupt", "interrupted"],
)
def test_corrupt_download_is_not_opened_and_a_retry_succeeds(server, tmp_path, monkeypatch, transform_body, message):
    server.transform_body = transform_body
    with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
        patch.setattr("joblib.load", lambda path: pytest.fail("opened an unchecked file"))
        fetch_stop_signal(tmp_path)
    assert not list((tmp_path / "stop-signal").iterdir())
    server.transform_body = bytes
    assert len(fetch_stop_signal(tmp_path)) == 306


def test_modified_cache_file_is_downloaded_again(server, tmp_path):
    table = fetch_stop_signal(tmp_path)
    (tmp_path / "stop-signal/data_ds008.pt").write_bytes(pickle.dumps("other"))
    assert fetch_stop_signal(tmp_path).equals(table)
    assert server.request_count == 5


def test_concurrent_jobs_share_a_download(server, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(fetch_stop_signal, [tmp_path] * 3)
    assert all(map(first.equals, others)) and len(list((tmp_path / "stop-signal").iterdir())) == 4


def test_real_demo_succeeds_after_a_full_disk_and_a_kill(server, braintl, tmp_path, monkeypatch):
    monkeypatch.setenv("BRAINTL_CACHE", str(tmp_path / "cache"))
    demo = ["demo", "--real", "--out", tmp_path / "out"]
    assert f"Insufficient disk space for the download in {tmp_path / 'cache'}" in Job(
        demo, FileSizeLimit(4096)
    ).wait_for_exit(1)
    Job(demo, Signal(signal.SIGKILL, "os.rename .*ds008.pt$")).wait_for_exit(-signal.SIGKILL)
    braintl(*demo)
    assert not list(tmp_path.rglob("*.partial*"))
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["samples"], metrics["units"]) == (306, 63)
    assert metrics["interval"][0] > 0.45
    study_metrics = json.loads((tmp_path / "out/ds008/metrics.json").read_text())
    assert {row["source"] for row in study_metrics["source_gains"]} == {"ds007", "ds009", "ds017A"}
    assert metrics["studies"][1]["auto"] == pytest.approx(study_metrics["balanced_accuracy"])
