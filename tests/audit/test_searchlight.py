"""The searchlight equals nilearn's, keeps labels out of its predictions, and finds a planted blob."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nilearn.decoding import SearchLight
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from studies import write_dlabel, write_file

from benchmarks.searchlight import simulate_study
from braintl.atlas.features import make_mask_atlas
from braintl.audit import searchlight as inference
from braintl.audit.searchlight import SearchlightOptions, cross_validate_spheres, transfer_spheres
from braintl.data.load import load
from braintl.errors import InputError
from braintl.evaluation import searchlight as batching
from braintl.evaluation.searchlight import Spheres, compute_sphere_offsets, score_spheres
from braintl.utilities.parallel import ExecutionOptions
from braintl.workflows import searchlight

AFFINE = nib.affines.from_matvec(np.diag([-4.0, 4, 4]), [20, -40, 0])
SHAPE, BLOB_CENTRE = (10, 9, 6), (8, -24, 8)  # voxel (3, 4, 2), in mm
SPHERES = Spheres(np.arange(256).reshape(8, 8, 4), compute_sphere_offsets(AFFINE, 4))
SERIAL = ExecutionOptions(jobs=1)


def build_spheres(mask, radius):
    return Spheres(mask.regions.astype(int) - 1, compute_sphere_offsets(mask.affine, radius))


def split_folds(fold_indices):
    return list(PredefinedSplit(fold_indices).split())


@pytest.mark.parametrize(("class_count", "sample_count", "radius"), [(2, 60, 4.5), (3, 54, 6.5), (2, 12, 7)])
@pytest.mark.filterwarnings("ignore:Use a custom estimator")
def test_map_equals_nilearn_with_the_same_classifier(class_count, sample_count, radius):
    rng, affine = np.random.default_rng(0), nib.affines.from_matvec(np.diag([-3.0, 3, 4]), [9, 3, -4])
    mask_image = nib.Nifti1Image((rng.random((9, 3, 2)) < 0.7).astype(np.uint8), affine)
    mask, labels = make_mask_atlas(mask_image), np.arange(sample_count) % class_count
    X = 100 + rng.normal(size=(sample_count, len(mask.names))) + rng.normal(0, 0.4, (3, len(mask.names)))[labels]
    spheres, fold_indices = build_spheres(mask, radius), np.arange(sample_count) * 3 // sample_count
    classifier = make_pipeline(StandardScaler(), RidgeClassifier(len(spheres.offsets)))
    expected = SearchLight(mask_image, None, radius, classifier, cv=PredefinedSplit(fold_indices))
    expected.fit(mask.to_image(X.T), labels)
    assert_allclose(score_spheres(X, labels[None], split_folds(fold_indices), spheres)[0], expected.masked_scores_)


@given(st.integers(0, 1000), st.sampled_from([9, 40]), st.booleans())
def test_uneven_classes_and_outcomes_match_sklearn(seed, sample_count, is_outcome):
    rng = np.random.default_rng(seed)
    X, fold_indices = rng.normal(size=(sample_count, 8)), np.arange(sample_count) % 2
    labels = rng.normal(size=sample_count) if is_outcome else np.r_[0, 0, 1, 1, 2, 2, rng.poisson(0.4, 34).clip(0, 2)]
    labels, predicted = labels[:sample_count], np.empty(sample_count)
    spheres = Spheres(np.arange(8).reshape(2, 2, 2), compute_sphere_offsets(AFFINE, 7))  # each holds the whole mask
    for training, test in split_folds(fold_indices):
        indicators = np.eye(3)[labels[training].astype(int) % 3]
        targets = labels[training] if is_outcome else indicators / indicators.sum(axis=0).clip(1)
        model = make_pipeline(StandardScaler(), Ridge(27, fit_intercept=False)).fit(X[training], targets)
        predicted[test] = model.predict(X[test]) if is_outcome else model.predict(X[test]).argmax(axis=1)
    expected = np.corrcoef(labels, predicted)[0, 1] if is_outcome else balanced_accuracy_score(labels, predicted)
    assert_allclose(score_spheres(X, labels[None], split_folds(fold_indices), spheres, SERIAL)[0], expected, atol=1e-5)


@pytest.mark.parametrize("design", ["maps", "outcome"])
@pytest.mark.parametrize("is_training_fixed", [False, True])
def test_batched_permutations_equal_separate_fits(monkeypatch, design, is_training_fixed):
    rng = np.random.default_rng(0)
    samples = simulate_study(rng, design)
    X, labels = samples.X.to_numpy(), rng.permuted(np.tile(samples.table["label"], (40, 1)), axis=1)
    folds = split_folds(np.arange(64) // 32)
    if is_training_fixed:
        folds, labels[:, 32:] = folds[:1], labels[0, 32:]
    expected = [score_spheres(X, row[None], folds, SPHERES, SERIAL)[1].max() for row in labels[::8]]
    monkeypatch.setattr(batching, "_MAX_BATCH_VALUES", 4000)
    assert_allclose(score_spheres(X, labels, folds, SPHERES, SERIAL)[2][::8], expected, atol=1e-6)


def test_voxels_without_data_score_chance():
    samples = simulate_study(np.random.default_rng(0), "groups")
    samples.X.iloc[:, :64], samples.X.iloc[:, 64:128], samples.X.iloc[3, 200] = np.nan, 7.1, np.nan
    result = cross_validate_spheres(samples, SPHERES, SearchlightOptions(permutations=19), SERIAL)
    assert result.alignment == "none" and np.isfinite(result.scores).all()
    assert_allclose(result.scores[:96], 0.5)


def test_target_labels_and_class_selection_do_not_change_the_model_inputs(monkeypatch):
    rng, calls = np.random.default_rng(0), []
    source, target = (simulate_study(rng, "maps", 1) for _ in range(2))
    monkeypatch.setattr(inference, "score_spheres", lambda *arguments: calls.append(arguments) or (None,) * 3)
    is_selected = np.arange(64) % 4 > 0
    for labels in (target.table["label"], target.table["subject"] % 2, target.table["label"].where(is_selected)):
        relabelled = replace(target, table=target.table.assign(label=labels))
        transfer_spheres(source, relabelled, SPHERES, SearchlightOptions(permutations=0))
    assert_array_equal(calls[1][0], calls[0][0])
    assert_array_equal(calls[2][0], calls[0][0][np.r_[np.ones(64, bool), is_selected]])
    assert all(folds[0][0].tolist() == list(range(64)) for _, _, folds, *_ in calls)


def test_autocorrelated_blocks_keep_the_error_rate():
    rng, options = np.random.default_rng(1), SearchlightOptions(permutations=19)
    results = [cross_validate_spheres(simulate_study(rng, "blocks"), SPHERES, options, SERIAL) for _ in range(30)]
    assert results[0].fold_unit == "run" and results[0].tests["study"].design.unit_name == "event"
    assert np.mean([result.p.min() for result in results]) > 0.4


def test_copied_subject_is_not_scored():
    samples = simulate_study(np.random.default_rng(0), "maps")
    samples.X.iloc[4:8] = samples.X.iloc[:4].to_numpy()
    result = cross_validate_spheres(samples, SPHERES, SearchlightOptions(permutations=0), SERIAL)
    assert result.sample_count == 60 and [warning.code for warning in result.warnings] == ["duplicate-samples"]


def test_unsuitable_designs_are_reported():
    rng, options = np.random.default_rng(0), SearchlightOptions(permutations=99, align="subject")
    groups, maps = simulate_study(rng, "groups"), simulate_study(rng, "maps")
    for samples, code in [
        (groups, "alignment-removes-signal"),
        (maps.take(np.arange(64) // 2 % 16 == 0), "few-arrangements"),
    ]:
        assert [warning.code for warning in cross_validate_spheres(samples, SPHERES, options).warnings] == [code]
    with pytest.raises(InputError, match="together with training"):
        cross_validate_spheres(maps, SPHERES, replace(options, align="dataset"))
    with pytest.raises(InputError, match="one fold"):
        cross_validate_spheres(replace(maps, table=maps.table.assign(label=[2, *maps.table["label"][1:]])), SPHERES)
    with pytest.raises(InputError, match="one subject with one run"):
        cross_validate_spheres(maps.take(np.arange(64) < 4), SPHERES)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two lists of maps, whose classes and ratings are planted in 3 × 3 × 3 voxels around `BLOB_CENTRE`."""
    root, rng = tmp_path_factory.mktemp("searchlight"), np.random.default_rng(0)
    for name in "ab":
        rows = []
        for subject in range(12):
            labels = rng.permutation(4) % 2
            volumes = rng.normal(size=(*SHAPE, 4)) + rng.normal(50, 10, (*SHAPE, 1))
            volumes[2:5, 3:6, 1:4] += 1.5 * labels
            path = write_file(root / f"{name}/{subject}.nii", nib.Nifti1Image(volumes.astype("f4"), AFFINE))
            columns = {"label": np.array(["go", "stop"])[labels], "rating": labels + subject + rng.normal(0, 0.1, 4)}
            rows.append(pd.DataFrame({"path": path, "volume": range(4), "subject": f"{name}{subject}", **columns}))
        write_file(root / f"{name}.tsv", pd.concat(rows))
    write_file(root / "mask.nii", nib.Nifti1Image(np.pad(np.ones((9, 9, 6), "u1"), [(0, 1), (0, 0), (0, 0)]), AFFINE))
    write_file(root / "empty.nii", nib.Nifti1Image(np.zeros(SHAPE, "u1"), AFFINE))
    write_file(root / "distant.nii", nib.Nifti1Image(np.ones(SHAPE, "u1"), AFFINE + np.eye(4, k=3) * 400))
    write_file(root / "space-T1w_mask.nii", nib.load(root / "mask.nii"))
    write_file(root / "sub-1_space-MNI152NLin6Asym.nii", nib.load(root / "a/0.nii"))
    table = pd.read_csv(root / "a.tsv", sep="\t")
    write_file(root / "mni.tsv", table[:4].assign(path="sub-1_space-MNI152NLin6Asym.nii"))
    write_file(root / "copy.tsv", table.assign(subject="c" + table["subject"]))
    write_file(root / "unlabelled.tsv", pd.read_csv(root / "b.tsv", sep="\t").drop(columns="label"))
    write_file(root / "regions.tsv", table[["subject", "label"]].assign(insula=rng.random(48), cuneus=rng.random(48)))
    axes = nib.cifti2.ScalarAxis(["mask"]), nib.load(write_dlabel(root)).header.get_axis(1)
    write_file(root / "mask.dscalar.nii", nib.Cifti2Image(np.ones((1, 48), "f4"), axes))
    return root


