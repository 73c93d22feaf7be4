"""The default method on planted data: unusual designs, corrupted sources, degenerate input and invariances."""

import json
import tracemalloc
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from populations import (
    Population,
    Study,
    compute_accuracy,
    compute_balanced_accuracy,
    concatenate_studies,
    draw_mixed_labels,
    draw_patient_labels,
    fit_model,
    label_by_session,
    predict_target,
)
from sklearn.datasets import make_blobs

from benchmarks.scoreboard import compute_task_scores, predict_with_decoder
from braintl.align.bayes.hyperparameters import HYPERPARAMETERS
from braintl.align.bayes.model import HierarchicalBayes
from braintl.data.hierarchy import Groups
from braintl.decoder import TransferDecoder


@pytest.fixture(scope="module")
def study_pair():
    population = Population()
    return population.simulate(), population.simulate()


@pytest.mark.parametrize("site", [0, 3])
@pytest.mark.parametrize(
    ("subjects", "sessions", "labels"),
    [
        (80, 1, draw_patient_labels(1)),
        (40, 1, draw_patient_labels(10)),
        (30, 2, draw_patient_labels(10)),
        (12, 3, label_by_session),
    ],
    ids=["one map each", "patients", "patients with two sessions", "one condition a run"],
)
def test_one_class_a_session_is_not_centred_away(subjects, sessions, labels, site):
    population = Population(distance=4.5, offsets=0.5, site=site)
    assert (
        compute_accuracy(
            population.simulate(subjects, sessions, labels), population.simulate(subjects, sessions, labels)
        )
        > 0.85
    )


def test_few_patients_among_controls_at_another_site():
    population = Population(distance=4.5, offsets=0.5)
    assert (
        compute_accuracy(
            population.simulate(30, 2, draw_patient_labels(10)),
            population.simulate(40, 2, draw_patient_labels(10, every=5)),
        )
        > 0.9
    )


@pytest.mark.parametrize("subject", range(4))
def test_one_patient_or_control_alone(subject):
    population = Population(distance=5, offsets=0.3, site=0)
    source, target = (
        population.simulate(30, 2, draw_patient_labels(10)),
        population.simulate(4, 2, draw_patient_labels(10)),
    )
    assert compute_accuracy(source, target[target.groups.subject == subject]) == 1


def test_only_the_target_has_one_condition_a_run():
    population = Population(offsets=0.5)
    assert compute_accuracy(population.simulate(), population.simulate(12, 3, label_by_session)) > 0.85


@pytest.mark.parametrize("runs", [2, 4])
def test_only_a_lone_target_subject_has_one_condition_a_run(runs):
    population = Population(distance=6, offsets=0.3)
    source = population.simulate(labels=draw_mixed_labels(20, 1, 1))
    assert (
        compute_accuracy(source, population.simulate(1, runs, lambda rng, subject, session: np.full(20, session % 2)))
        > 0.9
    )


def test_two_subjects_with_one_condition_a_run_and_few_regions():
    population = Population(distance=6, regions=10, offsets=0.1)
    source = population.simulate(labels=draw_mixed_labels(20, 1, 1))
    targets = [population.simulate(2, 2, lambda rng, subject, session: np.full(8, session)) for _ in range(10)]
    assert np.mean([compute_accuracy(source, target) for target in targets]) > 0.9


def test_patients_in_the_sources_and_one_condition_a_run_in_the_target():
    population = Population(distance=5, offsets=0.5)
    target = population.simulate(12, 2, lambda rng, subject, session: np.full(10, session))
    assert compute_accuracy(population.simulate(30, 2, draw_patient_labels(10)), target) > 0.9


def test_only_the_sources_have_one_condition_a_run():
    population = Population(distance=7, offsets=0.5)
    assert compute_accuracy(population.simulate(12, 3, label_by_session), population.simulate()) > 0.8


@pytest.mark.parametrize("sessions", [1, 3])
def test_a_target_of_one_subject(sessions):
    population = Population(distance=4)
    assert compute_accuracy(population.simulate(), population.simulate(1, sessions, draw_mixed_labels(40))) > 0.8


def test_a_target_of_one_sample():
    population = Population(distance=5, offsets=0.1, site=0)
    model, target = fit_model(population.simulate()), population.simulate(2)
    P = np.vstack([model.predict_proba(row[None], Groups.single(1)) for row in target.X])
    assert compute_balanced_accuracy(target.y, P) > 0.85


