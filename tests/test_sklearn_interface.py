"""Every scikit-learn call gives the aligned result, states its assumption, or stops with the working call."""

import inspect
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import shuffle

from braintl import TransferDecoder
from braintl.data.load import load
from braintl.errors import InputError
from braintl.estimation.inputs import InferredDomainsWarning, MissingDomainsError
from braintl.estimation.storage import STORED_PARAMETERS


def simulate_dataset(seed, class_count=3, signal=0.6, offset=20):
    """Return X, y and domains of 6 subjects with 24 samples each."""
    rng, subject, y = np.random.default_rng(seed), np.arange(144) // 24, np.arange(144) % class_count
    patterns = signal * np.random.default_rng(0).normal(size=(class_count, 16))
    X = patterns[y] + rng.normal(size=(144, 16)) + offset * rng.normal(size=(6, 16))[subject]
    return X, y, pd.DataFrame({"subject": subject})


X, Y, DOMAINS = simulate_dataset(1)
INDEXED = pd.DataFrame(X).set_index(pd.MultiIndex.from_frame(DOMAINS))
FOLDS = list(GroupKFold(3).split(X, Y, DOMAINS.subject))
HPCA = TransferDecoder("hpca", k=8, classifier="lda")


@pytest.fixture(params=[False, True], ids=["no routing", "routing"])
def routing(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield request.param


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use_pipeline", [False, True])
def test_helpers_with_indexed_samples_match_manual_loop(routing, use_pipeline):
    expected = np.empty((len(Y), 3))
    for train, test in FOLDS:  # H-PCA standardises each session, so the scaler has no effect
        expected[test] = (
            clone(HPCA).fit(X[train], Y[train], DOMAINS.iloc[train]).predict_proba(X[test], DOMAINS.iloc[test])
        )
    scores = [balanced_accuracy_score(Y[test], expected[test].argmax(axis=1)) for _, test in FOLDS]
    model = make_pipeline(RobustScaler().set_output(transform="pandas"), HPCA) if use_pipeline else HPCA
    assert_allclose(cross_val_predict(model, INDEXED, Y, cv=FOLDS, method="predict_proba"), expected, atol=1e-5)
    assert_allclose(cross_val_score(model, INDEXED, Y, cv=FOLDS, scoring="balanced_accuracy"), scores)
    name = "transferdecoder__k" if use_pipeline else "k"
    search = GridSearchCV(model, {name: [1, 8]}, scoring="balanced_accuracy", cv=FOLDS).fit(INDEXED, Y)
    assert search.best_params_ == {name: 8} and search.best_score_ == pytest.approx(np.mean(scores))


PARAMS = {"domains": DOMAINS}
CALLS_THAT_DROP_DOMAINS = {
    "search": lambda: GridSearchCV(HPCA, {"k": [1, 8]}, scoring="balanced_accuracy", cv=FOLDS).fit(X, Y, **PARAMS),
    "score": lambda: cross_val_score(HPCA, X, Y, cv=FOLDS, scoring="roc_auc_ovr", params=PARAMS),
    "multimetric": lambda: cross_validate(HPCA, X, Y, cv=FOLDS, scoring=["accuracy", "f1_macro"], params=PARAMS),
    "predict": lambda: cross_val_predict(HPCA, X, Y, cv=FOLDS, params=PARAMS),
}


@pytest.mark.parametrize("name", CALLS_THAT_DROP_DOMAINS)
def test_helpers_that_drop_domains_stop_with_the_working_call(routing, name):
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises((MissingDomainsError, UserWarning), match="from_frame"),
    ):
        CALLS_THAT_DROP_DOMAINS[name]()


def test_parallel_search_that_drops_domains_stops():
    with pytest.raises(UserWarning, match="from_frame"):
        GridSearchCV(HPCA, {"k": [1]}, cv=FOLDS[:2], n_jobs=2).fit(X, Y, **PARAMS)


def test_method_that_does_not_adapt_needs_no_target_domains():
    fitted = TransferDecoder("raw", classifier="lda").fit(X, Y, DOMAINS)
    assert_array_equal(fitted.predict(X), fitted.predict(X, DOMAINS))


@settings(max_examples=5)
@given(seed=st.integers(2, 1000))
def test_inferred_sessions_match_known_domains_in_any_row_order(seed):
    target, _, domains = simulate_dataset(seed)
    order = np.random.default_rng(seed).permutation(144)
    with pytest.warns(InferredDomainsWarning, match="6 subjects"):
        actual = clone(HPCA).fit(X[order], Y[order]).predict_proba(target[order])
    assert_allclose(actual, clone(HPCA).fit(X, Y, DOMAINS).predict_proba(target, domains)[order], atol=1e-6)


@pytest.mark.parametrize("signal", [0.6, 10])
def test_classes_are_not_inferred_to_be_sessions(signal):
    (source, y, _), (target, _, _) = (simulate_dataset(seed, signal=signal, offset=0) for seed in (1, 2))
    with pytest.warns(InferredDomainsWarning, match="one session"):
        assert clone(HPCA).fit(source, y).score(target, y) > 0.8


