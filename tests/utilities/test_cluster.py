"""Reading on a real Dask cluster, on this machine's loopback address."""

import os
import signal
import sys

import pytest
from studies import assert_same_samples, write_atlas, write_raw_study

from braintl.data import cache
from braintl.data.load import find_study, load
from braintl.errors import InputError
from braintl.utilities import parallel as module
from braintl.utilities.parallel import ExecutionOptions

distributed = pytest.importorskip("distributed", reason='needs the extra "cluster"')
LOOPBACK_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": 50,
}


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_OPTIONS) as cluster:
        yield cluster


def test_runs_of_a_killed_worker_are_rescheduled(cluster, tmp_path):
    study = find_study(write_raw_study(tmp_path / "study", runs=range(1, 7)), write_atlas(tmp_path))
    pid_log, killed = tmp_path / "pid_log", tmp_path / "killed"

    def install_crashing_reader():
        original = cache.region_signals

        def read_or_crash(image, *arguments, **options):
            with pid_log.open("a") as file:
                print(os.getpid(), file=file)
            if image.name == "sub-01_task-stop_run-05_bold.nii.gz" and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return original(image, *arguments, **options)

        cache.region_signals = read_or_crash

    with distributed.Client(cluster) as client:
        client.run(install_crashing_reader)
    remote = study.read_samples(ExecutionOptions(cache=tmp_path / "shared", scheduler=cluster.scheduler_address))
    assert killed.exists()
    assert str(os.getpid()) not in pid_log.read_text().split()
    assert_same_samples(remote, study.read_samples(ExecutionOptions(cache=tmp_path / "local")))


def test_extract_on_a_cluster(cluster, tmp_path, monkeypatch):
    write_raw_study(tmp_path / "study")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)  # the workers have another working directory
    study = find_study("study", write_atlas(tmp_path))
    study.extract("out", ExecutionOptions(cache="cache", scheduler=cluster.scheduler_address))
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == 4
    assert_same_samples(load("out"), study.read_samples())


def test_worker_errors_reach_the_client(cluster, tmp_path):
    study = find_study(write_raw_study(tmp_path / "study"), write_atlas(tmp_path))
    for image in tmp_path.glob("study/sub-02/func/*.nii.gz"):
        image.unlink()
    with pytest.raises(InputError, match=r"(?s)2 problems.*sub-02_task-stop_run-01_bold\.nii\.gz does not exist"):
        study.read_samples(ExecutionOptions(scheduler=cluster.scheduler_address))


def test_cluster_without_workers_times_out(monkeypatch):
    monkeypatch.setattr(module, "WORKER_TIMEOUT_SECONDS", 0.1)
    with (
        distributed.LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as empty,
        pytest.raises(InputError, match="dask worker"),
    ):
        module.map_in_parallel(abs, [1], ExecutionOptions(scheduler=empty.scheduler_address), "")


def test_missing_dask_error_names_the_extra(cluster, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"\.\[cluster\]"):
        patch.setitem(sys.modules, "distributed", None)
        module.map_in_parallel(abs, [1], ExecutionOptions(scheduler=cluster.scheduler_address), "")
