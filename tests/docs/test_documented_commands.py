"""Runs the commands and snippets in the docs, on simulated studies under the names that the docs use."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, STDOUT

import nibabel as nib
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pages import CLONE_ONLY_PROGRAMS, PAGES_WITH_CODE_BLOCKS, find_code_blocks, format_page_id, parse_commands
from safetensors.numpy import load_file
from studies import MNI, make_motion, write_file

from braintl.datasets.hcp_tasks import HcpDesign, write_hcp
from braintl.datasets.simulation import SimulationDesign, write_studies

REDUCED_SIZE_FLAGS = {
    "transfer": ["--noise-draws", "3"],
    "compare": ["--repeats", "0", "--k", "5", "--epochs", "2", "--jobs", "1", "--max-sources", "1"],
    "searchlight": ["--permutations", "19"],
    "train": ["--epochs", "1", "--repeats", "1", "--no-saliency"],
}


def move_to_derivatives(raw, derivative):
    """Move the images of `raw` into fMRIPrep's layout in `derivative`."""
    write_file(
        derivative / "dataset_description.json", {"DatasetType": "derivative", "GeneratedBy": [{"Name": "fMRIPrep"}]}
    )
    for seed, image in enumerate(sorted(raw.glob("sub-*/func/*_bold.nii.gz"))):
        stem = str(derivative / image.relative_to(raw)).removesuffix("_bold.nii.gz")
        write_file(Path(f"{stem}_desc-confounds_timeseries.tsv"), make_motion(seed, nib.load(image).shape[3]))
        image.rename(f"{stem}_{MNI}_desc-preproc_bold.nii.gz")


def copy_as_stop_signal(source, study, task, suffix=""):
    names = {"face": f"successful stop{suffix}", "house": f"failed stop{suffix}", "tool": "go", "word": "junk"}
    for path in [*source.glob("task-*.json"), *source.glob("sub-*/func/*run-1*")]:
        destination = study / str(path.relative_to(source)).replace("objects", task)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
        if path.suffix == ".tsv":
            write_file(destination, pd.read_csv(path, sep="\t").replace(names))


def install_atlas(image, nilearn_directory):
    """Install a simulated atlas in nilearn's cache as AAL and Schaefer-100."""
    aal, codes = nilearn_directory / "aal_SPM12/aal/atlas/AAL.nii", range(1, 49)
    write_file(aal, nib.load(image))
    labels = "".join(f"<label><index>{code}</index><name>r{code}</name></label>" for code in codes)
    write_file(aal.with_suffix(".xml"), f"<atlas><data>{labels}</data></atlas>")
    stem = nilearn_directory / "schaefer_2018/Schaefer2018_100Parcels_7Networks_order"
    write_file(Path(f"{stem}_FSLMNI152_1mm.nii.gz"), nib.load(image))
    write_file(Path(f"{stem}.txt"), "".join(f"{code}\tr{code}\t0\t0\t0\t0\n" for code in codes))


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs")
    write_studies(root, SimulationDesign(studies=4, subjects=4, trials=16, signal=2))
    install_atlas(root / "atlas.nii.gz", root / "nilearn")
    for source, task in zip("abc", ["stopword", "stopmanual", "stopvocal"], strict=True):
        copy_as_stop_signal(root / f"study-{source}", root / "ds000007", task)
    copy_as_stop_signal(root / "study-d", root / "ds000008", "conditionalstopsignal", "-critical")
    for name in ("study-a", "study-b", "ds000007", "ds000008"):
        move_to_derivatives(root / name, root / name / "derivatives/fmriprep")
    move_to_derivatives((root / "study-c").rename(root / "lab"), root / "lab-fmriprep")

    write_hcp(root / "hcp", HcpDesign(subject_count=4, grid_side=12))
    write_hcp(root / "others", HcpDesign(subject_count=4, first_subject=5, grid_side=12, tasks=("MOTOR",)))
    for directory, name in zip(sorted((root / "others").glob("[0-9]*")), ["103818", "105923", "111312"], strict=False):
        directory.rename(root / "others" / name)
    for table, study in [("source", "study-a"), ("target", "study-b")]:
        rows = []
        for run in sorted((root / study).rglob("*run-1*_bold.nii.gz")):
            for volume, label in enumerate(["heat", "warmth"]):
                path = write_file(
                    root / f"maps-{table}/{run.name[:6]}_{label}.nii.gz", nib.load(run).slicer[..., volume]
                )
                rows.append(
                    {"path": path.relative_to(root), "subject": run.name[4:6], "label": label, "rating": 3 - 2 * volume}
                )
        write_file(root / f"{table}.tsv", pd.DataFrame(rows))
    (root / "rejection").symlink_to(root)
    write_file(root / "atlases/aal.nii.gz", nib.load(root / "atlas.nii.gz"))
    write_file(root / "signatures/pdm.nii.gz", nib.load(root / "atlas.nii.gz"))
    return root


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=50, **loopback_options) as cluster:
        yield cluster.scheduler_address


