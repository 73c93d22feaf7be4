"""`braintl train` as a user runs it: layouts, label leakage, invalid input and missing PyTorch."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("torch")
pytest.importorskip("lightning_fabric")

import torch

from braintl.data.classes import select_classes
from braintl.data.load import find_study
from braintl.datasets.hcp_tasks import HcpDesign, write_hcp
from braintl.datasets.simulation import SimulationDesign, write_studies
from braintl.networks.clips import ClipOptions, plan_clips, read_clips
from braintl.networks.cnn import CNN, Convolution
from braintl.networks.network import Network
from braintl.networks.settings import TrainingOptions
from braintl.networks.voxel_grid import partition_into_patches
from braintl.workflows.inputs import collect_labels

COMMAND = [sys.executable, "-c", "from braintl.cli.main import main; main()"]
LABELS = (HcpDesign(grid_side=10).labels + 5) // 6  # eight regions
AFFINE = np.diag([5.0, 5, 5, 1])


@pytest.fixture(scope="module", autouse=True)
def limit_torch_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def write_maps(directory, name, people, high_resolution=False):
    """Class `a` raises region 1, and `b` region 2. `high_resolution` halves the voxel size and mirrors the map."""
    rows = []
    for person in people:
        for code, label in enumerate("ab", 1):
            values = 4.0 * np.equal(LABELS, code) + np.random.default_rng([person, code]).normal(size=LABELS.shape)
            image = nib.Nifti1Image(values.astype(np.float32), AFFINE)
            if high_resolution:
                affine = nib.affines.from_matvec(np.diag([-2.5, 2.5, 2.5]), [46.25, -1.25, -1.25])
                image = nib.Nifti1Image(1000 * np.kron(values, np.ones((2, 2, 2)))[::-1], affine)
            image.to_filename(directory / f"{name}-{person}{label}.nii.gz")
            rows.append((f"{name}-{person}{label}.nii.gz", f"{person:02}", label))
    pd.DataFrame(rows, columns=["path", "subject", "label"]).to_csv(directory / f"{name}.tsv", sep="\t", index=False)


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maps")
    nib.Nifti1Image(LABELS, AFFINE).to_filename(directory / "atlas.nii.gz")
    write_maps(directory, "source", range(1, 11))
    write_maps(directory, "target", range(11, 16))
    write_maps(directory, "fine", range(11, 16), high_resolution=True)
    return directory


@pytest.fixture(scope="module")
def hcp(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hcp")
    write_hcp(directory, HcpDesign(subject_count=5, grid_side=8, signal=3))
    return directory


@pytest.fixture
def train(braintl, maps, tmp_path):
    def run_train(*arguments, source=maps / "source.tsv", atlas=maps / "atlas.nii.gz", out="out", status=0):
        defaults = ["--source", source, "--atlas", atlas, "--out", tmp_path / out, "--epochs", 4, "--no-saliency", "-q"]
        output = braintl("train", *defaults, *arguments, status=status)
        return output if status else json.loads((tmp_path / out / "metrics.json").read_text())

    return run_train


def read_probabilities(directory):
    return pd.read_csv(directory / "predictions.tsv", sep="\t").set_index("path").filter(like="p_").sort_index()


def write_edited_target(maps, name, edit_table):
    edit_table(pd.read_csv(maps / "target.tsv", sep="\t", dtype=str)).to_csv(maps / name, sep="\t", index=False)
    return maps / name


def test_source_is_split_by_person_and_recorded_command_reproduces_predictions(train, braintl, maps, tmp_path):
    metrics = train("--repeats", 2, "--saliency", "--align", "standardised", "--drop", "4")
    assert metrics["balanced_accuracy"] == 1 and len(metrics["repeats"]) == 2
    assert "features + standardised" in metrics["baselines"]
    split = pd.read_csv(tmp_path / "out" / "split.tsv", sep="\t").query("seed == 0")
    assert split["part"].value_counts().to_dict() == {"train": 7, "test": 2, "validation": 1}
    test_subjects = pd.read_csv(tmp_path / "out" / "predictions.tsv", sep="\t")["subject"]
    assert set(test_subjects) == set(split.query("part == 'test'")["subject"])
    sums = pd.read_csv(tmp_path / "out" / "saliency-smoothgrad.tsv", sep="\t", index_col="region")
    assert (sums["a"] / sums["voxels"]).idxmax() in (1, 2) and 4 not in sums.index

    expected = read_probabilities(tmp_path / "out")
    braintl(*shlex.split(metrics["command"])[1:], "--overwrite", "-q")
    assert_array_equal(read_probabilities(tmp_path / "out"), expected)


@pytest.mark.parametrize("net", ["structured-mlp", "cnn"])
def test_predictions_are_independent_of_target_labels_order_and_other_clips(train, braintl, maps, tmp_path, net):
    train("--target", maps / "target.tsv", "--net", net, "--epochs", 2)
    expected = read_probabilities(tmp_path / "out")
    relabelled = write_edited_target(
        maps, "wrong.tsv", lambda table: table.assign(label=table["label"][::-1].to_numpy())[:2:-1]
    )
    train("--target", relabelled, "--net", net, "--epochs", 2, out="wrong")
    assert_allclose(read_probabilities(tmp_path / "wrong"), expected[3:], atol=1e-5)
    single_map = write_edited_target(maps, "one.tsv", lambda table: table.drop(columns="label")[:1])
    braintl("predict", "--model", tmp_path / "out" / "model", "--target", single_map, "--out", tmp_path / "one", "-q")
    assert_allclose(read_probabilities(tmp_path / "one"), expected[:1], atol=1e-5)
    assert json.loads((tmp_path / "one" / "metrics.json").read_text())["balanced_accuracy"] is None


def test_target_on_another_grid_and_in_other_units_is_resampled(train, maps, tmp_path):
    train("--target", maps / "target.tsv")
    assert train("--target", maps / "fine.tsv", out="fine")["balanced_accuracy"] == 1
    assert_allclose(read_probabilities(tmp_path / "fine"), read_probabilities(tmp_path / "out"), atol=1e-3)


def test_fine_tuning_reads_only_the_named_subjects_labels(train, maps, tmp_path):
    def swap_test_labels(table):
        return table.assign(label=[*table["label"][:6], "b", "a", "b", "a"])

    original = train("--target", maps / "target.tsv", "--fine-tune", "11,12,13")
    relabelled = train(
        "--target", write_edited_target(maps, "swapped.tsv", swap_test_labels), "--fine-tune", "11,12,13", out="wrong"
    )
    assert (original["samples"], original["balanced_accuracy"], relabelled["balanced_accuracy"]) == (4, 1, 0)
    assert_array_equal(read_probabilities(tmp_path / "wrong"), read_probabilities(tmp_path / "out"))


def test_preset_pre_trains_on_seven_tasks_and_fine_tunes_on_motor(train, hcp, tmp_path):
    arguments = ["--target", f"{hcp}::task=MOTOR::sub=100003-100005", "--fine-tune", "100003,100004", "--net", "cnn"]
    arguments += ["--preset", "hcp-motor", "--scaling", "max", "--epochs", 1]
    metrics = train(*arguments, source=f"{hcp}::sub=100001-100002", atlas=hcp / "atlas.nii.gz")
    assert metrics["classes"] == ["lf", "lh", "rf", "t"] and metrics["samples"] == 10  # rh is decoded, not scored
    assert set(pd.read_csv(tmp_path / "out" / "history.tsv", sep="\t")["stage"]) == {"training", "fine-tuning"}
    assert b"100003" not in (tmp_path / "out" / "model").read_bytes()


def test_classes_in_separate_runs_are_not_scaled_by_run_by_default(train, hcp, tmp_path):
    arguments, inputs = ["--preset", "hcp", "--epochs", 2], {"source": hcp, "atlas": hcp / "atlas.nii.gz"}
    assert train(*arguments, **inputs)["balanced_accuracy"] > 0.5
    assert Network.load(tmp_path / "out" / "model").clip_spec.scaling == "onset"
    assert any(
        "tell runs apart" in text for text in train(*arguments, "--scaling", "run", out="run", **inputs)["cautions"]
    )


def test_bids_runs_with_another_tr_and_clips_shorter_than_the_window(train, tmp_path):
    write_studies(tmp_path, SimulationDesign(studies=2, subjects=4, sessions=1, regions=12, signal=8, shift=0.3))
    arguments = "--target", tmp_path / "study-b", "--frames", 6, "--patch", 3
    metrics = train(*arguments, source=tmp_path / "study-a", atlas=tmp_path / "atlas.nii.gz")
    assert metrics["balanced_accuracy"] > 0.6 and any("TR is 1.5" in note for note in metrics["notes"])


def test_cifti_runs_train_the_mlp_and_not_the_cnn(train, hcp, tmp_path):
    mask = HcpDesign(grid_side=8).labels > 0
    axis = nib.cifti2.BrainModelAxis.from_mask(np.ones(mask.sum(), bool), "CortexLeft")
    names = nib.cifti2.LabelAxis(["atlas"], [{code: (f"r{code}", (0, 0, 0, 0)) for code in range(49)}])
    atlas = tmp_path / "atlas.dlabel.nii"
    nib.Cifti2Image(HcpDesign(grid_side=8).labels[mask][None], (names, axis)).to_filename(atlas)
    for volume in hcp.glob("*/*/*/*MOTOR*/*.nii"):
        run = tmp_path / "cifti" / volume.parent.relative_to(hcp)
        shutil.copytree(volume.parent / "EVs", run / "EVs")
        values = nib.load(volume).get_fdata()[mask].T
        image = nib.Cifti2Image(values, (nib.cifti2.SeriesAxis(0, 0.72, len(values)), axis))
        image.to_filename(run / f"{run.name}_Atlas_MSMAll.dtseries.nii")
    assert train("--saliency", "--epochs", 8, source=tmp_path / "cifti", atlas=atlas)["balanced_accuracy"] > 0.7
    assert nib.load(tmp_path / "out" / "saliency-guided.dscalar.nii").shape == (5, mask.sum())
    assert "needs volumes" in train("--net", "cnn", source=tmp_path / "cifti", atlas=atlas, out="cnn", status=2)


def test_mlp_learns_in_mixed_precision(train, maps):
    assert train("--target", maps / "target.tsv", "--precision", "bfloat16")["balanced_accuracy"] == 1


def test_dropped_region_does_not_affect_features(maps, tmp_path):
    study = find_study(maps / "source.tsv", maps / "atlas.nii.gz")
    clip_spec = plan_clips([study], None, ClipOptions(drop=("1",)))
    network = Network(clip_spec).fit(read_clips(study, clip_spec), TrainingOptions(epochs=1))
    for index in (0, 1):
        nib.Nifti1Image(np.where(LABELS == 1, 50.0 * index, 1), AFFINE).to_filename(tmp_path / f"{index}.nii")
    (tmp_path / "two.tsv").write_text("path\tsubject\n0.nii\t1\n1.nii\t1\n")
    features = network.extract_features(read_clips(find_study(tmp_path / "two.tsv", maps / "atlas.nii.gz"), clip_spec))
    assert_allclose(features[0], features[1], atol=1e-7)


def test_clip_cache_is_reused_and_rebuilt_when_truncated(hcp, monkeypatch):
    study = find_study(f"{hcp}::sub=100001::task=WM", hcp / "atlas.nii.gz")
    clip_spec = plan_clips([study], select_classes(collect_labels([study])))
    clip_path = read_clips(study, clip_spec).table["clip_path"][0]
    frames = np.load(clip_path)
    with monkeypatch.context() as patch:
        patch.setattr("braintl.networks.clips.read_frames", None)
        assert len(read_clips(study, clip_spec).table) == 16
    os.truncate(clip_path, 1000)
    assert_array_equal(np.load(read_clips(study, clip_spec).table["clip_path"][0]), frames)


def test_shared_people_are_rejected_including_in_copied_study(train, maps, tmp_path):
    assert "--same-people" in train("--target", f"{maps / 'source.tsv'}::sub=1-2", status=2)
    copy_path = shutil.copytree(maps, tmp_path / "copy") / "source.tsv"
    assert "10 of the people" in train("--target", copy_path, status=2)
    train("--source", copy_path)
    assert (pd.read_csv(tmp_path / "out" / "split.tsv", sep="\t").groupby("subject")["part"].nunique() == 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--net", "resnet"], "structured-mlp, cnn"),
        (["--epochs", 0], "epochs is 0"),
        (["--keep", "amygdala"], "No region"),
        (["--frames", 27], "one frame"),
        (["--fine-tune", "11"], "--target"),
        (["--target", "{maps}/target.tsv", "--fine-tune", "99"], "--fine-tune names 99"),
        (["--target", "{maps}/target.tsv", "--fine-tune", "11,12,13,14,15"], "leave at least one to decode"),
        (["--target-class", "a"], "--fine-tune"),
        (["--preset", "hcp"], "No source label"),
        (["--net", "cnn", "--batch", 1], "--batch"),
        (["--target", "{maps}/regions.tsv"], "region signals"),
    ],
)
def test_invalid_arguments_are_reported_without_writing_output(train, maps, tmp_path, arguments, message):
    (maps / "regions.tsv").write_text("subject\tlabel\tleft\tright\n1\ta\t0.5\t0.1\n2\tb\t0.2\t0.3\n")
    assert message in train(*(str(argument).format(maps=maps) for argument in arguments), status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(2, 2, 2), (2, 6, 6), (6, 1, 6), (4, 4, 4)])
@pytest.mark.parametrize("stride", [1, 2])
def test_bfloat16_gradients_match_float32_on_small_volumes(shape, stride):
    torch.manual_seed(0)
    layer, x = Convolution(64, 128, 3, stride, 1), torch.randn(8, 64, *shape).to(memory_format=torch.channels_last_3d)
    [exact] = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    with torch.autocast("cpu"):
        y = layer(x)
    [mixed] = torch.autograd.grad(y.float().square().sum(), layer.weight)
    assert (mixed - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 5, 33), (16, 32, 7)])
def test_cnn_accepts_any_grid_shape(shape):
    voxels = partition_into_patches(np.ones(shape), 3)
    assert CNN(shape, voxels, 2, 5).eval()(torch.ones(1, 2, *voxels.shape)).shape == (1, 5)


def build_train_arguments(maps, out, *extra_arguments):
    arguments = ["--source", maps / "source.tsv", "--target", maps / "target.tsv", "--atlas", maps / "atlas.nii.gz"]
    return list(map(str, ["train", *arguments, "--out", out, "--no-saliency", "--device", "cpu", *extra_arguments]))


def test_missing_pytorch_error_names_the_extra(maps, tmp_path):
    script = "import sys; import scipy.stats; sys.modules['torch'] = None; " + COMMAND[2]
    command = [sys.executable, "-c", script, *build_train_arguments(maps, tmp_path / "out")]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and 'pip install ".[deep]"' in process.stderr, process.stderr


def test_real_runs_of_one_person_decode_above_chance(train, real):
    arguments = "--target", f"{real / 'haxby'}::run=9-12", "--same-people", "--epochs", 10
    metrics = train(*arguments, source=f"{real / 'haxby'}::run=1-8", atlas=real / "atlases" / "haxby-25mm.nii.gz")
    assert metrics["samples"] == 32 and metrics["balanced_accuracy"] > metrics["chance"]
