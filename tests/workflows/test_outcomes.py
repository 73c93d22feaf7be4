"""`--outcome` on every layout, through the command line."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from studies import write_file

from benchmarks.outcomes import simulate_outcomes
from braintl.data.load import load
from braintl.data.sampling import Preprocessing, compute_event_responses
from braintl.data.trials import assign_roles, pool_blocks
from braintl.errors import InputError

FAST_FLAGS = ("--permutations", 39, "--noise-draws", 3, "--bootstraps", 0, "--jobs", 1, "-q")


def write_samples(path, seed, transform=lambda y: y, **design):
    """Write a table of samples whose outcome, `Score`, has a name and units like its features'."""
    X, y, domains = simulate_outcomes(seed, **design)
    features = pd.DataFrame(X).add_prefix("Region").assign(Score=transform(y))
    return write_file(path, pd.concat([domains, features], axis="columns"))


def write_runs(root, seed):
    """Write time series in which heat rows have a temperature, and rating rows have none."""
    rng, pattern = np.random.default_rng(seed), np.random.default_rng(0).normal(size=12)
    write_file(root / "dataset_description.json", {"Name": root.name})
    write_file(root / "task-heat_bold.json", {"RepetitionTime": 2.0})
    for subject in range(1, 6):
        onsets, temperatures = 10 + 14 * np.arange(20) + rng.uniform(0, 3, 20), 45 + rng.normal(size=20)
        is_heat, stem = np.arange(20) % 2 == 0, root / f"sub-0{subject}/func/sub-0{subject}_task-heat"
        events = pd.DataFrame({"onset": onsets, "duration": 6.0, "trial_type": np.where(is_heat, "heat", "rating")})
        write_file(
            stem.with_name(f"{stem.name}_events.tsv"),
            events.assign(temperature=np.where(is_heat, temperatures, np.nan)),
        )
        response = compute_event_responses(2.0 * np.arange(155), onsets, np.full(20, 6.0)) @ (
            is_heat * (temperatures - 43)
        )
        signals = pd.DataFrame(100 + 0.5 * np.outer(response, pattern) + rng.normal(size=(155, 12))).add_prefix(
            "Region"
        )
        write_file(stem.with_name(f"{stem.name}_timeseries.tsv"), signals)
        write_file(stem.with_name(f"{stem.name}_timeseries.json"), {"RepetitionTime": 2.0})
    return root


def read_results(directory):
    return json.loads((directory / "metrics.json").read_text()), pd.read_csv(directory / "predictions.tsv", sep="\t")


def test_events_transfer_then_predict_without_the_outcome(braintl, tmp_path):
    source, target, out = write_runs(tmp_path / "a", 1), write_runs(tmp_path / "b", 2), tmp_path / "out"
    braintl("transfer", "--source", source, "--target", target, "--outcome", "temperature", "--out", out, *FAST_FLAGS)
    metrics, predictions = read_results(out)
    assert metrics["correlation"] == metrics["within_subject"]["correlation"] > 0.8
    assert metrics["audit"]["verdict"] == "significant" and metrics["interval_coverage"] > 0.75
    assert "correlation" in metrics["audit"]["order_alone"] and "--outcome temperature" in metrics["command"]
    assert predictions["outcome"].notna().sum() == 50 and len(predictions) == 100

    braintl("extract", target, "--outcome", "temperature", "--out", tmp_path / "extracted", "-q")
    unlabelled = shutil.copytree(target, tmp_path / "unlabelled")
    for path in unlabelled.rglob("*_events.tsv"):
        write_file(path, pd.read_csv(path, sep="\t")[["onset", "duration"]])
    for name, expected in [("extracted", pytest.approx(metrics["correlation"])), ("unlabelled", None)]:
        braintl("predict", "--model", out, "--target", tmp_path / name, "--out", tmp_path / f"{name}-out", "-q")
        saved_metrics, saved_predictions = read_results(tmp_path / f"{name}-out")
        assert saved_metrics["correlation"] == expected
        assert_allclose(saved_predictions[["predicted", "lower"]], predictions[["predicted", "lower"]], rtol=1e-6)


def test_one_outcome_for_each_subject_is_scored_between_subjects(braintl, tmp_path):
    design = {"level": "subject", "subject_count": 30, "session_count": 1, "sample_count": 1, "signal": 0.8}
    source, target = (write_samples(tmp_path / f"{seed}.tsv", seed, **design) for seed in (0, 1))
    braintl(
        "transfer", "--source", source, "--target", target, "--outcome", "score", "--out", tmp_path / "out", *FAST_FLAGS
    )
    metrics, _ = read_results(tmp_path / "out")
    assert (
        metrics["within_subject"] is None and metrics["correlation"] == metrics["between_subject"]["correlation"] > 0.7
    )
    assert metrics["audit"]["permutation"]["of"].startswith("subjects")