@pytest.mark.parametrize("flags", ["", "--target b.tsv", "--outcome rating", "--target b.tsv --outcome rating"])
def test_command_recovers_the_planted_blob(braintl, data, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(data)
    braintl(*f"searchlight a.tsv --mask mask.nii --radius 6 --permutations 99 {flags} --out".split(), tmp_path / "out")
    names = "correlation" if "outcome" in flags else "accuracy", "p_corrected", "thresholded"
    images = [nib.load(tmp_path / f"out/{name}.nii.gz") for name in names]
    scores, p, thresholded = (image.get_fdata() for image in images)
    assert all(np.array_equal(image.affine, AFFINE) for image in images)
    assert scores[3, 4, 2] > 0.85 and p[3, 4, 2] == 0.01 and (p[7:] > 0.05).all() and (p[9] == 1).all()
    assert_array_equal(thresholded, np.where(p <= 0.05, scores, 0))
    peaks = pd.read_csv(tmp_path / "out/peaks.tsv", sep="\t")
    assert np.abs(peaks.loc[0, ["x", "y", "z"]].to_numpy() - BLOB_CENTRE).max() <= 4
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["significant_spheres"] == np.count_nonzero(thresholded) >= peaks["cluster_voxels"][0] >= 27


def test_zero_permutations_write_no_p_values(data, tmp_path):
    options = SearchlightOptions(permutations=0)
    metrics = searchlight(data / "a.tsv", tmp_path / "out", mask=data / "mask.nii", options=options)
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["accuracy.nii.gz"]
    assert metrics["significant_spheres"] is None and metrics["peaks"][0]["p_corrected"] is None


def test_results_do_not_depend_on_the_workers(data):
    distributed = pytest.importorskip("distributed")
    mask = make_mask_atlas(data / "mask.nii")
    arguments = load(data / "a.tsv", mask=mask), build_spheres(mask, 6), SearchlightOptions(permutations=19)
    expected = cross_validate_spheres(*arguments, SERIAL)
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=50, **loopback_options) as cluster:
        for execution in (ExecutionOptions(jobs=3), ExecutionOptions(scheduler=cluster.scheduler_address)):
            result = cross_validate_spheres(*arguments, execution)
            assert_array_equal(result.statistics, expected.statistics)
            assert_array_equal(result.tests["study"].maxima, expected.tests["study"].maxima)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.tsv --mask empty.nii", "empty mask"),
        ("a.tsv --mask distant.nii", "do not overlap"),
        ("mni.tsv --mask space-T1w_mask.nii", "the mask is in native space"),
        ("a.tsv --mask mask.dscalar.nii", "Use a NIfTI mask"),
        ("a.tsv --radius 3", "at least 4 mm"),
        ("a.tsv --radius 40", "at most 24.6 mm"),
        ("a.tsv --radius nan", "--radius is nan"),
        ("regions.tsv", "needs images"),
        ("a.tsv --folds 13", "at most 12"),
        ("a.tsv --folds 1", "--folds is 1"),
        ("a.tsv --permutations 5", "--permutations is 5"),
        ("a.tsv --align run", "--align is 'run'"),
        ("a.tsv --outcome age", "'age'"),
        ("a.tsv --outcome rating --class go", "--class and --outcome"),
        ("a.tsv --target b.tsv --folds 3", "Omit --folds"),
        ("a.tsv --target a.tsv", "--same-people"),
        ("a.tsv --target a.tsv --outcome rating", "--same-people"),
        ("a.tsv --target copy.tsv --same-people", "48 samples of the target are copies"),
        ("a.tsv --target unlabelled.tsv", "The target has fewer than two"),
    ],
)
def test_invalid_input_is_refused(braintl, data, tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(data)
    output = braintl("searchlight", "--mask", "mask.nii", *arguments.split(), "--out", tmp_path / "out", "-q", status=2)
    assert expected in output and not (tmp_path / "out").exists()


def test_faces_and_houses_are_decoded_from_real_runs_of_one_subject(real, tmp_path):
    atlas = nib.load(real / "atlases/haxby-25mm.nii.gz")
    mask = write_file(tmp_path / "mask.nii", nib.Nifti1Image((atlas.get_fdata() > 0).astype("u1"), atlas.affine))
    options = SearchlightOptions(radius=40, permutations=199)
    metrics = searchlight(real / "haxby", tmp_path / "out", mask=mask, classes=["face", "house"], options=options)
    assert (metrics["fold_unit"], metrics["alignment"]) == ("run", "session")
    assert metrics["significant_spheres"] > 0 and metrics["max_balanced_accuracy"] > 0.8