@pytest.mark.filterwarnings("ignore:No domains were given")
def test_saved_decoder_still_infers_sessions(tmp_path):
    fitted = clone(HPCA).fit(X, Y)
    fitted.save(tmp_path / "model")
    assert_allclose(TransferDecoder.load(tmp_path / "model").predict_proba(X), fitted.predict_proba(X))


def test_hcp_without_domains_scores_as_with_them(real):
    source, target = (load(real / "hcp-wm" / run) for run in ("LR", "RL"))
    fitted = TransferDecoder().fit(source.X, source.table.label, source.domains)
    expected = fitted.score(target.X, target.table.label, domains=target.domains)
    X, y = shuffle(target.X.to_numpy(), target.table.label, random_state=0)
    with pytest.warns(InferredDomainsWarning, match="30 subjects"):
        accuracy = TransferDecoder().fit(source.X, source.table.label).score(X, y)
    assert accuracy == pytest.approx(expected, abs=0.02) and accuracy > 0.85


LINEAR_CLASSIFIERS = ["lda", LogisticRegression(), RidgeClassifier(), LinearSVC()]
LINEAR_MODELS = [("auto", None), ("sider", None), ("auto", "lda"), ("mida", "lda"), ("pca", "lda"), ("hpca", "lda")]
LINEAR_MODELS += [(method, classifier) for method in ("raw", "standardised") for classifier in LINEAR_CLASSIFIERS]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("method", "classifier"), LINEAR_MODELS, ids=str)
def test_coefficients_reproduce_log_odds_and_probabilities(method, classifier, class_count):
    X, y, domains = simulate_dataset(1, class_count, offset=1)
    fitted = TransferDecoder(method, 5, classifier).fit(X, y, domains)
    cases = [(fitted.calibrate(X[:24]), X)]
    if classifier is None or method == "mida":
        with pytest.raises(AttributeError, match="calibrate"):
            _ = fitted.coef_
    else:
        cases.append((fitted, X if method in ("raw", "pca") else fitted.transform(X, domains)))
    for decoder, features in cases:
        log_odds, probabilities = decoder.decision_function(X, domains), decoder.predict_proba(X, domains)
        assert decoder.coef_.shape == (1 if class_count == 2 else 3, features.shape[1])
        assert_allclose((features @ decoder.coef_.T + decoder.intercept_).squeeze(), log_odds, atol=1e-7)
        from_log_odds = expit(np.outer(log_odds, [-1, 1])) if class_count == 2 else softmax(log_odds, axis=1)
        assert_allclose(from_log_odds, probabilities, atol=1e-12)


@pytest.mark.parametrize(
    "decoder",
    [
        TransferDecoder("hpca"),
        TransferDecoder("shpca", 5, "lda", kernel="rbf"),
        TransferDecoder("raw", classifier=SVC(kernel="linear")),  # three classes are decided by votes
    ],
    ids=str,
)
def test_nonlinear_decoder_has_no_coefficients(decoder):
    assert not hasattr(decoder, "coef_")
    fitted = clone(decoder).fit(X, Y, DOMAINS)
    assert not hasattr(fitted, "coef_") and not hasattr(fitted.calibrate(X[:24]), "intercept_")


@pytest.mark.parametrize("classifier", [None, "lda", LogisticRegression()], ids=str)
def test_log_odds_stay_distinct_where_probabilities_saturate(classifier):
    X, y, domains = simulate_dataset(1, 2, signal=10, offset=0)
    frozen = TransferDecoder(classifier=classifier).fit(X, y, domains).calibrate(X[:24])
    assert len(np.unique(frozen.predict_proba(20 * X)[y == 1, 1])) == 1
    assert len(np.unique(frozen.decision_function(20 * X))) == len(X)


@pytest.mark.parametrize("method", ["auto", "raw"])
@pytest.mark.parametrize("value", [0.0, 7.0, np.nan])
def test_constant_dataset_raises(method, value):
    constant, fitted = np.full_like(X, value), TransferDecoder(method).fit(X, Y, DOMAINS)
    two_datasets = pd.concat([DOMAINS.assign(dataset=name) for name in "ab"])
    with pytest.raises(InputError, match="source dataset that starts at row 144 is constant"):
        clone(fitted).fit(np.vstack([X, constant]), np.tile(Y, 2), two_datasets)
    with pytest.raises(InputError, match=r"target dataset .* is constant"):
        fitted.predict(constant, DOMAINS)
    with pytest.raises(InputError, match="is constant"):
        fitted.calibrate(constant[:24])
    assert len(fitted.predict(X[:1], DOMAINS[:1])) == 1
    assert len(fitted.calibrate(X[:24]).predict(X[[0, 0]])) == 2  # its rows are independent


def test_every_parameter_has_a_stored_name():
    assert set(inspect.signature(TransferDecoder).parameters) == {*STORED_PARAMETERS.values(), "method_parameters"}


def test_importing_the_package_does_not_import_numpy():
    subprocess.run([sys.executable, "-c", "import sys, braintl; assert 'numpy' not in sys.modules"], check=True)
