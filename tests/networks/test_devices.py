"""The batch loaders on every device, and CUDA training against the CPU. CUDA tests skip without a GPU."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

pytest.importorskip("torch")
pytest.importorskip("lightning_fabric")

import torch

from braintl.data.classes import ClassMapping
from braintl.data.load import find_study
from braintl.datasets.hcp_tasks import PRESETS, HcpDesign, write_hcp
from braintl.networks.clips import ClipOptions, plan_clips, read_clips
from braintl.networks.loading import ClipLoader, ResidentClipLoader, create_loaders, read_cached_frames
from braintl.networks.network import Network
from braintl.networks.saliency import compute_saliency, sum_by_region
from braintl.networks.settings import Architecture, TrainingOptions
from braintl.networks.training import Trainer

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
for_each_net = pytest.mark.parametrize("net", ["structured-mlp", "cnn"])
DESIGN = HcpDesign(subject_count=8 if torch.cuda.is_available() else 1, tasks=("MOTOR",), grid_side=18, signal=3)
CUDA_OPTIONS = TrainingOptions(epochs=5, device="cuda")


@pytest.fixture(scope="module")
def read_study_clips(tmp_path_factory):
    write_hcp(directory := tmp_path_factory.mktemp("hcp"), DESIGN)
    study = find_study(directory, directory / "atlas.nii.gz")
    classes = ClassMapping(PRESETS["hcp-motor"], tuple((name,) for name in PRESETS["hcp-motor"]))

    def read_scaled_clips(scaling="run"):
        clip_spec = plan_clips([study], classes, ClipOptions(frames=12, patch=2, scaling=scaling))
        return read_clips(study, clip_spec), clip_spec

    return read_scaled_clips


@pytest.fixture(scope="module")
def fit_network(read_study_clips):
    clips, clip_spec = read_study_clips()

    def fit_on_clips(net, options=CUDA_OPTIONS, dropout=0.5, **arguments):
        return Network(clip_spec, Architecture(net, dropout=dropout)).fit(clips, options, **arguments)

    return fit_on_clips


def compute_expected_window(clip, start, scaling):
    frames = np.load(clip["clip_path"])[list(clip["frame_indices"])].astype(float)
    window = frames[start : start + 12]
    if scaling == "max":
        return 100 * ((100 + window) / (100 + window).max(axis=0) - 1)
    return window - frames[:4].mean(axis=0) if scaling == "onset" else window  # 3 s are 4 frames


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("loader_type", [ClipLoader, ResidentClipLoader])
@pytest.mark.parametrize("scaling", ["run", "onset", "max"])
def test_loaders_yield_the_requested_windows(read_study_clips, device, loader_type, scaling):
    clips, clip_spec = read_study_clips(scaling)
    table, rng = clips.table[::-1][:7], np.random.default_rng(0)  # skips frames of a clip file
    batches, starts = [rng.integers(7, size=size) for size in rng.integers(1, 5, 40)], rng.integers(16, size=7)
    windows = []
    for x in loader_type(table, clip_spec, device).load_batches(batches, starts):
        if device == "cuda":
            torch.cuda._sleep(5_000_000)  # lets the host run ahead, which exposes a buffer that is reused too early
        windows.append(x.clone())
    assert [len(x) for x in windows] == [len(batch) for batch in batches]
    expected = np.stack([compute_expected_window(table.iloc[row], starts[row], scaling) for row in range(7)])
    assert_allclose(torch.cat(windows).cpu().numpy(), expected[np.concatenate(batches)], rtol=1e-3, atol=1e-4)


def test_repeated_frames_are_read_and_truncated_file_raises(tmp_path):
    frames, path = np.arange(60, dtype=np.float16).reshape(5, 4, 3), tmp_path / "clip.npy"
    np.save(path, frames)
    indices, out = np.array([0, 1, 1, 3, 4, 0]), np.empty((6, 4, 3), np.float16)
    read_cached_frames(path, indices, out)
    assert_array_equal(out, frames[indices])
    os.truncate(path, path.stat().st_size - 2)
    with pytest.raises(OSError, match="truncated"):
        read_cached_frames(path, indices, out)


@requires_cuda
@for_each_net
def test_cuda_training_matches_cpu(fit_network, read_study_clips, net):
    options = TrainingOptions(epochs=2, precision="float32", learning_rate=1e-5)
    on_cpu, on_cuda = (fit_network(net, replace(options, device=device), dropout=0) for device in ("cpu", "cuda"))
    for column in ("loss", "validation_loss"):
        assert_allclose([row[column] for row in on_cuda.history], [row[column] for row in on_cpu.history], rtol=2e-3)
    clips = read_study_clips()[0]
    assert_allclose(on_cuda.decode(clips, "cuda")[1], on_cpu.decode(clips, "cpu")[1], atol=5e-3)


@requires_cuda
@for_each_net
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_seed_determines_weights_with_any_loader(fit_network, read_study_clips, monkeypatch, net, precision):
    options, (clips, clip_spec) = replace(CUDA_OPTIONS, precision=precision), read_study_clips()
    assert type(create_loaders([clips.table], clip_spec, torch.device("cuda"))[0]) is ResidentClipLoader
    expected = fit_network(net, options).weights
    assert_equal(fit_network(net, options).weights, expected)
    other_seed = fit_network(net, replace(options, seed=1)).weights
    assert not np.array_equal(other_seed["head.3.weight"], expected["head.3.weight"])

    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (1000, 1000))
    assert type(create_loaders([clips.table], clip_spec, torch.device("cuda"))[0]) is ClipLoader
    assert_equal(fit_network(net, options).weights, expected)


@requires_cuda
@for_each_net
def test_resumed_cuda_training_matches_after_learning_rate_decay(read_study_clips, tmp_path, net):
    clips, clip_spec = read_study_clips()
    validation_mask = (clips.table["subject"] == clips.table["subject"].max()).to_numpy()
    labels = clips.table["label"].where(~validation_mask, np.roll(clips.table["label"], 1))  # forces a plateau
    clips, network = replace(clips, table=clips.table.assign(label=labels)), Network(clip_spec, Architecture(net))
    arguments, resumed_rows = (clips, replace(CUDA_OPTIONS, epochs=12), validation_mask), []

    def raise_interruption(row):
        raise RuntimeError("interrupted")

    expected = network.fit(*arguments)
    assert expected.history[-1]["learning_rate"] < expected.history[0]["learning_rate"]
    with pytest.raises(RuntimeError, match="interrupted"):
        network.fit(*arguments, tmp_path, raise_interruption)
    resumed = network.fit(*arguments, tmp_path, resumed_rows.append)
    assert_equal(resumed.weights, expected.weights)
    assert [row["loss"] for row in resumed_rows] == [row["loss"] for row in expected.history[1:]]


@requires_cuda
@for_each_net
@pytest.mark.parametrize("free_bytes", [1000, 2**40])
def test_cuda_steps_do_not_synchronise(fit_network, monkeypatch, net, free_bytes):
    run_step, load_batches, step_counts = Trainer.run_step, ClipLoader.load_batches, []
    is_checked = False

    def run_checked_step(*arguments):  # the check extends through the loading of the next batch
        torch.cuda.set_sync_debug_mode("error" if is_checked else "default")
        step_counts.append(is_checked)
        return run_step(*arguments)

    def load_checked_batches(*arguments):
        try:
            yield from load_batches(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def enable_check(row):  # the first steps initialise cuDNN and the optimiser
        nonlocal is_checked
        is_checked = row["epoch"] >= 2

    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (free_bytes, free_bytes))
    monkeypatch.setattr(Trainer, "run_step", run_checked_step)
    monkeypatch.setattr(ClipLoader, "load_batches", load_checked_batches)
    fit_network(net, replace(CUDA_OPTIONS, epochs=3, session_epochs=0), on_epoch_end=enable_check)
    assert sum(step_counts) == 10


@requires_cuda
@for_each_net
def test_cuda_fine_tuning_changes_only_the_head(fit_network, read_study_clips, net):
    clips, network = read_study_clips()[0], fit_network(net, replace(CUDA_OPTIONS, epochs=20))
    labels = np.where(clips.table["label"].isin(["lf", "rf"]), "foot", "other")
    fine_tuned = network.fit(replace(clips, table=clips.table.assign(label=labels)), replace(CUDA_OPTIONS, epochs=20))
    for name, weights in network.weights.items():
        assert np.array_equal(fine_tuned.weights[name], weights) == name.startswith("body"), name
    assert np.mean(fine_tuned.decode(clips, "cuda")[0] == labels) > 0.9


@requires_cuda
@for_each_net
def test_cuda_saliency_matches_cpu_and_finds_planted_regions(fit_network, read_study_clips, net):
    clips, network = read_study_clips()[0], fit_network(net, replace(CUDA_OPTIONS, epochs=20))
    on_cpu, on_cuda = (compute_saliency(network, clips, "guided", 2, device) for device in ("cpu", "cuda"))
    assert np.linalg.norm(on_cuda - on_cpu) < 0.01 * np.linalg.norm(on_cpu)
    maps = compute_saliency(network, clips, "smoothgrad", device="cuda")
    assert_array_equal(compute_saliency(network, clips, "smoothgrad", device="cuda"), maps)
    means = sum_by_region(network, maps).mean(axis=1) / network.clip_spec.grid.membership.sum(axis=1)
    is_planted = DESIGN.patterns.any(axis=1)
    assert (means[is_planted].to_numpy()[:, None] > means[~is_planted].to_numpy()).mean() > 0.7  # the ROC AUC


@requires_cuda
@for_each_net
def test_cuda_model_predicts_in_a_process_without_gpu(fit_network, read_study_clips, tmp_path, net):
    clips, network = read_study_clips()[0], fit_network(net)
    network.save(tmp_path / "model")
    clips.table.to_pickle(tmp_path / "table.pickle")
    script = """
import sys, types, numpy, pandas, torch
from braintl.networks.network import Network
assert not torch.cuda.is_available()
clips = types.SimpleNamespace(table=pandas.read_pickle(sys.argv[1] + "/table.pickle"))
numpy.save(sys.argv[1] + "/probabilities.npy", Network.load(sys.argv[1] + "/model").decode(clips)[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert_allclose(np.load(tmp_path / "probabilities.npy"), network.decode(clips, "cuda")[1], atol=1e-4)
