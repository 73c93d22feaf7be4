"""Decoding in sample space agrees with the same steps on all features."""

import tracemalloc
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import balanced_accuracy_score

from braintl import workflows
from braintl.audit.checks import build_samples
from braintl.data.load import load
from braintl.decoder import TransferDecoder
from braintl.evaluation.baseline_scores import predict_alignment_baselines
from braintl.evaluation.protocols import Protocol, fit_decoder
from braintl.utilities import columns


def simulate_voxels(seed, voxel_count=2400, subject_count=6, trial_count=12, offset=1.0):
    rng, shared_rng = np.random.default_rng(seed), np.random.default_rng(100)
    patterns, components = shared_rng.normal(size=(3, voxel_count)), shared_rng.normal(size=(4, voxel_count))
    subjects = np.repeat(np.arange(subject_count), trial_count)
    labels = np.concatenate([rng.permutation(trial_count) % 3 for _ in range(subject_count)])
    X = rng.normal(size=(len(labels), voxel_count)) + 0.4 * rng.normal(size=(len(labels), 4)) @ components
    X += 0.16 * patterns[labels] + offset * rng.normal(size=(subject_count, voxel_count))[subjects]
    domains = pd.DataFrame({"dataset": f"study{seed}", "subject": subjects.astype(str)})
    return build_samples(np.float32(X * rng.uniform(0.5, 2, voxel_count)), np.array(list("abc"))[labels], domains)


@pytest.mark.parametrize("offset", [1, 1000])
@pytest.mark.parametrize("missing_count", [0, 800])
def test_inference_in_sample_space_equals_inference_on_all_features(monkeypatch, offset, missing_count):
    decoder, target = (
        fit_decoder(TransferDecoder(), simulate_voxels(0, offset=offset)),
        simulate_voxels(1, offset=offset),
    )
    X = target.X.to_numpy().copy()
    X[:, :missing_count] = np.nan
    actual = decoder.predict_proba(X, target.domains)
    monkeypatch.setattr(columns, "MIN_WIDE_COLUMNS", 10**9)
    assert_allclose(actual, decoder.predict_proba(X, target.domains), atol=2e-3)
    assert balanced_accuracy_score(target.table["label"], decoder.classes_[actual.argmax(axis=1)]) > 0.6


def test_fit_in_sample_space_recovers_the_parameters_of_all_features(monkeypatch):
    source = simulate_voxels(0)
    source = source.take((source.table["label"] != "a").to_numpy() | (np.arange(len(source.X)) % 2 == 0))
    source = replace(source, table=source.table.assign(dataset=np.where(source.table["subject"] < "3", "x", "y")))
    actual = fit_decoder(TransferDecoder(), source).aligner_
    monkeypatch.setattr(columns, "MIN_WIDE_COLUMNS", 10**9)
    expected = fit_decoder(TransferDecoder(), source).aligner_
    assert_allclose(actual.patterns, expected.patterns, atol=1e-4)
    assert_allclose(actual.reference.mean, expected.reference.mean, atol=1e-4)
    assert_allclose(actual.reference.scale, expected.reference.scale, rtol=1e-6)
    assert np.corrcoef(actual.means.ravel(), expected.means.ravel())[0, 1] > 0.99


def test_outlying_row_does_not_change_the_other_predictions():
    decoder, target = fit_decoder(TransferDecoder(), simulate_voxels(0)), simulate_voxels(1)
    X = target.X.to_numpy().copy()
    expected = decoder.predict(X, target.domains)
    X[0] *= 1e4
    assert (decoder.predict(X, target.domains) == expected)[1:].mean() > 0.9


@pytest.mark.parametrize("classifier", ["lda", "svm"])
def test_baselines_in_sample_space_equal_those_on_all_features(monkeypatch, classifier):
    arguments = TransferDecoder(classifier=classifier), simulate_voxels(0), simulate_voxels(1), Protocol(), np.empty(0)
    actual = predict_alignment_baselines(*arguments)
    for method, predicted in actual.items():
        baseline = fit_decoder(TransferDecoder(method, classifier=classifier), arguments[1])
        assert (predicted == baseline.predict(arguments[2].X, arguments[2].domains)).mean() > 0.95


def test_fit_and_predict_do_not_copy_the_samples():
    X = np.random.default_rng(0).standard_normal((64, 300_000), np.float32)
    domains, decoder = pd.DataFrame({"dataset": "a", "subject": np.arange(64) // 8, "session": 1}), TransferDecoder()
    tracemalloc.start()
    decoder.fit(X, np.arange(64) % 2, domains).predict(X, domains)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes - decoder.aligner_.noise.scaling.basis.nbytes < 1.5 * X.nbytes  # a float64 copy is 2 * X.nbytes


def test_saved_voxel_model_predicts_as_transfer_does(tmp_path):
    shape = (15, 16, 10)
    nib.save(nib.Nifti1Image(np.ones(shape, np.uint8), np.eye(4)), tmp_path / "mask.nii")
    for seed, name in enumerate(["source", "target"]):
        samples = simulate_voxels(seed)
        nib.save(nib.Nifti1Image(samples.X.to_numpy().T.reshape(*shape, -1), np.eye(4)), tmp_path / f"{name}.nii")
        table = samples.table[["dataset", "subject", "label"]].assign(path=f"{name}.nii", volume=samples.table.index)
        table.to_csv(tmp_path / f"{name}.tsv", sep="\t", index=False)
    arguments = tmp_path / "source.tsv", tmp_path / "target.tsv", tmp_path / "transfer"
    metrics = workflows.transfer(*arguments, mask=tmp_path / "mask.nii")
    workflows.predict(tmp_path / "transfer", tmp_path / "target.tsv", tmp_path / "predict")
    expected, actual = (pd.read_csv(tmp_path / name / "predictions.tsv", sep="\t") for name in ("transfer", "predict"))
    pd.testing.assert_frame_equal(actual, expected)
    assert metrics["balanced_accuracy"] > 0.7
    assert nib.load(tmp_path / "transfer/patterns.nii.gz").shape == (*shape, 3)

    workflows.extract(tmp_path / "target.tsv", tmp_path / "tables", mask=tmp_path / "mask.nii")
    assert_array_equal(np.float32(load(tmp_path / "tables").X), samples.X)
    decoder = TransferDecoder.load(tmp_path / "transfer/model")
    basis = np.linalg.qr(np.vstack(decoder.aligner_.vectors).T)[0]
    assert decoder.kept_samples() is None and basis.shape[1] < 0.6 * len(samples.X)


def test_real_voxels_decode_new_people(real):
    image = nib.load(real / "rejection/maps/sub-01_heat.nii.gz")
    mask = nib.Nifti1Image(np.uint8(np.nan_to_num(image.get_fdata()) != 0), image.affine)
    source, target = (load(real / f"rejection/{name}.tsv", mask=mask) for name in ("source", "target"))
    predicted = fit_decoder(TransferDecoder(), source).predict(target.X, target.domains)
    assert balanced_accuracy_score(target.table["label"], predicted) >= 0.8
