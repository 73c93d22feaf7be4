"""`TransferRegressor` recovers planted outcomes at each level, and behaves like a scikit-learn regressor."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.outcomes import score_task, simulate_outcomes
from braintl import TransferDecoder, TransferRegressor
from braintl.errors import InputError
from braintl.estimation.inputs import InferredDomainsWarning, MissingDomainsError
from braintl.evaluation import compute_outcome_score

SOURCE, TARGET = simulate_outcomes(0), simulate_outcomes(1)
FITTED = TransferRegressor().fit(*SOURCE)
EXPECTED = FITTED.predict(TARGET.X, TARGET.domains)


@pytest.mark.filterwarnings("ignore::braintl.estimation.inputs.InferredDomainsWarning")
def test_passes_sklearn_estimator_checks():
    exempt = {"check_methods_subset_invariance": "it adapts to the batch"}
    check_estimator(TransferRegressor(), expected_failed_checks=exempt, on_skip=None)


@pytest.mark.parametrize("feature_count", [40, 3000])
@pytest.mark.parametrize("level", ["sample", "session", "subject"])
def test_recovers_planted_outcome_in_source_units(level, feature_count):
    design = {"level": level, "feature_count": feature_count, "signal": 1.5, "subject_count": 24, "sample_count": 3}
    source, (X, y, domains) = (simulate_outcomes(seed, session_count=4, **design) for seed in (0, 1))
    predicted = TransferRegressor().fit(*source).predict(X, domains)
    score = compute_outcome_score(y, predicted, domains)
    assert score.level == ("between" if level == "subject" else "within") and score.headline.correlation > 0.85
    assert 0.75 < np.polyfit(predicted, y, 1)[0] < 1.3 and abs(predicted.mean() - source.y.mean()) < 1


def test_strong_signal_is_not_clipped():
    source, (X, y, domains) = (simulate_outcomes(seed, signal=30, sample_count=40) for seed in (0, 1))
    predicted = TransferRegressor().fit(*source).predict(X, domains)
    assert compute_outcome_score(y, predicted, domains).within.correlation > 0.98


@pytest.mark.parametrize("level", ["sample", "subject"])
def test_wide_noise_gives_predictions_near_the_mean(level):
    design = {"level": level, "signal": 0, "feature_count": 2000, "subject_count": 30, "sample_count": 4}
    source, (X, y, domains) = (simulate_outcomes(seed, **design) for seed in (0, 1))
    assert TransferRegressor().fit(*source).predict(X, domains).std() < 0.35 * y.std()


@pytest.mark.parametrize(
    "design",
    [{}, {"level": "session", "session_count": 4}, {"level": "subject", "sample_count": 1, "session_count": 1}],
    ids=["sample", "session", "subject"],
)
def test_intervals_cover_at_their_level(design):
    coverage = []
    for seed in range(0, 120, 2):
        source, (X, y, domains) = (simulate_outcomes(s, subject_count=16, **design) for s in (seed, seed + 1))
        _, lower, upper = TransferRegressor().fit(*source).predict_interval(X, domains, level=0.8)
        coverage.append(np.mean((lower <= y) & (y <= upper)))
    assert np.mean(coverage) == pytest.approx(0.8, abs=0.04)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_predictions_follow_outcome_units_and_ignore_order_names_and_signal_units(seed):
    rng = np.random.default_rng(seed)
    gain, shift = rng.choice([-1, 1]) * 10.0 ** rng.uniform(-6, 6), rng.normal()

    def shuffle_study(X, y, domains):
        order, names = rng.permutation(len(X)), dict(enumerate(rng.permutation(100)))
        X = X * 10.0 ** rng.uniform(-3, 3) + rng.normal(size=X.shape[1])
        return X[order], gain * (y[order] + shift), domains.iloc[order].replace({"subject": names}), order

    X, _, domains, order = shuffle_study(*TARGET)
    predicted = TransferRegressor().fit(*shuffle_study(*SOURCE)[:3]).predict(X, domains)
    assert_allclose(predicted / gain - shift, EXPECTED[order], atol=1e-4)


def test_rows_without_outcome_and_missing_regions_are_tolerated():
    X, y, domains = (values.copy() for values in SOURCE)
    y[::3], y[domains["subject"] == 0], X[:, 0], X[domains["subject"] == 1, 1] = np.nan, np.nan, np.nan, np.nan
    X_target = TARGET.X.copy()
    X_target[:, 2] = np.nan
    predicted = TransferRegressor().fit(X, [None if np.isnan(value) else value for value in y], domains)
    assert np.corrcoef(predicted.predict(X_target, TARGET.domains), EXPECTED)[0, 1] > 0.85


def test_single_subject_and_single_row_targets_are_finite():
    for rows in (TARGET.domains["subject"] == 0, TARGET.domains.index == 0):
        assert np.isfinite(FITTED.predict_interval(TARGET.X[rows], TARGET.domains[rows])).all()
    rows = SOURCE.domains["subject"] == 0
    fitted = TransferRegressor().fit(SOURCE.X[rows], SOURCE.y[rows], SOURCE.domains[rows])
    assert np.corrcoef(fitted.predict(TARGET.X, TARGET.domains), TARGET.y)[0, 1] > 0.3


def test_sources_on_different_scales_are_refused_unless_declared():
    X, domains = np.r_[SOURCE.X, TARGET.X], pd.concat([SOURCE.domains, TARGET.domains])
    TransferRegressor().fit(X, np.r_[SOURCE.y, TARGET.y], domains)
    for y in (np.r_[SOURCE.y, 50 + 2.5 * (TARGET.y - 50)], np.r_[SOURCE.y, TARGET.y + 30]):
        with pytest.raises(InputError, match=r"different scales: .* in study-0 and .* in study-1"):
            TransferRegressor().fit(X, y, domains)
        TransferRegressor("shared").fit(X, y, domains)
        assert abs(TransferRegressor("standardised").fit(X, y, domains).predict(X, domains).mean()) < 0.05


@pytest.mark.parametrize(
    ("value", "message"), [("high", "must be numeric"), (3.0, "must vary"), (None, "missing everywhere")]
)
def test_invalid_outcome_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        TransferRegressor().fit(SOURCE.X, [value] * len(SOURCE.X), SOURCE.domains)


def test_calibrated_regressor_is_affine_and_survives_saving(tmp_path):
    is_subject, is_first = TARGET.domains["subject"] == 0, TARGET.domains["session"] == 0
    frozen, X = FITTED.calibrate(TARGET.X[is_subject & is_first]), TARGET.X[is_subject & is_first]
    assert_allclose(frozen.predict(X), X @ frozen.coef_ + frozen.intercept_)
    assert_allclose(frozen.predict(X[:1]), frozen.predict(X)[:1])
    assert np.corrcoef(frozen.predict(X), EXPECTED[is_subject & is_first])[0, 1] > 0.95
    assert not hasattr(FITTED, "coef_")
    for regressor, arguments in [(frozen, [X]), (FITTED, [TARGET.X, TARGET.domains])]:
        regressor.save(tmp_path / "model")
        loaded = TransferRegressor.load(tmp_path / "model")
        assert_array_equal(loaded.predict_interval(*arguments), regressor.predict_interval(*arguments))
    with pytest.raises(InputError, match="holds no TransferDecoder"):
        TransferDecoder.load(tmp_path / "model")


def test_domains_are_required_read_from_the_index_or_inferred():
    with pytest.raises(MissingDomainsError):
        FITTED.predict(TARGET.X)
    indexed = pd.DataFrame(SOURCE.X).set_index(pd.MultiIndex.from_frame(SOURCE.domains))
    predicted = cross_val_predict(
        TransferRegressor(), indexed, SOURCE.y, groups=SOURCE.domains["subject"], cv=GroupKFold(2)
    )
    assert np.corrcoef(predicted, SOURCE.y)[0, 1] > 0.6
    with pytest.warns(InferredDomainsWarning):
        assert TransferRegressor().fit(SOURCE.X, SOURCE.y).score(TARGET.X, TARGET.y) > 0.3


def test_real_outcomes_reach_the_target_correlation(real):
    assert np.mean([score_task(path)["braintl"] for path in sorted(real.glob("outcomes/*.npz"))]) > 0.374