def test_outcome_is_never_a_feature_or_a_filter(braintl, tmp_path):
    path, preprocessing = write_samples(tmp_path / "a.tsv", 0), Preprocessing(outcome_column="Region3")
    braintl("extract", path, "--out", tmp_path / "extracted", "-q")
    for data in (path, f"{path}::features=*", tmp_path / "extracted"):
        samples = load(data, preprocessing=preprocessing)
        assert "Region3" not in samples.X and "Region4" in samples.X
        assert_allclose(samples.table["outcome"], simulate_outcomes(0).X[:, 3])
    assert "Region3" not in load(write_runs(tmp_path / "runs", 0), preprocessing=preprocessing).X
    with pytest.raises(InputError):
        load(
            f"{write_samples(tmp_path / 'b.tsv', 0, np.round)}::score=50",
            preprocessing=Preprocessing(outcome_column="score"),
        )


def test_participants_table_gives_each_subject_an_outcome(tmp_path):
    root = write_runs(tmp_path / "a", 0)
    write_file(root / "participants.tsv", pd.DataFrame({"participant_id": ["sub-02", "sub-01"], "age": [40, 20]}))
    table = load(root, preprocessing=Preprocessing(outcome_column="age")).table
    assert_array_equal(table.groupby("subject")["outcome"].mean(), [20, 40, np.nan, np.nan, np.nan])


def test_trials_take_the_outcome_of_their_response_rows_and_blocks_the_mean():
    onsets = 20.0 * np.arange(8)
    trials = pd.DataFrame({"onset": onsets, "duration": 4.0, "label": "image", "outcome": np.nan})
    responses = trials.assign(onset=onsets + 1.5, duration=0.0, label="response", outcome=np.arange(8.0))
    events = assign_roles(pd.concat([responses, trials], ignore_index=True), 2.0)
    assert_array_equal(events.query("role == 'trial'")["outcome"], np.arange(8))

    onsets = (40 * np.arange(4)[:, None] + 2.0 * np.arange(8)).ravel()
    stimuli = pd.DataFrame({"onset": onsets, "duration": 1.0, "label": "image", "outcome": np.arange(32.0)})
    assert_array_equal(
        pool_blocks(assign_roles(stimuli, 2.0)).query("role == 'trial'")["outcome"], 3.5 + 8 * np.arange(4)
    )


@pytest.mark.parametrize(
    ("transform", "flags", "message"),
    [
        (lambda y: np.where(y > 50, "high", "low"), [], "must be numeric"),
        (lambda y: 0 * y + 3, ["--outcome-scale", "shared"], "must vary"),
        (lambda y: y * np.nan, [], "has no value of 'score'"),
        (lambda y: y, ["--class", "a"], "--class applies to classes"),
        (lambda y: y, ["--method", "hpca"], "--method applies to classes"),
        (lambda y: y, ["--outcome", "onset"], "cannot be 'onset'"),
    ],
)
def test_invalid_outcome_is_refused(braintl, tmp_path, transform, flags, message):
    source, target = write_samples(tmp_path / "a.tsv", 0, transform), write_samples(tmp_path / "b.tsv", 1)
    arguments = "--source", source, "--target", target, "--outcome", "score", "--out", tmp_path / "out", *flags
    assert message in " ".join(braintl("transfer", *arguments, status=2).split())


def test_sources_on_different_scales_need_a_flag(braintl, tmp_path):
    paths = [write_samples(tmp_path / f"{seed}.tsv", seed, lambda y, seed=seed: y * 10**seed) for seed in range(3)]
    arguments = "transfer", "--source", paths[0], "--source", paths[1], "--target", paths[2], "--outcome", "score"
    arguments += ("--out", tmp_path / "out", *FAST_FLAGS)
    assert "--outcome-scale standardised" in " ".join(braintl(*arguments, status=2).split())
    braintl(*arguments, "--outcome-scale", "standardised")
    metrics, _ = read_results(tmp_path / "out")
    assert metrics["correlation"] > 0.7 and metrics["interval_coverage"] > 0.8


def test_real_pain_ratings_transfer_to_new_people(braintl, real, tmp_path):
    table, atlas = real / "pain-trials/trials.tsv", real / "atlases/mist122.nii.gz"
    studies = "--source", f"{table}::sub=1-20", "--target", f"{table}::sub=21-99", "--atlas", atlas
    braintl("transfer", *studies, "--outcome", "rating", "--out", tmp_path / "out", *FAST_FLAGS)
    metrics, _ = read_results(tmp_path / "out")
    assert metrics["correlation"] > 0.4 and metrics["audit"]["verdict"] == "significant"
    assert 0.85 < metrics["interval_coverage"] < 0.95