@pytest.mark.parametrize(
    ("in_source", "in_target"),
    [((1, 1, 1), (1, 1, 0)), ((1, 1), (9, 1)), ((1, 1, 1), (18, 1, 1)), ((18, 1, 1), (1, 1, 1)), ((9, 1), (1, 9))],
)
def test_imbalance_and_absent_classes_cost_little(in_source, in_target):
    population, even = Population(distance=4), draw_mixed_labels(40, *np.ones(len(in_source)))
    uneven = compute_accuracy(
        population.simulate(labels=draw_mixed_labels(40, *in_source)),
        population.simulate(labels=draw_mixed_labels(40, *in_target)),
    )
    assert uneven > compute_accuracy(population.simulate(labels=even), population.simulate(labels=even)) - 0.08


def test_rapid_designs_with_one_common_class():
    population = Population(distance=1.5)
    source, target = (population.simulate(labels=draw_mixed_labels(120, 6, 1, 1)) for _ in range(2))
    P = predict_target(source, target)
    assert min(np.mean(P[target.y == k].argmax(axis=1) == k) for k in range(3)) > 0.45


def test_noise_that_only_the_target_has_is_not_taken_for_a_class(monkeypatch):
    population = Population(distance=2)
    source, target = population.simulate(), population.simulate(40, dataset_noise=0.5)
    with_rejection = compute_accuracy(source, target)
    monkeypatch.setitem(vars(HYPERPARAMETERS), "min_mixture_gain", -np.inf)
    monkeypatch.setitem(vars(HYPERPARAMETERS), "min_mean_cosine", -np.inf)
    assert with_rejection > max(0.5, compute_accuracy(source, target) + 0.1)


CORRUPTIONS = {
    "noise": lambda s, rng: replace(s, X=rng.normal(size=s.X.shape)),
    "shuffled": lambda s, rng: replace(s, y=rng.permutation(s.y)),
    "rotated": lambda s, rng: replace(s, y=(s.y + 1) % 4),
    "two swapped": lambda s, rng: replace(s, y=np.array([1, 0, 2, 3])[s.y]),
}


