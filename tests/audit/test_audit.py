"""The audit on difficult designs, under every protocol and method, and through the command."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from braintl.audit.checks import build_samples
from braintl.audit.noise import SamplesWithRuns
from braintl.audit.permutation import run_permutation_test
from braintl.audit.verdict import run_audit
from braintl.data.confounds import MOTION_COLUMNS
from braintl.data.load import find_study
from braintl.data.sampling import Preprocessing, compute_event_responses
from braintl.data.study import Run
from braintl.datasets.simulation import SimulationDesign, simulate_runs
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.evaluation.protocols import Protocol
from braintl.method_registry import METHODS
from braintl.utilities.outputs import write_table
from braintl.utilities.parallel import ExecutionOptions
from braintl.workflows.auditing import plan_noise_control

LDA = TransferDecoder("standardised", classifier="lda")


def simulate_pair(preprocessing=Preprocessing(), **design):
    runs = list(simulate_runs(SimulationDesign(**{"studies": 2, "subjects": 3, "regions": 16, "signal": 3} | design)))
    return [SamplesWithRuns.from_runs(half, preprocessing) for half in (runs[: len(runs) // 2], runs[len(runs) // 2 :])]


def simulate_table(name, labels, signal, rng, **columns):
    patterns = np.outer(np.asarray(labels) == "a", np.ones(10))
    domains = pd.DataFrame(columns).assign(dataset=name)
    return build_samples(signal * patterns + rng.normal(size=patterns.shape), labels, domains)


@pytest.fixture(scope="module")
def time_locked():
    """Two studies in which everyone has the same events. They share one person, whom mdms needs."""
    rng = np.random.default_rng(0)
    labels, patterns = rng.permutation(list("ab" * 12)), rng.normal(size=(2, 12))
    domains = pd.DataFrame({"subject": np.repeat(range(4), 24), "onset": np.tile(np.arange(24.0), 4)})
    y = np.tile(labels, 4)
    X = patterns[(y == "a").astype(int)]
    return [
        build_samples(
            X + rng.normal(size=X.shape), y, domains.assign(dataset=name, person=domains.subject + first_person)
        )
        for name, first_person in [("source", 0), ("target", 3)]
    ]


@pytest.mark.parametrize("method", METHODS)
def test_no_method_depends_on_target_labels(method, time_locked):
    if METHODS[method].requires_torch:
        pytest.importorskip("torch")
    decoder = TransferDecoder(method, k=3, epochs=5)
    audit = run_audit(decoder, *time_locked, noise_draws=3, noise_in_source=False, permutations=99, same_people=True)
    assert audit.changed_fraction == 0 and not audit.leaks and audit.noise_scores.mean() < 0.75


def test_shared_person_is_a_leak_without_same_people(time_locked):
    assert run_audit(LDA, *time_locked, noise_draws=3).leaks == ["subject 0 was trained on"]


@pytest.mark.parametrize("protocol", [Protocol("calibrated"), Protocol("few-shot", ("02",))])
def test_label_blind_protocols_are_significant(protocol):
    source, target = simulate_pair(Preprocessing(keep_mean=False))
    audit = run_audit(LDA, source, target, protocol=protocol, noise_draws=4)
    fitted = protocol.fit(LDA, source.samples, target.samples)
    assert audit.verdict == "significant"
    assert_allclose(audit.score.balanced_accuracy, protocol.compute_accuracy(fitted, target.samples))


def test_synchronisation_is_invalid_and_scores_above_chance_on_noise():
    source, target = simulate_pair(signal=0, subjects=4, sessions=1, trials=48, regions=48)
    audit = run_audit(TransferDecoder("sstl", k=10), source, target, protocol=Protocol("synchronised"), noise_draws=3)
    assert audit.verdict == "invalid" and audit.noise_scores.mean() > 0.45


@pytest.mark.parametrize("level", ["session", "subject"])
def test_single_class_units_are_permuted_whole(level):
    """A session's or subject's own offset is no evidence, however many samples repeat it."""
    rng, unit = np.random.default_rng(1), np.repeat(range(24), 10)
    columns = {"subject": unit // 2, "session": unit % 2} if level == "session" else {"subject": unit}
    labels = np.array(["a", "b"])[unit % 2]

    def simulate_study(name, signal):
        samples = simulate_table(name, labels, signal, rng, **columns)
        return replace(samples, X=samples.X + rng.normal(size=(24, 10))[unit])

    audit = run_audit(LogisticRegression(), simulate_study("source", 2), simulate_study("target", 2), noise_draws=8)
    assert audit.verdict == "significant" and audit.permutation.design.description.startswith(level)
    target = simulate_study("target", 0)
    p = [
        run_permutation_test(target, rng.choice(["a", "b"], 24)[unit].astype(object), 99, seed).p for seed in range(60)
    ]
    assert np.mean(np.less_equal(p, 0.05)) <= 0.1


def test_volumes_are_permuted_as_whole_events():
    target = simulate_pair(Preprocessing("volume"), subjects=1, sessions=1, trials=24)[1]
    labels = target.samples.table.label.to_numpy()
    for samples in target.with_events(), target.samples:  # explicit and inferred events
        standard_deviation = run_permutation_test(samples, labels).scores.std()
        assert standard_deviation > 1.6 * np.sqrt(0.25 * 0.75 / len(labels))


def test_permuted_scores_are_balanced_accuracies():
    labels, predicted = np.array(["a", "a", "b", None], dtype=object), np.array(["a", "z", "b", "a"], dtype=object)
    target = simulate_table("target", labels, 0, np.random.default_rng(0), subject=[1] * 4, onset=range(4))
    with pytest.warns(UserWarning, match="classes not in y_true"):
        expected = {balanced_accuracy_score(list(order), predicted[:3].astype(str)) for order in ("aab", "aba", "baa")}
    assert set(run_permutation_test(target, predicted, 1500).scores) == expected


def test_four_shared_blocks_are_inconclusive():
    rng, columns = np.random.default_rng(0), {"subject": np.repeat(range(20), 4), "onset": np.tile(range(4), 20)}
    audit = run_audit(
        LDA, *(simulate_table(name, list("abba") * 20, 3, rng, **columns) for name in "st"), noise_draws=3
    )
    assert audit.score.balanced_accuracy > 0.95 and audit.verdict == "inconclusive"
    assert audit.inconclusive_cause.code == "fixed-order" and "20 of the 20 target sessions" in audit.summary


def test_noise_control_detects_unequal_durations():
    """Window means of long events vary less. An SVM reads that, and beats every shuffle of the labels."""
    rng = np.random.default_rng(0)

    def simulate_study(name):
        for subject in range(5):
            labels = rng.permutation(list("ab" * 10))
            events = pd.DataFrame({"onset": 20.0 * np.arange(20), "duration": np.where(labels == "a", 14, 2)})
            signals = pd.DataFrame(rng.normal(size=(210, 20))).add_prefix("r")
            yield name, str(subject), "1", Run(signals, 2.0 * np.arange(210), 2.0, events.assign(label=labels))

    source, target = (SamplesWithRuns.from_runs(simulate_study(name), Preprocessing("window")) for name in "st")
    audit = run_audit(TransferDecoder("standardised"), source, target, noise_draws=5)
    assert audit.permutation.p < 0.01 and audit.noise_scores.mean() > 0.9 and audit.verdict == "not significant"


def test_custom_estimators_and_functions():
    rng, subject = np.random.default_rng(0), np.repeat(range(4), 20)
    source, target = (simulate_table(name, list("ab") * 40, 1, rng, subject=subject) for name in "st")
    model = make_pipeline(StandardScaler(), LogisticRegression())
    assert run_audit(model, source, target, noise_draws=5).verdict == "significant"
    integer_labelled = [
        build_samples(s.X.to_numpy(), (s.table.label == "a") * 1, s.domains.assign(onset=range(80)))
        for s in (source, target)
    ]
    for estimator in model, TransferDecoder("raw"):
        assert run_audit(estimator, *integer_labelled, noise_draws=5).verdict == "significant"
    assert run_audit(lambda s, t: rng.choice(["a", "b"], 80), source, target, noise_draws=3).verdict == "inconclusive"
    assert run_audit(lambda s, t: t.table.label, source, target, noise_draws=3).verdict == "invalid"
    with pytest.raises(InputError, match="one class for each row"):
        run_audit(lambda s, t: ["a"], source, target)
    with pytest.raises(InputError, match="no labels"):
        run_audit(model, source, replace(target, table=target.table.assign(label=None)))


def test_expensive_jobs_get_a_bounded_audit(time_locked):
    large = replace(time_locked[0], X=pd.DataFrame(np.zeros((5000, 12))))
    full, bounded = {"noise_draws": 20, "noise_in_source": True}, {"noise_draws": 5, "noise_in_source": False}
    assert plan_noise_control(LDA, *time_locked, None) == full == plan_noise_control(LDA, large, large, 20)
    assert (
        plan_noise_control(LDA, large, large, None)
        == bounded
        == plan_noise_control(TransferDecoder("mddl"), *time_locked, None)
    )


def write_series(directory, runs, motion_amplitude):
    """Region time series with motion parameters, in which `face` adds a head rotation of `motion_amplitude`."""
    rng = np.random.default_rng(0)
    for dataset, subject, _, run in runs:
        (func := directory / dataset / f"sub-{subject}/func").mkdir(parents=True)
        (directory / dataset / "task-a_timeseries.json").write_text(json.dumps({"RepetitionTime": run.tr}))
        motion = pd.DataFrame(rng.normal(size=(len(run.times), 6)), columns=MOTION_COLUMNS)
        faces = run.events[run.events.label == "face"]
        motion["rot_x"] += motion_amplitude * compute_event_responses(
            run.times, faces.onset.to_numpy(), faces.duration.to_numpy()
        ).sum(axis=1)
        events = run.events.rename(columns={"label": "trial_type"})
        for suffix, table in [("timeseries", run.signals), ("events", events), ("desc-confounds_timeseries", motion)]:
            write_table(table, func / f"sub-{subject}_task-a_{suffix}.tsv")
    return [
        "transfer",
        "--source",
        directory / "study-a",
        "--target",
        directory / "study-b",
        "--out",
        directory / "out",
        "-q",
    ]


@pytest.mark.parametrize("motion_amplitude", [0, 8])
def test_transfer_reports_the_audit_and_head_motion(braintl, tmp_path, motion_amplitude):
    runs = simulate_runs(SimulationDesign(studies=2, subjects=6, sessions=1, regions=16, signal=3))
    output = braintl(*write_series(tmp_path, runs, motion_amplitude), "--noise-draws", 4, "--permutations", 199)
    audit = json.loads((tmp_path / "out/metrics.json").read_text())["audit"]
    assert audit["verdict"] == "significant" and (audit["permutation"]["n"], len(audit["noise"]["scores"])) == (199, 4)
    assert "Audit: significant" in output and "Audit: significant" in (tmp_path / "out/report.html").read_text()
    assert ("Head motion alone predicts" in output) == bool(motion_amplitude)


def test_transfer_without_labels_or_with_too_few_permutations(braintl, tmp_path):
    command = write_series(tmp_path, simulate_runs(SimulationDesign(studies=2, subjects=2, sessions=1, regions=16)), 0)
    assert "19 to 100,000" in braintl(*command, "--permutations", 5, status=2)
    assert "Audit: invalid" in braintl(*command, "--protocol", "synchronised", "--method", "srm", "--k", 4)
    for path in tmp_path.glob("study-b/*/func/*_events.tsv"):
        write_table(pd.read_table(path).drop(columns="trial_type"), path)
    assert "Audit" not in braintl(*command, "--overwrite")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["audit"] is None


def test_noise_matches_missing_values_and_variance_of_real_samples(real):
    study = find_study(real / "pain/odd")
    samples = study.read_samples(ExecutionOptions(jobs=1))
    (noise,) = SamplesWithRuns.from_studies(samples, [study], ExecutionOptions(jobs=1)).generate_noise(
        1, np.random.default_rng(0)
    )
    assert samples.X.isna().any(axis=None) and noise.X.isna().equals(samples.X.isna())
    sessions = [samples.table.subject, samples.table.session]
    assert 0.7 < (noise.X.groupby(sessions).std() / samples.X.groupby(sessions).std()).median(axis=None) < 1.4


def test_target_priors_are_a_leak_and_unknown_classes_an_error():
    rng = np.random.default_rng(0)
    y, domains = (np.arange(120) % 4 == 0).astype(int), pd.DataFrame({"subject": np.arange(120) // 20})
    source, target = (build_samples(rng.normal(size=(120, 5)) + y[:, None], y, domains.assign(dataset=n)) for n in "ab")

    def predict_with_target_priors(source, target):
        priors = np.bincount(target.table.label.astype(int)) / len(y)
        return LinearDiscriminantAnalysis(priors=priors).fit(source.X, y).predict(target.X)

    assert run_audit(predict_with_target_priors, source, target, permutations=99, noise_draws=3).verdict == "invalid"
    with pytest.raises(InputError, match="classes such as '0'"):
        run_audit(lambda source, target: ["0"] * 120, source, target)
