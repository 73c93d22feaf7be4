"""Equivalent events tables give the same trials, samples and predictions."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from braintl.data.events import read_events
from braintl.data.load import find_study, load
from braintl.data.sampling import Preprocessing, compute_event_responses, sample_run, sample_runs
from braintl.data.study import Run
from braintl.data.trials import assign_roles
from braintl.decoder import TransferDecoder

TR, LABELS = 2.0, ["face", "house", "tool", "word"]
PROBABILITY_TOLERANCE = 1e-6


def make_rows(onsets, durations, labels=None):
    return pd.DataFrame({"onset": np.asarray(onsets, float), "duration": durations, "label": labels})


def make_design(name, rng):
    gaps, durations = {
        "paired blocks": (np.resize([28.1, 43.1], 8), 27.5),
        "blocks": (np.full(8, 35.0), 22.5),
        "two durations": (rng.integers(17, 23, 16), np.resize([12.5, 11.0], 16)),
        "slow": (rng.choice([10, 12, 14], 24), 2.0),
        "rapid": (2.125 + rng.exponential(1, 100).round(3), 1.5),
        "null events": (rng.choice([2.5, 5, 7.5], 100, p=[0.8, 0.15, 0.05]), 1.0),
    }[name]
    return make_rows(8 + np.cumsum(gaps) - gaps, durations, rng.permutation(np.resize(LABELS, len(gaps))))


def get_end(events):
    return (events.onset + events.duration).max() + 10


def make_responses(events, rng, duration=0.0):
    counts = np.where(events.duration > 10, rng.integers(3, 11, len(events)), rng.random(len(events)) < 0.8)
    rows = events.loc[events.index.repeat(counts)]
    latencies = rng.uniform(0.3, np.fmax(rows.duration - duration, 1.0))
    return make_rows(rows.onset + latencies, duration, rng.choice(["left", "right"], len(rows)))


def make_rest(events, rng):
    starts, ends = np.r_[0, events.onset + events.duration], np.r_[events.onset, get_end(events)]
    return make_rows(starts, ends - starts, "rest")[lambda rows: rows.duration > 0.025 * events.duration.max()]


EXTRA_ROWS = {
    "log": lambda events, rng: make_rows(np.arange(0, get_end(events), 2.0), 2.0),
    "log without durations": lambda events, rng: make_rows(np.arange(0.3, get_end(events), 1.0), np.nan),
    "jittered triggers": lambda events, rng: make_rows(
        (ticks := np.arange(0, get_end(events), TR)) + rng.uniform(0, 0.01, len(ticks)), 0.0, "trigger"
    ),
    "responses": make_responses,
    "lasting responses": lambda events, rng: make_responses(events, rng, duration=0.4),
    "rest": make_rest,
    "cues at the onset": lambda events, rng: events.assign(duration=0.5, label="cue"),
    "generic copies": lambda events, rng: events.assign(label="stimulus"),
    "repeated rows": lambda events, rng: events.sample(frac=0.5, random_state=rng),
    "whole-run row": lambda events, rng: make_rows([0], get_end(events), "task"),
}
DESIGNS = ["paired blocks", "blocks", "two durations", "slow", "rapid", "null events"]


def add_rows(events, kinds, rng):
    return pd.concat([events, *(EXTRA_ROWS[kind](events, rng) for kind in kinds)]).sample(frac=1, random_state=rng)


def list_trials(events):
    trials = assign_roles(events, TR).query("role == 'trial'")
    return trials[["onset", "duration", "label"]].to_numpy().tolist()


def list_stimuli(blocks, spacing=2.5, start=0):
    rows = [
        (row.onset + offset, 2.0, row.label)
        for row in blocks.itertuples()
        for offset in np.arange(start, row.duration - 1.9, spacing)
    ]
    return pd.DataFrame(rows, columns=blocks.columns)


def simulate_run(events, rng, amplitude=0.5):
    times, patterns = np.arange(0, get_end(events), TR), np.random.default_rng(0).normal(size=(len(LABELS), 20))
    responses = compute_event_responses(times, events.onset.to_numpy(), events.duration.to_numpy())
    noise = rng.normal(size=(len(times) + 1, 20))
    Y = amplitude * responses @ patterns[events.label.map(LABELS.index).to_numpy()] + noise[1:] + 0.5 * noise[:-1]
    return Run(pd.DataFrame(Y).add_prefix("region"), times, TR, events)


def sample_study(runs, rewrite=lambda events: events, **settings):
    named_runs = (("a", str(index), "1", replace(run, events=rewrite(run.events))) for index, run in enumerate(runs))
    return sample_runs(named_runs, Preprocessing(**settings))


def predict_probabilities(source, target):
    decoder = TransferDecoder().fit(source.X, source.table.label, domains=source.domains)
    return pd.DataFrame(decoder.predict_proba(target.X, domains=target.domains), columns=decoder.classes_)


def compute_accuracy(source, target):
    return np.mean(predict_probabilities(source, target).idxmax(axis=1) == target.table.label)


@pytest.mark.parametrize(("design", "kind"), list(product(DESIGNS, EXTRA_ROWS)))
def test_extra_rows_change_no_trial(design, kind):
    for rng in np.random.default_rng(0).spawn(5):
        events = make_design(design, rng)
        assert list_trials(add_rows(events, [kind], rng)) == events.to_numpy().tolist()


@pytest.mark.parametrize("design", DESIGNS)
def test_combined_rewrites_and_missing_labels_change_no_probability(design):
    rng = np.random.default_rng(1)
    source, target = ([simulate_run(make_design(design, rng), rng) for _ in range(4)] for _ in range(2))

    def rewrite_events(events):
        kinds = [rng.choice(list(EXTRA_ROWS)[:3]), "responses", *rng.choice(list(EXTRA_ROWS)[5:], 3, replace=False)]
        return add_rows(events, kinds, rng)

    expected = predict_probabilities(sample_study(source), sample_study(target))
    unlabelled = sample_study(target, lambda events: rewrite_events(events).assign(label=None))
    actual = predict_probabilities(sample_study(source, rewrite_events), unlabelled)
    assert_allclose(actual, expected, atol=PROBABILITY_TOLERANCE)


def test_every_row_of_a_plain_design_is_a_trial():
    rng = np.random.default_rng(2)
    for _ in range(100):
        gaps = rng.choice([1, 2, 3, 6]) + rng.choice([0, 0.5, 2]) * rng.geometric(0.6, rng.integers(6, 80))
        variable_durations = rng.uniform(0.3, 1, len(gaps))
        for durations in (0.0, 1.0, np.nan, variable_durations, gaps, 2 * gaps.min()):
            events = assign_roles(make_rows(np.cumsum(gaps) - gaps, durations), TR)
            assert (events.role == "trial").all(), events


def test_trials_at_a_fixed_pace_are_not_a_log():
    rng = np.random.default_rng(3)
    trials = make_rows(3.0 * np.arange(60), 1.0, np.resize(LABELS, 60))
    responses = make_responses(trials, rng)
    for rows in (responses, responses[::4], trials.assign(duration=0.0), make_rows(30 * np.arange(6), 30.0)):
        assert list_trials(pd.concat([trials, rows])) == trials.to_numpy().tolist()


def test_instructions_breaks_and_rows_around_blocks_change_no_trial():
    rng = np.random.default_rng(3)
    blocks, trials = make_design("paired blocks", rng), make_design("null events", rng)
    trials.loc[50:, "onset"] += 30
    for events, rows in [
        (blocks, make_rows([0], 8.0, "instruction")),
        (blocks, make_rows(blocks.onset[::2], 55.6, "pair")),
        (blocks, make_rows(blocks.onset - 2, 1.0, "cue")),
        (trials, make_rows([0, trials.onset[50] - 30], [6.0, 28.0], ["instruction", "break"])),
    ]:
        assert list_trials(pd.concat([events, rows])) == events.to_numpy().tolist()


def test_labels_come_from_the_informative_rows():
    stimuli = make_rows(10.0 * np.arange(8), 1.0, np.resize(LABELS, 8))
    for label in ("trial", None):
        trials = list_trials(pd.concat([stimuli, stimuli.assign(duration=4.0, label=label)]))
        assert trials == stimuli.assign(duration=4.0).to_numpy().tolist()
    factorial = pd.concat([stimuli, stimuli.assign(label=np.repeat(["0back", "2back"], 4))])
    assert [label for *_, label in list_trials(factorial)][3:5] == ["0back+word", "2back+face"]


def test_all_rows_makes_every_row_a_sample():
    rng = np.random.default_rng(4)
    run = simulate_run(make_design("blocks", rng), rng)
    run = replace(run, events=add_rows(run.events, ["rest"], rng))
    assert "9, labelled rest. If they are trials, pass all_rows=True." in str(sample_run(run, Preprocessing()).notes[0])
    assert (sample_run(run, Preprocessing(all_rows=True)).table.label == "rest").sum() == 9


def test_a_response_between_trials_is_regressed_out():
    rng = np.random.default_rng(5)
    run = simulate_run(make_design("blocks", rng), rng)
    presses = make_rows(rng.choice(run.events.onset, 12) + rng.uniform(23, 30, 12), 0.0)
    evoked = compute_event_responses(run.times, presses.onset.to_numpy(), presses.duration.to_numpy()).sum(axis=1)
    run = replace(run, events=pd.concat([run.events, presses]))
    X = sample_run(replace(run, signals=run.signals.add(20 * evoked, axis=0)), Preprocessing()).X
    expected = sample_run(run, Preprocessing()).X
    assert_allclose(X - X.mean(), expected - expected.mean(), atol=1e-6)


@pytest.mark.parametrize("design", ["paired blocks", "blocks"])
def test_blocks_listed_by_stimulus_are_pooled(design):
    rng = np.random.default_rng(6)
    runs = [simulate_run(make_design(design, rng), rng) for _ in range(4)]
    expected = sample_study(runs)
    for rewrite, tolerance in [
        (list_stimuli, 0.1),
        (lambda blocks: add_rows(list_stimuli(blocks), ["log", "responses"], rng), 0.1),
        (lambda blocks: pd.concat([list_stimuli(blocks), make_rest(blocks, rng)]), 0.5),
        (lambda blocks: pd.concat([list_stimuli(blocks), blocks.assign(label=None)]), 1e-9),
        (lambda blocks: pd.concat([list_stimuli(blocks).assign(label="image"), blocks]), 1e-9),
    ]:
        actual = sample_study(runs, rewrite)
        assert actual.table.label.tolist() == expected.table.label.tolist()
        assert_allclose(actual.X, expected.X, atol=tolerance)


@pytest.mark.parametrize("has_block_rows", [False, True])
def test_randomly_ordered_stimuli_are_not_pooled(has_block_rows):
    rng = np.random.default_rng(7)
    blocks = make_design("blocks", rng).assign(label="block")
    stimuli = list_stimuli(blocks)
    runs = [simulate_run(stimuli.assign(label=rng.choice(LABELS, len(stimuli))), rng) for _ in range(6)]
    actual = sample_study(runs, lambda events: pd.concat([events, blocks]) if has_block_rows else events)
    expected = sample_study(runs, all_rows=True)
    assert_array_equal(actual.X, expected.X)
    assert actual.table.label.tolist() == expected.table.label.tolist()


def test_noise_scores_at_chance_through_rewritten_blocks():
    rng = np.random.default_rng(8)
    blocks = make_design("paired blocks", rng)
    runs = [simulate_run(blocks, rng, amplitude=0) for _ in range(60)]
    source, target = (sample_study(half, list_stimuli) for half in (runs[:30], runs[30:]))
    assert compute_accuracy(source, target) < 0.33


@pytest.mark.parametrize("study", ["ds000007", "ds000008", "ds000101", "ds000102"])
def test_real_event_related_designs_keep_their_trials(real, study):
    rng = np.random.default_rng(9)
    for path in sorted((real / "bids-metadata" / study).glob("sub-*/func/*_events.tsv"))[:4]:
        events = read_events(path).dropna(subset="onset")
        expected = list_trials(events)
        assert [onset for onset, *_ in expected] == sorted(set(events.onset))
        for kind in ("log", "jittered triggers", "responses", "repeated rows", "whole-run row"):
            actual = list_trials(add_rows(events, [kind], rng))
            assert pd.DataFrame(actual).equals(pd.DataFrame(expected)), (path.name, kind)


@pytest.fixture(scope="module")
def memory_runs(real):
    return [
        [
            Run(pd.read_table(scan.path), 0.72 * np.arange(len(scan.volume_mask)), 0.72, scan.events)
            for scan in find_study(real / "hcp-wm" / name).manifest.scans[:15]
        ]
        for name in ("LR", "RL")
    ]


def test_one_source_trial_without_a_class_changes_little(memory_runs):
    source, target = map(sample_study, memory_runs)
    misspelled = replace(source, table=source.table.assign(label=source.table.label.drop(index=2)))
    assert compute_accuracy(misspelled, target) == pytest.approx(compute_accuracy(source, target), abs=0.05)


def test_real_blocks_decode_equally_when_listed_by_stimulus(memory_runs):
    source, target = memory_runs
    expected = compute_accuracy(sample_study(source), sample_study(target))
    split_source, split_target = (sample_study(runs, list_stimuli) for runs in (source, target))
    assert expected > 0.7
    assert compute_accuracy(split_source, split_target) == pytest.approx(expected, abs=0.05)
    assert compute_accuracy(sample_study(source), split_target) == pytest.approx(expected, abs=0.05)


def write_study(root, runs, rewrite):
    for index, run in enumerate(runs):
        directory = root / f"sub-{index}" / "func"
        directory.mkdir(parents=True)
        tables = {"timeseries": run.signals, "events": rewrite(run.events).rename(columns={"label": "trial_type"})}
        for suffix, table in tables.items():
            table.to_csv(directory / f"sub-{index}_task-a_{suffix}.tsv", sep="\t", index=False, na_rep="n/a")
    (root / "task-a_timeseries.json").write_text('{"RepetitionTime": 2}')
    return root


def test_files_are_pooled_extracted_and_audited(braintl, tmp_path):
    rng = np.random.default_rng(10)
    runs = [simulate_run(make_design("blocks", rng), rng) for _ in range(8)]
    source = write_study(tmp_path / "source", runs[:4], lambda events: add_rows(events, ["rest", "responses"], rng))
    target = write_study(tmp_path / "target", runs[4:], lambda events: add_rows(list_stimuli(events), ["log"], rng))
    braintl("extract", target, "--out", tmp_path / "extracted")
    assert_allclose(load(tmp_path / "extracted").X, load(target).X, atol=1e-5)
    braintl("transfer", "--source", source, "--target", target, "--out", tmp_path / "out")
    predictions = pd.read_table(tmp_path / "out/predictions.tsv")
    assert list(predictions.filter(regex="^p_")) == [f"p_{label}" for label in LABELS]
    assert len(predictions) == 32 and np.mean(predictions.predicted == predictions.label) > 0.9
    assert "Rows pooled into one sample for each block" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("duration", [0.0, 0.1, np.nan])
@pytest.mark.parametrize("intervals", [[1.0], [1.5], [1.5, 2, 3, 4]])
def test_no_go_trials_without_a_duration_are_not_responses(intervals, duration):
    rng = np.random.default_rng(0)
    is_go = rng.random(120) < 0.6
    durations = np.where(is_go, rng.uniform(0.3, 0.6, 120), duration)
    events = make_rows(np.cumsum(rng.choice(intervals, 120)), durations, np.where(is_go, "go", "no-go"))
    assert list(assign_roles(events, TR).role) == ["trial"] * 120
