"""Run-mean removal is selected without the target's labels, and stored with the model."""

import json

import numpy as np
import pandas as pd
import pytest
from studies import write_file

from braintl.data.sampling import compute_event_responses
from braintl.decoder import TransferDecoder

TIMES, ONSETS = np.arange(0, 200, 2.0), np.arange(10, 180, 22.0)
DESIGNS = {
    "mixed": lambda subject, run, rng: rng.permutation(len(ONSETS)) % 2,
    "one per run": lambda subject, run, rng: np.full(len(ONSETS), run),
    "one per subject": lambda subject, run, rng: np.full(len(ONSETS), subject % 2),
}


def write_study(directory, design, seed, level=20, sustained=False, labelled=True):
    """Time series in which a class shows in its responses or, if `sustained`, only in its run's level."""
    rng, responses = np.random.default_rng(seed), compute_event_responses(TIMES, ONSETS, np.full(len(ONSETS), 10.0))
    patterns = 0.6 * np.random.default_rng(0).normal(size=(2, 20))
    write_file(directory / "task-x_timeseries.json", {"RepetitionTime": 2})
    for subject, run in np.ndindex(8, 2):
        labels, stem = DESIGNS[design](subject, run, rng), f"sub-{subject}/func/sub-{subject}_task-x_run-{run}"
        effect = patterns[labels[0]] if sustained else responses @ patterns[labels]
        signal = 1000 + level * rng.normal(size=20) + rng.normal(size=(len(TIMES), 20)) + effect
        write_file(directory / f"{stem}_timeseries.tsv", pd.DataFrame(signal).add_prefix("region"))
        events = pd.DataFrame({"onset": ONSETS, "duration": 10})
        write_file(
            directory / f"{stem}_events.tsv",
            events.assign(trial_type=np.take(["a", "b"], labels)) if labelled else events,
        )
    return directory


@pytest.fixture
def decode(braintl, tmp_path):
    """Runs a command, and returns its score, whether it subtracted the means, and its predictions."""

    def run_command(out, *arguments):
        braintl(*arguments, "--out", tmp_path / out, *["--noise-draws", "3"] * (arguments[0] == "transfer"))
        metrics = json.loads((tmp_path / out / "metrics.json").read_text())
        subtracted = "Each run's mean signal: subtracted." in metrics["notes"]
        assert (metrics["preprocessing"]["keep_mean"] is False) == subtracted
        return metrics["balanced_accuracy"], subtracted, pd.read_csv(tmp_path / out / "predictions.tsv", sep="\t")

    return run_command


@pytest.mark.parametrize("design", ["one per run", "one per subject"])
def test_single_class_target_runs_trigger_run_mean_removal(decode, tmp_path, design):
    source, mixed = write_study(tmp_path / "source", "mixed", 1), write_study(tmp_path / "mixed", "mixed", 2)
    target, unlabelled_target = (
        write_study(tmp_path / f"labels-{has_labels}", design, 3, labelled=has_labels) for has_labels in (True, False)
    )
    accuracy, subtracted, predictions = decode("out", "transfer", "--source", source, "--target", target)
    assert accuracy > 0.9 and subtracted
    assert decode("blind", "transfer", "--source", source, "--target", unlabelled_target)[2].p_a.equals(predictions.p_a)

    accuracy, subtracted, _ = decode("model", "transfer", "--source", source, "--target", mixed)
    assert accuracy > 0.9 and not subtracted
    accuracy, subtracted, _ = decode("later", "predict", "--model", tmp_path / "model", "--target", target)
    assert accuracy > 0.9 and subtracted


@pytest.mark.parametrize("design", ["one per run", "one per subject"])
@pytest.mark.parametrize(("level", "sustained"), [(20, False), (0.1, True)], ids=["in the response", "in the level"])
def test_single_class_source_runs_decide_run_mean_removal(decode, tmp_path, design, level, sustained):
    source, target = (write_study(tmp_path / str(seed), design, seed, level, sustained) for seed in (1, 2))
    accuracy, subtracted, predictions = decode("out", "transfer", "--source", source, "--target", target)
    assert accuracy > 0.9 and subtracted != sustained
    assert TransferDecoder.load(tmp_path / "out/model").provenance_.preprocessing.keep_mean is sustained
    assert decode("again", "predict", "--model", tmp_path / "out", "--target", target)[2].equals(predictions)


def test_compare_selects_run_mean_removal_like_transfer(braintl, decode, tmp_path):
    designs = {"mixed": "mixed", "other": "mixed", "single": "one per run"}
    studies = [write_study(tmp_path / name, design, seed) for seed, (name, design) in enumerate(designs.items(), 1)]
    options = ["--methods", "auto", "--repeats", 0, "--max-sources", 1, "--jobs", 1]
    braintl("compare", *studies, *options, "--out", tmp_path / "comparison")
    metrics = json.loads((tmp_path / "comparison/metrics.json").read_text())
    removals = {(case["sources"], case["target"]) for case in metrics["run_means_subtracted"]}
    assert removals == {("mixed", "single"), ("other", "single"), ("single", "mixed"), ("single", "other")}
    scores = pd.read_table(tmp_path / "comparison/scores.tsv").set_index(["sources", "target"])["balanced_accuracy"]
    assert len(scores) == 6 and scores.min() > 0.9
    for case in [("mixed", "other"), ("mixed", "single"), ("single", "mixed")]:
        arguments = ["--source", tmp_path / case[0], "--target", tmp_path / case[1]]
        accuracy, subtracted, _ = decode("-".join(case), "transfer", *arguments)
        assert (scores[case], case in removals) == (pytest.approx(accuracy), subtracted)

    # With shuffled labels, the runs of `single` appear to mix classes. As a target it must get the same choice.
    rng = np.random.default_rng(0)
    for path in studies[2].rglob("*_events.tsv"):
        write_file(path, pd.read_table(path).assign(trial_type=rng.permutation(["a", "b"] * 4)))
    braintl("compare", studies[0], studies[2], *options, "--out", tmp_path / "shuffled")
    metrics = json.loads((tmp_path / "shuffled/metrics.json").read_text())
    assert {"sources": "mixed", "target": "single"} in metrics["run_means_subtracted"]
