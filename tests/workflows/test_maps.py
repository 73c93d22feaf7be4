"""Thresholded maps hold their error rate and recover planted patterns, in every design."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from studies import write_file

from benchmarks.maps import DESIGNS, measure_error_rates, simulate_design
from braintl.data.hierarchy import Groups
from braintl.evaluation import map_inference
from braintl.evaluation.map_inference import ContrastDesign, bootstrap_maps

AFFINE = np.array([[-4.0, 0, 0, 20], [0, 4, 0, -40], [0, 0, 4, 0], [0, 0, 0, 1]])
SHAPE, BLOB, PEAK = (8, 8, 8), np.s_[1:4, 2:5, 3:6], (2, 3, 4)


@pytest.mark.parametrize("design", DESIGNS)
def test_error_rate_on_noise_is_nominal(design):
    rates = [measure_error_rates(design, subject_count, 40, (6, 6, 4), 200) for subject_count in (8, 12, 20)]
    rates = pd.DataFrame(rates).mean()
    assert rates.filter(regex="patterns|weights").max() <= 0.11  # 3 standard errors above 0.05
    assert design != "paired" or rates["naive_fdr"] > 0.25


@given(st.integers(0, 1000), st.sampled_from(DESIGNS))
def test_statistics_ignore_units_offsets_and_row_order(seed, design):
    rng = np.random.default_rng(seed)
    X, Y, domains = simulate_design(design, 7, (3, 2, 2), rng)
    order = rng.permutation(len(X))
    expected, actual = (
        bootstrap_maps(data[rows], ContrastDesign.fit(Y[rows], Groups.from_domains(domains.iloc[rows])), 64)
        for data, rows in [(X, slice(None)), (1e4 + X * rng.uniform(1, 50, X.shape[1]), order)]
    )
    for actual_test, expected_test in zip(actual, expected, strict=True):
        assert_allclose(actual_test.t, expected_test.t, atol=2e-3, rtol=2e-3)


def test_p_values_equal_an_exact_permutation_test_in_any_block_size(monkeypatch):
    X, Y, domains = simulate_design("paired", 8, (6, 6, 4), np.random.default_rng(0))
    X[Y[:, 0] > 0, :5] += 4 * X.std()
    differences = X[Y[:, 0] > 0] - X[Y[:, 0] == 0]
    t, p = stats.ttest_1samp(differences, 0)
    maxima = stats.permutation_test(
        (differences,), lambda d, axis: stats.ttest_1samp(d, 0, axis=axis).statistic, permutation_type="samples"
    ).null_distribution
    monkeypatch.setattr(map_inference, "_BLOCK_VALUES", 1)
    patterns, _ = bootstrap_maps(X, ContrastDesign.fit(Y, Groups.from_domains(domains)))
    assert_allclose(patterns.p_fwe[0], np.mean(np.abs(maxima).max(axis=1)[:, None] >= np.abs(t) - 1e-9, axis=0))
    assert_allclose(patterns.p_fdr[0], stats.false_discovery_control(p), rtol=1e-3)
    assert patterns.p_fwe.min() < 0.05


def test_constant_and_missing_features_are_never_significant():
    X, Y, domains = simulate_design("trials", 10, (3, 2, 2), np.random.default_rng(0))
    X[:, 0], X[:, 1], X[:, 2] = np.nan, 0.1, 0.1 * domains["subject"]
    X[:, 3] = np.where(domains["subject"] < 9, np.nan, Y[:, 0])  # only one subject has it
    for test in bootstrap_maps(X, ContrastDesign.fit(Y, Groups.from_domains(domains))):
        assert np.isfinite(test.t).all() and not test.t[0, :3].any() and test.p_fdr[0, :4].min() > 0.05


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Lists of maps in which `pain` and a higher `rating` add signal to BLOB, most at PEAK."""
    root, rng, rows = tmp_path_factory.mktemp("planted"), np.random.default_rng(0), []
    pattern = np.zeros(SHAPE)
    pattern[BLOB], pattern[PEAK] = 1.5, 5
    for subject in range(16):
        ratings = np.arange(8) % 2 + rng.uniform(0, 0.2, 8)
        volumes = rng.normal(size=(*SHAPE, 8)) + rng.normal(5, 1, (*SHAPE, 1)) + pattern[..., None] * ratings
        write_file(root / f"{subject}.nii", nib.Nifti1Image(volumes.astype("f4"), AFFINE))
        rows += [(f"{subject}.nii", v, subject, ["calm", "pain"][v % 2], ratings[v]) for v in range(8)]
    write_file(root / "maps.tsv", pd.DataFrame(rows, columns=["path", "volume", "subject", "label", "rating"]))
    write_file(root / "mask.nii", nib.Nifti1Image(np.ones(SHAPE, "u1"), AFFINE))
    return root


@pytest.fixture
def transfer(braintl, planted, tmp_path):
    def run_transfer(*options, subjects="0-11", status=0):
        sides = ["--source", f"{planted}/maps.tsv::sub={subjects}", "--target", f"{planted}/maps.tsv::sub=12-15"]
        options = "--mask", planted / "mask.nii", "--noise-draws", 3, "--jobs", 1, "-q", *options
        return braintl("transfer", *sides, *options, "--out", tmp_path / "out", status=status)

    return run_transfer


@pytest.mark.parametrize("options", [(), ("--correction", "fdr", "--alpha", "0.01")], ids=str)
def test_planted_pattern_is_recovered_at_its_coordinates(transfer, tmp_path, options):
    transfer(*options)
    images = {path.name.split(".")[0]: nib.load(path) for path in (tmp_path / "out").glob("*.nii.gz")}
    assert all(np.allclose(image.affine, AFFINE) for image in images.values())
    values = {name: image.get_fdata()[..., -1] for name, image in images.items()}
    is_significant = values["patterns_thresholded"] != 0
    assert is_significant[BLOB].mean() > 0.8 and is_significant.sum() - is_significant[BLOB].sum() <= 1
    assert_array_equal(values["patterns_thresholded"][is_significant], values["patterns"][is_significant])
    assert values["weights_thresholded"][PEAK] == values["weights"][PEAK] > 0
    peaks = pd.read_csv(tmp_path / "out/peaks.tsv", sep="\t").query("map == 'patterns'")
    assert peaks.iloc[0][list("xyz")].tolist() == [12, -28, 16]
    assert peaks.iloc[0]["t"] == pytest.approx(values["patterns_t"][PEAK])
    maps = json.loads((tmp_path / "out/metrics.json").read_text())["maps"]
    assert maps["units"] == 12 and min(maps[name]["agreement"] for name in ("patterns", "weights")) > 0.7


@pytest.mark.parametrize(("options", "subjects"), [(("--bootstraps", 0), "0-11"), ((), "0-4")])
def test_no_threshold_without_bootstraps_or_with_five_subjects(transfer, tmp_path, options, subjects):
    transfer(*options, subjects=subjects)
    assert {path.name for path in (tmp_path / "out").glob("*.nii.gz")} == {"patterns.nii.gz", "weights.nii.gz"}
    assert ("5 source subjects are too few" in (tmp_path / "out/report.html").read_text()) == (not options)


@pytest.mark.parametrize("options", [("--correction", "cluster"), ("--alpha", 0), ("--bootstraps", 10)])
def test_invalid_threshold_options_are_refused(transfer, options):
    assert f"{options[0]} is" in transfer(*options, status=2)
