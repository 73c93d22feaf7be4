"""Killed jobs, a full disk and concurrent jobs corrupt nothing, and a rerun finishes."""

import errno
import json
import resource
import shutil
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest
from safetensors import safe_open
from stopping import DiskFull, FileSizeLimit, Job, Signal

from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.utilities.outputs import create_output_directory
from braintl.utilities.parallel import ExecutionOptions, map_in_parallel
from braintl.workflows import simulate, transfer

REQUIRES_TORCH = pytest.mark.skipif(not find_spec("lightning_fabric"), reason="needs braintl[deep]")
NETWORKS = [pytest.param(net, marks=REQUIRES_TORCH) for net in ("structured-mlp", "cnn")]
CACHING_COMMANDS = ["extract", "transfer", "predict", "compare"]
FAULT_PATTERNS = dict.fromkeys(["extract", "transfer", "predict"], r"os.rename .*\.safetensors$")
FAULT_PATTERNS |= {"simulate": "open .*study-b.*nii", "compare": r"open .*\.jsonl", "cnn": r"os.rename .*\.npy$"}
FAULT_PATTERNS |= {"structured-mlp": "os.rename .*/checkpoints/", "searchlight": r"open .*\.partial-.*\.nii\.gz"}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """Builds the arguments of a command that writes `out` in a directory, with `cache` beside it."""
    data = tmp_path_factory.mktemp("interrupted") / "data"
    simulate(data, SimulationDesign(studies=2, subjects=3, sessions=1, trials=12, regions=8, signal=3))
    source, target, atlas = data / "study-a", data / "study-b", ["--atlas", data / "atlas.nii.gz"]
    transfer(source, target, data / "model", atlas=atlas[1], classes=["face", "house"], noise_draws=3)
    transfer_arguments = ["--source", source, "--target", target, *atlas, "--class", "face", "--class", "house"]
    train = ["train", *transfer_arguments, "--epochs", 3, "--frames", 1, "--no-saliency", "--device", "cpu"]
    arguments = {
        "extract": ["extract", source, *atlas],
        "transfer": ["transfer", *transfer_arguments, "--noise-draws", 3],
        "predict": ["predict", "--model", data / "model", "--target", target],
        "compare": ["compare", source, target, *atlas, "--methods", "standardised", "--jobs", 1],
        "searchlight": ["searchlight", source, "--mask", data / "mask.nii.gz", "--radius", 10, "--permutations", 19],
        "structured-mlp": [*train, "--patch", 4, "--width", 4, "--depth", 1],
        "cnn": [*train, "--net", "cnn", "--epochs", 1],
    }

    def build_arguments(name, directory, out="out"):
        if name == "simulate":
            return ["simulate", directory / out, "--studies", 2, "--subjects", 2, "--trials", 8]
        return [*arguments[name], "--cache", directory / "cache", "--out", directory / out]

    return build_arguments


@pytest.fixture(scope="module")
def reference_output(command, tmp_path_factory):
    """Returns the output directory of a command that ran without a fault."""
    directory = tmp_path_factory.mktemp("reference")

    def get_output(name):
        if not (directory / name).exists():
            Job(command(name, directory / name)).wait_for_exit()
        return directory / name / "out"

    return get_output


def read_output_files(out):
    """Return the contents of each file in `out`, except for files that contain a path or a time."""
    files = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    if "model" in files:
        files["model"] = safe_open(out / "model", "numpy").metadata()["sha256"]
    assert len(files) > 2
    return {name: name in ("report.html", "metrics.json", "history.tsv") or data for name, data in files.items()}


def list_leftover_files(directory):
    """Return the staging files beside the output and in the cache, where a kill can leave an empty lock file."""
    return [*directory.glob(".*"), *directory.glob("cache/**/*.work/*")]


def read_resumed_fit_count(out):
    return json.loads((out / "metrics.json").read_text())["resumed_fits"]


@pytest.mark.parametrize("name", ["simulate", "searchlight", *CACHING_COMMANDS, *NETWORKS])
def test_killed_job_leaves_no_output_and_concurrent_reruns_share_its_cache(command, reference_output, tmp_path, name):
    Job(command(name, tmp_path), Signal(SIGKILL, FAULT_PATTERNS[name], occurrence=2)).wait_for_exit(-SIGKILL)
    assert list_leftover_files(tmp_path) and not (tmp_path / "out").exists()

    jobs = [Job(command(name, tmp_path, out)) for out in ("out", "other")]
    output = [job.wait_for_exit() for job in jobs]
    assert (
        read_output_files(tmp_path / "out")
        == read_output_files(tmp_path / "other")
        == read_output_files(reference_output(name))
    )
    assert not list_leftover_files(tmp_path) and not list(
        tmp_path.glob("cache/c[ho]*/*")
    )  # checkpoints and comparisons
    if name == "compare":
        assert read_resumed_fit_count(tmp_path / "out") + read_resumed_fit_count(tmp_path / "other") > 0
    if name == "structured-mlp":
        assert any("epoch 1:" not in text and "epoch 3:" in text for text in output)


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGHUP], ids=lambda number: number.name)
@pytest.mark.parametrize("name", ["simulate", "searchlight", *CACHING_COMMANDS, *NETWORKS])
def test_signalled_job_leaves_no_staging_files(command, tmp_path, name, number):
    assert "Traceback" not in Job(command(name, tmp_path), Signal(number, FAULT_PATTERNS[name])).wait_for_exit(
        128 + number
    )
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}


