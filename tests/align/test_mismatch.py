"""The default method on targets that do not mirror the sources."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from populations import (
    Population,
    compute_accuracy,
    compute_balanced_accuracy,
    draw_mixed_labels,
    fit_model,
    predict_target,
)

from benchmarks.mismatch import load_problems, score_novelty, score_problem
from braintl.data.hierarchy import Groups
from braintl.data.load import load
from braintl.decoder import TransferDecoder

FOUR_CLASSES = draw_mixed_labels(20, 1, 1, 1, 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("odds", [(1, 0, 0, 0), (0, 1, 1, 0), (1, 1, 0, 1), (3, 1, 1, 1)])
def test_class_proportions_are_recovered(odds, seed):
    population = Population(distance=5, offsets=0.5, site=0.2, seed=seed)
    source, target = population.simulate(labels=FOUR_CLASSES), population.simulate(labels=draw_mixed_labels(20, *odds))
    posterior = fit_model(source).infer(target.X, target.groups)
    assert compute_balanced_accuracy(target.y, posterior.probabilities) > 0.88
    assert_allclose(posterior.class_proportions[0], np.bincount(target.y, minlength=4) / len(target.y), atol=0.1)
    assert posterior.novelty.mean() < 0.05


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("row_count", [1, 480])
def test_one_class_with_a_large_offset_gets_low_confidence(row_count, seed):
    population = Population(distance=5, site=30, seed=seed)
    source, target = (
        population.simulate(labels=FOUR_CLASSES),
        population.simulate(labels=draw_mixed_labels(20, 1, 0, 0, 0)),
    )
    assert predict_target(source, target[:row_count]).max(axis=1).mean() < 0.4


@pytest.mark.parametrize("site", [0, 5])
def test_target_without_signal_gets_low_confidence(site):
    confidence = []
    for seed in range(6):
        population = Population(distance=5, site=site, seed=seed)
        source = population.simulate(labels=FOUR_CLASSES)
        population.means[:] = 0
        confidence.append(predict_target(source, population.simulate(labels=FOUR_CLASSES)).max(axis=1).mean())
    # Such a target equals a target of one class with an offset, so one seed can favour a class.
    assert np.mean(confidence) < 0.4
    assert max(confidence) < 0.7


@pytest.mark.parametrize("factor", [300, 1 / 300])
@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize("unit", ["subject", "row"])
def test_outlier_does_not_affect_other_rows(unit, side, factor):
    population = Population()
    studies = [replace(study, X=study.X + 100) for study in (population.simulate(), population.simulate())]
    expected, study = compute_accuracy(*studies), studies[side]
    is_outlier = study.groups.subject == 0 if unit == "subject" else np.arange(len(study.y)) == 0
    studies[side] = replace(study, X=np.where(is_outlier[:, None], factor * study.X, study.X))
    assert compute_accuracy(*studies) > expected - 0.02


def test_class_of_one_row_keeps_accuracy():
    population = Population(distance=2)
    source, target = population.simulate(), population.simulate()
    P = predict_target(replace(source, y=np.r_[3, source.y[1:]]), target)
    assert compute_balanced_accuracy(target.y, P) > compute_accuracy(source, target) - 0.03


@pytest.mark.parametrize("distance", [2, 4])
def test_counterbalanced_sources_do_not_force_balance_on_a_random_target(distance):
    population = Population(distance=distance)
    model = fit_model(population.simulate(60, 1, lambda rng, subject, session: np.arange(4)))
    target = population.simulate(150, 1, draw_mixed_labels(4, 1, 1, 1, 1))
    actual, expected = (
        compute_balanced_accuracy(target.y, variant.predict_proba(target.X, target.groups))
        for variant in (model, replace(model, is_counterbalanced=False))
    )
    assert model.is_counterbalanced and actual > expected - 0.02


@pytest.mark.parametrize("seed", range(3))
def test_class_absent_from_the_sources_is_novel(seed):
    population = Population(distance=7, site=0.2, seed=seed)
    source, target = population.simulate(), population.simulate(labels=FOUR_CLASSES)
    posterior = fit_model(source).infer(target.X, target.groups)
    assert posterior.novelty[target.y == 3].mean() > 0.8 and posterior.novelty[target.y < 3].mean() < 0.1
    assert np.mean(posterior.probabilities[target.y == 3].max(axis=1) > 0.95) < 0.1


def test_merged_class_is_a_mixture_also_when_frozen_and_saved(tmp_path):
    population = Population(distance=7)
    population.means[1], population.means[3] = (
        -population.means[0],
        -population.means[2],
    )  # no hyperplane separates them
    source, target = (population.simulate(labels=FOUR_CLASSES) for _ in range(2))
    decoder = TransferDecoder().fit(source.X, source.y // 2, source.domains, conditions=source.y)
    assert decoder.score(target.X, target.y // 2, domains=target.domains) > 0.9
    assert (
        TransferDecoder()
        .fit(source.X, source.y // 2, source.domains)
        .score(target.X, target.y // 2, domains=target.domains)
        < 0.7
    )

    run = population.simulate(1, 1, draw_mixed_labels(300, 1, 1, 1, 1))
    decoder.calibrate(run.X[:150]).save(tmp_path / "model")
    frozen = TransferDecoder.load(tmp_path / "model")
    assert frozen.score(run.X[150:], run.y[150:] // 2) > 0.85
    assert not hasattr(frozen, "coef_")


@pytest.fixture(scope="module")
def working_memory(real):
    return load(real / "hcp-wm/LR"), load(real / "hcp-wm/RL")


def test_merging_real_classes_costs_at_most_002(working_memory):
    source, target = working_memory
    labels, expected = source.table["label"], target.table["label"].str[0] == "2"
    P = TransferDecoder().fit(source.X, labels, source.domains).predict_proba(target.X, target.domains)
    merged = TransferDecoder().fit(source.X, labels.str[0] == "2", source.domains, conditions=labels)
    accuracy = merged.score(target.X, expected, domains=target.domains)
    assert accuracy > max(np.mean((P[:, 4:].sum(axis=1) > 0.5) == expected) - 0.02, 0.9)


def test_real_rows_one_at_a_time_get_probabilities_near_chance(working_memory):
    source, target = working_memory
    model = TransferDecoder().fit(source.X, source.table["label"], source.domains).aligner_
    confidence = [model.predict_proba(row[None], Groups.single(1)).max() for row in target.X.to_numpy()[::10]]
    assert np.median(confidence) < 0.2


def test_real_tool_blocks_are_novel_for_a_face_place_decoder(working_memory):
    source, target = working_memory
    category = source.table["label"].str.extract("(faces|places)")[0].to_numpy(object)
    decoder = TransferDecoder().fit(source.X, category, source.domains, conditions=source.table["label"])
    inference, is_tool = decoder.infer(target.X, target.domains), target.table["label"].str.endswith("tools").to_numpy()
    assert np.mean(inference.novelty[is_tool] > 0.5) > 0.85 and inference.probabilities[is_tool].max() < 0.95


def test_real_localizer_with_absent_and_novel_classes(real):
    _, _, source, target = next(problem for problem in load_problems(real) if problem[1] == "localizer")
    scores = pd.DataFrame(score_problem(source, target)).query("method == 'auto'").set_index("condition")
    assert scores["accuracy"][["all classes", "one class", "half of the classes", "one subject × 300"]].min() > 0.9
    assert scores["confidence"]["noise"] < 0.2
    assert score_novelty(source, target) > 0.9


@pytest.mark.parametrize("missing_count", [10, 30])
def test_missing_informative_regions_keep_the_classes(missing_count):
    population = Population(distance=2.5, site=5)
    population.means[:, :10] *= 2.5
    source, target = (population.simulate(subjects=20, labels=FOUR_CLASSES) for _ in range(2))
    masked = replace(target, X=np.where(np.arange(60) < missing_count, np.nan, target.X))
    expected = predict_target(*(replace(study, X=study.X[:, missing_count:]) for study in (source, target)))
    P = predict_target(source, masked)
    assert compute_balanced_accuracy(target.y, P) > compute_balanced_accuracy(target.y, expected) - 0.04
    assert P.max(axis=1).mean() > expected.max(axis=1).mean() - 0.15
