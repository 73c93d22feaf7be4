"""Copied and duplicated samples: overlap between studies, and the evidence that duplicates add."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from braintl.audit.checks import build_samples, find_overlap
from braintl.audit.noise import SamplesWithRuns
from braintl.audit.verdict import run_audit
from braintl.data.study import Samples, combine
from braintl.decoder import TransferDecoder
from braintl.evaluation.copies import find_copied_rows, find_original_rows
from braintl.utilities.outputs import write_table

LDA = TransferDecoder("standardised", classifier="lda")


def simulate_noise(dataset, rng, rows_per_subject=12, feature_count=20):
    subjects = np.repeat(range(6), rows_per_subject)
    X = pd.DataFrame(rng.normal(size=(len(subjects), feature_count))).add_prefix("r")
    labels = np.resize(["a", "b"], len(X))
    return build_samples(X, labels, pd.DataFrame({"subject": subjects, "dataset": dataset}))


@given(
    seed=st.integers(0, 1000),
    rows_per_subject=st.sampled_from([1, 2, 12]),
    feature_count=st.sampled_from([6, 20, 300]),
    scaling=st.sampled_from(["none", "global", "by column"]),
    drop_as_nan=st.booleans(),
)
def test_altered_copies_are_found_and_independent_samples_are_not(
    seed, rows_per_subject, feature_count, scaling, drop_as_nan
):
    rng = np.random.default_rng(seed)
    source, target = (simulate_noise(name, rng, rows_per_subject, feature_count) for name in "st")
    scale = {"none": 1, "global": 40, "by column": rng.uniform(1, 40, feature_count)}[scaling]
    X = (scale * (source.X + (scaling != "none"))).round(4)
    X = X.assign(r0=np.nan) if drop_as_nan else X.drop(columns="r0")
    assert find_copied_rows(source, replace(target, X=X[rng.permutation(X.columns)])).all()
    assert not find_copied_rows(source, target).any()


def test_single_copied_row_is_found():
    rng = np.random.default_rng(0)
    source, target = (simulate_noise(name, rng) for name in "st")
    target.X.iloc[30] = source.X.iloc[7]
    assert find_overlap(source, replace(target, X=target.X.iloc[:, 1:])).data == ("2",)


def test_large_shared_baselines_are_not_copies():
    rng = np.random.default_rng(0)
    baselines = np.repeat(rng.normal(1000, 500, (6, 20)), 12, axis=0)
    source, target = (replace(side, X=side.X + baselines) for side in (simulate_noise(name, rng) for name in "st"))
    assert not find_copied_rows(source, target).any()


@pytest.mark.parametrize("task", ["rejection", "stop-signal", "localizer", "memory-volumes", "pain-volumes", "visual"])
def test_real_studies_have_no_copies(real, task):
    data = np.load(real / f"tasks/{task}.npz")
    domains = pd.DataFrame({name: data[name] for name in ("dataset", "subject", "session")})
    samples, is_target = build_samples(data["X"], data["label"], domains), data["dataset"] == data["dataset"][0]
    assert not find_copied_rows(samples.take(~is_target), samples.take(is_target)).any()
    assert_array_equal(find_original_rows(samples), np.arange(len(domains)))


@pytest.mark.parametrize("has_new_ids", [False, True])
def test_four_copies_add_no_evidence(has_new_ids):
    rng = np.random.default_rng(0)
    source, target = (simulate_noise(name, rng) for name in "st")
    tables = [target.table.assign(subject=target.table.subject + 6 * index * has_new_ids) for index in range(4)]
    copies = combine([Samples(target.X, table) for table in tables])
    expected, actual = (run_audit(LDA, source, side, noise_draws=3) for side in (target, copies))
    assert_array_equal(actual.permutation.scores, expected.permutation.scores)
    assert_allclose(actual.score.interval, expected.score.interval)
    (noise,) = SamplesWithRuns(copies).generate_noise(1, rng)
    assert_array_equal(noise.X, np.tile(noise.X[: len(target.X)], (4, 1)))


def test_transfer_reports_copies_and_duplicates(braintl, tmp_path):
    rng = np.random.default_rng(0)
    source, target = (simulate_noise(name, rng) for name in "st")
    source_table, target_table = (side.table[["subject", "label"]].join(side.X) for side in (source, target))
    write_table(source_table, tmp_path / "source.tsv")

    def run_transfer(table):
        write_table(table, tmp_path / "target.tsv")
        studies = ["--source", tmp_path / "source.tsv", "--target", tmp_path / "target.tsv"]
        braintl("transfer", *studies, "--out", tmp_path / "out", "--overwrite", "--noise-draws", 3, "-q")
        return json.loads((tmp_path / "out/metrics.json").read_text())

    audit = run_transfer(source_table.drop(columns="r3").assign(subject=source_table.subject + 50))["audit"]
    assert audit["verdict"] == "invalid" and len(audit["overlap"]["data"]) == 6
    copies = pd.concat(target_table.assign(subject=target_table.subject + 10 * index) for index in range(4))
    assert run_transfer(copies)["units"] == 6