def test_workers_exit_when_parent_is_killed():
    job = "import os; from braintl.utilities.parallel import ExecutionOptions, map_in_parallel; "
    job += "map_in_parallel(abs, [1, 2], ExecutionOptions(2), '', processes=True); "
    killed = subprocess.run([sys.executable, "-c", job + "os.kill(os.getpid(), 9)"], capture_output=True, timeout=120)
    assert killed.returncode == -SIGKILL  # `run` returns only when no worker holds the pipes


def test_demo_recovers_from_kill_and_full_disk(tmp_path):
    demo = ["demo", "--out", tmp_path / "out"]
    Job(demo, Signal(SIGKILL, FAULT_PATTERNS["transfer"])).wait_for_exit(-SIGKILL)
    assert "Insufficient disk space" in Job(demo, FileSizeLimit(4096)).wait_for_exit(1)
    assert not list(tmp_path.iterdir())
    assert "Balanced accuracy" in Job(demo).wait_for_exit()


@pytest.mark.parametrize(("number", "status"), [(SIGKILL, -SIGKILL), (SIGTERM, 143)], ids=["SIGKILL", "SIGTERM"])
def test_kill_during_directory_swap_preserves_previous_output(
    command, reference_output, braintl, tmp_path, number, status
):
    shutil.copytree(reference_output("simulate"), tmp_path / "out")
    arguments = [*command("simulate", tmp_path), "--seed", 1]
    Job([*arguments, "--overwrite"], Signal(number, "os.rename .*/new .*/out$")).wait_for_exit(status)
    assert (tmp_path / "out").exists() == (number == SIGTERM)
    assert "holds earlier results" in braintl(*arguments, status=2)
    assert read_output_files(tmp_path / "out") == read_output_files(
        reference_output("simulate")
    ) and not list_leftover_files(tmp_path)


@pytest.mark.parametrize("name", ["simulate", "searchlight", *CACHING_COMMANDS, *NETWORKS])
def test_full_disk_preserves_previous_output(command, reference_output, tmp_path, name):
    shutil.copytree(reference_output(name).parent, tmp_path, dirs_exist_ok=True)
    largest = max(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())
    output = Job([*command(name, tmp_path), "--overwrite", "-q"], FileSizeLimit(largest // 2)).wait_for_exit(1)
    assert output.startswith(f"Error: Insufficient disk space for {tmp_path / 'out'} (") and output.count("\n") == 1
    assert read_output_files(tmp_path / "out") == read_output_files(reference_output(name)) and not list_leftover_files(
        tmp_path
    )


def test_full_disk_preserves_previous_model(tmp_path):
    samples = simulate_samples(SimulationDesign(studies=1, subjects=2, regions=8))
    decoder = TransferDecoder().fit(samples.X, samples.table.label, samples.domains)
    decoder.save(tmp_path / "model")
    before, limits = (tmp_path / "model").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            decoder.save(tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "model").read_bytes() == before and not list_leftover_files(tmp_path)


@pytest.mark.parametrize("name", ["compare", NETWORKS[0]])
def test_checkpoints_resume_into_another_directory_after_full_disk(command, reference_output, tmp_path, name):
    Job(command(name, tmp_path), DiskFull("report.html")).wait_for_exit(1)
    output = Job(command(name, tmp_path, "other")).wait_for_exit()
    assert read_resumed_fit_count(tmp_path / "other") == 6 if name == "compare" else "epoch 3:" not in output
    assert read_output_files(tmp_path / "other") == read_output_files(reference_output(name))


@pytest.mark.parametrize("name", ["extract", "compare", NETWORKS[0]])
def test_full_cache_does_not_change_output(command, reference_output, tmp_path, name):
    Job(command(name, tmp_path), DiskFull("/cache/(signals|comparisons|checkpoints)")).wait_for_exit()
    assert read_output_files(tmp_path / "out") == read_output_files(reference_output(name))


@REQUIRES_TORCH
def test_full_clip_cache_is_reported(command, reference_output, tmp_path):
    smallest = min(path.stat().st_size for path in reference_output("cnn").parent.rglob("*.npy"))
    output = Job(command("cnn", tmp_path), FileSizeLimit(smallest // 2)).wait_for_exit(1)
    assert f"Insufficient disk space for the clips in {tmp_path / 'cache/clips'}" in output and not list_leftover_files(
        tmp_path
    )
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.parametrize("name", ["simulate", "searchlight", *CACHING_COMMANDS, NETWORKS[0]])
def test_concurrent_job_on_same_output_is_refused(command, tmp_path, name):
    with create_output_directory(tmp_path / "out") as directory:
        (directory / "first").touch()
        assert "Another job is writing" in Job([*command(name, tmp_path), "--overwrite"]).wait_for_exit(2)
    assert (tmp_path / "out/first").exists() and not (tmp_path / "cache").exists()


def test_ineffective_locks_leave_no_partial_output(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda file, how: None)  # as between the machines of some clusters
    with (
        pytest.raises(InputError, match="took over"),
        create_output_directory(tmp_path / "out", overwrite=True) as first,
    ):
        with create_output_directory(tmp_path / "out") as second:
            (second / "whole").touch()
        (first / "last part").mkdir(parents=True)
    assert (tmp_path / "out/whole").exists() and not list_leftover_files(tmp_path)


def test_running_tasks_finish_after_full_disk_error():
    started, finished = threading.Event(), []

    def process_item(item):
        if item == 0:
            started.wait(60)
            raise OSError(errno.ENOSPC, "full")
        started.set()
        time.sleep(0.05)
        finished.append(item)

    with pytest.raises(OSError, match="full"):
        map_in_parallel(process_item, range(200), ExecutionOptions(jobs=2), "")
    assert 1 in finished and len(finished) < 199