@pytest.mark.parametrize("subjects", [4, 60])
@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corrupted_source_gets_no_weight(kind, subjects):
    population, labels = Population(distance=2.2), draw_mixed_labels(20, 1, 1, 1, 1)
    first, second, target, third = (population.simulate(n, labels=labels) for n in (8, 8, 20, subjects))
    model = fit_model(concatenate_studies(first, CORRUPTIONS[kind](third, population.rng), second))
    assert model.source_weights[1] < 0.2 < 0.9 < model.source_weights[[0, 2]].min()
    assert (
        compute_balanced_accuracy(target.y, model.predict_proba(target.X, target.groups))
        > compute_accuracy(concatenate_studies(first, second), target) - 0.02
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffled_source_is_found_with_more_regions_than_samples(seed):
    population = Population(distance=16, regions=450, seed=seed)
    first, second, third = (population.simulate(10, 1, lambda rng, subject, session: np.arange(4)) for _ in range(3))
    model = fit_model(concatenate_studies(first, second, CORRUPTIONS["shuffled"](third, population.rng)))
    assert_allclose(model.source_weights, [1, 1, 0], atol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_swapped_patients_and_controls_are_found(seed):
    population = Population(distance=5, offsets=0.5, seed=seed)
    first, second, third = (population.simulate(12, 2, draw_patient_labels(10)) for _ in range(3))
    assert_allclose(
        fit_model(concatenate_studies(first, second, replace(third, y=1 - third.y))).source_weights, [1, 1, 0], atol=0.1
    )


def test_informative_source_outweighs_larger_noise_source(study_pair):
    noise = CORRUPTIONS["noise"](Population().simulate(60), np.random.default_rng(0))
    assert (
        compute_accuracy(concatenate_studies(noise, study_pair[0]), study_pair[1])
        > compute_accuracy(*study_pair) - 0.02
    )


def test_sources_may_each_lack_a_class():
    population = Population(distance=4)
    source = concatenate_studies(
        population.simulate(labels=draw_mixed_labels(20, 1, 1, 0)),
        population.simulate(labels=draw_mixed_labels(20, 0, 1, 1)),
    )
    assert_array_equal(fit_model(source).source_weights, [1, 1])
    assert compute_accuracy(source, population.simulate()) > 0.8


@pytest.mark.parametrize("regions", [20, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_noise_gives_chance_accuracy_and_low_confidence(regions, seed):
    population = Population(distance=0, regions=regions, seed=seed)
    source, target = population.simulate(), population.simulate(20)
    P = predict_target(source, target)
    assert abs(compute_balanced_accuracy(target.y, P) - 1 / 3) < 0.06
    assert P.max(axis=1).mean() < 0.4


def test_confidence_matches_accuracy():
    population = Population(distance=2)
    source, target = population.simulate(30), population.simulate(60)
    P = predict_target(source, target)
    assert abs(P.max(axis=1).mean() - np.mean(P.argmax(axis=1) == target.y)) < 0.05


def shuffle_study(study, rng):
    order = rng.permutation(len(study.y))
    names = {level: rng.permutation(50)[study.domains[level]] for level in study.domains}
    return replace(study, domains=pd.DataFrame(names))[order], order


def test_invariance_to_row_order_and_names():
    population = Population()
    source, target = (
        concatenate_studies(population.simulate(7), population.simulate(3), population.simulate(1)),
        concatenate_studies(population.simulate(40, 1), population.simulate(2)),
    )
    other, order = shuffle_study(target, population.rng)
    P = predict_target(source, target)
    assert_array_equal(predict_target(source, target), P)
    assert_allclose(predict_target(shuffle_study(source, population.rng)[0], other), P[order], atol=1e-6)


def test_invariance_to_units_and_column_order(study_pair):
    rng = np.random.default_rng(0)
    unit, level, order = 10 ** rng.uniform(-9, 9, 60), rng.normal(size=60) * 100, rng.permutation(60)
    source, target = (replace(s, X=((s.X + level) * unit)[:, order]) for s in study_pair)
    assert_allclose(predict_target(source, target), predict_target(*study_pair), atol=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6, 10 ** np.linspace(-3, 3, 60)], ids=["small", "large", "by region"])
def test_a_target_in_other_units(study_pair, unit):
    source, target = study_pair
    assert compute_accuracy(source, replace(target, X=(target.X + 50) * unit)) > compute_accuracy(*study_pair) - 0.03


def test_sources_in_different_units():
    population = Population()
    first, second, target = population.simulate(6), population.simulate(6), population.simulate()
    expected = predict_target(concatenate_studies(first, second), target).argmax(axis=1)
    actual = predict_target(concatenate_studies(first, replace(second, X=1e5 * second.X + 7)), target).argmax(axis=1)
    assert np.mean(actual == expected) > 0.98


@pytest.mark.parametrize("value", [np.nan, 0.0, 1234.567])
@pytest.mark.parametrize("side", [0, 1])
def test_missing_or_flat_regions_cost_no_more_than_leaving_them_out(study_pair, side, value):
    studies = list(study_pair)
    studies[side] = replace(study_pair[side], X=np.where(np.arange(60) < 6, value, study_pair[side].X))
    assert compute_accuracy(*studies) > compute_accuracy(*(replace(s, X=s.X[:, 6:]) for s in study_pair)) - 0.03


def test_regions_missing_in_some_sessions(study_pair):
    rng = np.random.default_rng(0)
    incomplete = [
        replace(s, X=np.where((rng.random((24, 60)) < 0.05)[s.groups.session], np.nan, s.X + 1e4)) for s in study_pair
    ]
    assert compute_accuracy(*incomplete) > compute_accuracy(*study_pair) - 0.05


@pytest.mark.parametrize("in_source", [0, 3])
@pytest.mark.parametrize("in_target", [0, 3])
def test_events_without_a_class_keep_accuracy(in_source, in_target):
    population = Population(distance=3.5)
    source, target = (
        population.simulate(labels=draw_mixed_labels(20 * (2 + n), 1, 1, n)) for n in (in_source, in_target)
    )
    P = predict_target(replace(source, y=np.where(source.y == 2, -1, source.y)), target)
    assert P.shape == (len(target.y), 2)
    assert compute_balanced_accuracy(target.y, P) > compute_accuracy(source[source.y < 2], target[target.y < 2]) - 0.05


@pytest.mark.parametrize("level", ["row", "subject", "dataset"])
def test_unlabelled_source_rows_keep_accuracy(level):
    population = Population()
    source, target = concatenate_studies(population.simulate(), population.simulate()), population.simulate()
    is_unlabelled = getattr(source.groups, level, np.arange(len(source.y))) % 2 == 1
    assert (
        compute_accuracy(replace(source, y=np.where(is_unlabelled, -1, source.y)), target)
        > compute_accuracy(source[~is_unlabelled], target) - 0.03
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_blobs_in_one_session(classes):
    X, y = make_blobs(n_samples=300, random_state=0)
    X, y = X[y < classes], y[y < classes]
    groups = Groups.single(len(y))
    assert compute_balanced_accuracy(y, HierarchicalBayes.fit(X, y, groups).predict_proba(X, groups)) > 0.85


@pytest.mark.filterwarnings("error")
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 7]), st.sampled_from([0, 0.3, 1]), st.booleans())
def test_any_tiny_input_gives_probabilities(seed, regions, missing, discrete):
    rng = np.random.default_rng(seed)

    def simulate(n):
        X = rng.integers(2, size=(n, regions)) if discrete else rng.normal(size=(n, regions))
        domains = pd.DataFrame({k: rng.integers(rng.integers(1, 4), size=n) for k in ["dataset", "subject", "session"]})
        y = np.r_[0, 1, rng.integers(-1, 2, size=n)][:n]
        return Study(np.where(rng.random(X.shape) < missing, np.nan, X), y, domains)

    for _ in range(4):
        model, target = fit_model(simulate(rng.integers(2, 12))), simulate(rng.integers(1, 12))
        frozen = model.calibrate(target.X, Groups.single(len(target.y)))
        assert np.isfinite([model.align(target.X, target.groups), frozen.align(target.X)]).all()
        assert_allclose(model.predict_proba(target.X, target.groups).sum(axis=1), 1)
        assert_allclose(frozen.predict_proba(target.X).sum(axis=1), 1)


def test_voxels_need_no_voxel_by_voxel_matrix():
    population = Population(distance=25, regions=20_000)
    source, target = population.simulate(5, 1), population.simulate(5, 1)
    tracemalloc.start()
    actual, peak = compute_accuracy(source, target), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual > 0.9
    assert peak < 20 * source.X.nbytes


def test_a_frozen_model_decodes_later_samples_one_by_one():
    population = Population(distance=4)
    model, run = fit_model(population.simulate()), population.simulate(1, 1, draw_mixed_labels(300, 3, 1, 1))
    frozen, later = model.calibrate(run.X[:80], Groups.single(80)), run[80:]
    P = frozen.predict_proba(later.X)
    assert_allclose(np.vstack([frozen.predict_proba(row[None]) for row in later.X]), P)
    assert compute_balanced_accuracy(later.y, P) > 0.85


def list_arrays(record):
    for value in (getattr(record, field.name) for field in fields(record)):
        yield from list_arrays(value) if is_dataclass(value) else [np.asarray(value)]


def test_the_model_does_not_grow_with_subjects():
    population = Population()
    few, many = ([a.shape for a in list_arrays(fit_model(population.simulate(n)))] for n in (7, 30))
    assert few == many


def test_patterns_are_the_planted_class_means():
    population = Population()
    planted = population.means[:3] - population.means[:3].mean(axis=0)
    model = fit_model(concatenate_studies(*(population.simulate() for _ in range(3))))
    assert np.corrcoef((model.patterns * model.reference.scale).ravel(), planted.ravel())[0, 1] > 0.9


def test_confidence_falls_with_the_targets_own_signal():
    rng = np.random.default_rng(0)
    M, y, domains = (
        0.6 * rng.normal(size=(2, 40)),
        rng.integers(2, size=800),
        pd.DataFrame({"subject": np.arange(800) // 50}),
    )
    decoder = TransferDecoder().fit(M[y] + rng.normal(size=(800, 40)), y, domains)
    decoded = [decoder.decode(size * M[y] + rng.normal(size=(800, 40)), domains) for size in (0, 0.3, 1)]
    none, weak, full = (P.max(axis=1).mean() for _, P in decoded)
    assert none < 0.75 < weak < 0.95 < full
    assert weak == pytest.approx(np.mean(decoded[1][0] == y), abs=0.12)


def test_scoreboard_accuracy(real):
    scores = compute_task_scores(lambda case: predict_with_decoder(TransferDecoder(), case), real / "tasks")
    peers = json.loads((Path(__file__).parents[2] / "benchmarks/results/scoreboard.json").read_text())
    assert np.mean([*scores.values()]) >= 0.73
    for task, score in scores.items():
        assert score >= max(peers["scores"][peer][task] for peer in peers["peers"]) - 0.03, task