def run_distributed_training(node_commands, braintl, directory):
    """Run each node's `torchrun` command on this machine, and compare the result with a single process."""
    pytest.importorskip("lightning_fabric")
    if sys.platform != "linux":
        pytest.skip("the loopback interface is named for Linux")
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        rendezvous_flags = ["--master-addr", "127.0.0.1", "--master-port", str(port_socket.getsockname()[1])]
    shared_flags = [*REDUCED_SIZE_FLAGS["train"], "--dropout", "0", "--frames", "4", "-q"]
    shared_flags += ["--batch", "3", "--session-epochs", "0"]  # three clips are shared unevenly; a session has only one
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as stack:
        processes = []
        for node_index, arguments in enumerate(node_commands):
            program_index = arguments.index("--no-python")
            environment = {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            environment["BRAINTL_CACHE"] = str(directory / f"cache-{node_index}")
            command = [*arguments[:program_index], *rendezvous_flags, *arguments[program_index:], *shared_flags]
            process = subprocess.Popen(command, env=os.environ | environment, stdout=PIPE, stderr=STDOUT, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        output = "".join(process.communicate(timeout=600)[0] for process in processes)
    assert not any(process.returncode for process in processes) and output.count("Balanced accuracy") == 1, output

    braintl(*arguments[program_index + 2 :], *shared_flags, "--out", "single-process", "--overwrite")
    directories = Path(arguments[arguments.index("--out") + 1]), Path("single-process")
    distributed_weights, single_process_weights = (
        load_file(output_directory / "model") for output_directory in directories
    )
    assert distributed_weights.keys() == single_process_weights.keys()
    for name in single_process_weights:
        assert_allclose(distributed_weights[name], single_process_weights[name], atol=2e-5, err_msg=name)
    assert_allclose(
        *(
            pd.read_csv(output_directory / "predictions.tsv", sep="\t").filter(regex="^p_")
            for output_directory in directories
        ),
        atol=1e-4,
    )


@pytest.mark.parametrize("page", PAGES_WITH_CODE_BLOCKS, ids=format_page_id)
def test_documented_commands_and_snippets_run(page, studies, braintl, tmp_path, monkeypatch, request):
    for path in studies.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NILEARN_DATA", str(studies / "nilearn"))
    monkeypatch.setattr(
        "requests.Session.send", lambda *args, **kwargs: pytest.fail("a documented command sent an HTTP request")
    )
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, {})
        elif all(arguments[0] == "torchrun" for arguments in parse_commands(code)):
            run_distributed_training(parse_commands(code), braintl, tmp_path)
        else:
            for arguments in parse_commands(code):
                if arguments[0] in CLONE_ONLY_PROGRAMS or arguments[:3] == [
                    "braintl",
                    "demo",
                    "--real",
                ]:  # see test_downloads.py
                    continue
                assert arguments[0] == "braintl", f"no test runs: {arguments}"
                if "--scheduler" in arguments:
                    arguments[arguments.index("--scheduler") + 1] = request.getfixturevalue("scheduler")
                braintl(*arguments[1:], *REDUCED_SIZE_FLAGS.get(arguments[1], []))
