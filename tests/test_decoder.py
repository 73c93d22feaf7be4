"""TransferDecoder as a scikit-learn estimator, and what must not change its predictions."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ortho_group
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from braintl.align import hpca
from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.evaluation.metrics import compute_score

NAMES = ["auto", "raw", "pca", "standardised", "sstl-v", "hpca", "shpca"]
DECODERS = {name: TransferDecoder(name, k=6) for name in NAMES}
DECODERS["shpca-rbf"] = TransferDecoder("shpca", k=6, kernel="rbf")
DECODERS["hpca-lda"] = TransferDecoder("hpca", k=6, classifier="lda")
DECODERS["auto-logistic"] = TransferDecoder(classifier=LogisticRegression())
FOREST = TransferDecoder("hpca", k=6, classifier=RandomForestClassifier(10, random_state=0))
parametrize_decoders = pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)


def simulate_source_and_target(**design):
    samples = simulate_samples(SimulationDesign(**{"subjects": 3, "trials": 16, "regions": 16, "signal": 2} | design))
    target = (samples.table.dataset == "study-c").to_numpy()
    return samples.take(~target), samples.take(target)


SOURCE, TARGET = simulate_source_and_target()


def fit_clone(decoder, source=SOURCE):
    return clone(decoder).fit(source.X, source.table.label, domains=source.domains)


def predict_probabilities(fitted, target=TARGET):
    return fitted.predict_proba(target.X, domains=target.domains)


@pytest.mark.filterwarnings("ignore:No domains were given")
@pytest.mark.parametrize("method", ["auto", "raw", "hpca", "shpca"])
def test_passes_sklearn_estimator_checks(method):
    exempt = {} if method == "raw" else {"check_methods_subset_invariance": "it adapts to the batch"}
    check_estimator(TransferDecoder(method), expected_failed_checks=exempt, on_skip=None)


@pytest.mark.parametrize("decoder", [*DECODERS.values(), FOREST], ids=[*DECODERS, "forest"])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_predictions_are_invariant_to_row_order_and_subject_names(decoder, seed):
    rng = np.random.default_rng(seed)

    def shuffle_samples(samples):
        order, names = rng.permutation(len(samples.X)), dict(zip(["01", "02", "03"], rng.permutation(3), strict=True))
        table = samples.table.iloc[order].assign(subject=lambda rows: rows.subject.map(names))
        return type(samples)(samples.X.iloc[order], table), order

    (source, _), (target, order) = shuffle_samples(SOURCE), shuffle_samples(TARGET)
    assert_allclose(
        predict_probabilities(fit_clone(decoder, source), target),
        predict_probabilities(fit_clone(decoder))[order],
        atol=1e-7,
    )


@pytest.mark.parametrize("name", ["sstl-v", "hpca", "shpca", "shpca-rbf", "hpca-lda", "forest"])
@pytest.mark.parametrize("sources", [["study-a"], ["study-a", "study-b"]], ids=["one source", "two sources"])
def test_predictions_are_invariant_to_basis_rotation(name, sources, monkeypatch):
    decoder, source = DECODERS.get(name, FOREST), SOURCE.take(SOURCE.table.dataset.isin(sources).to_numpy())
    expected, compute_top_eigenvectors, rng, bases = (
        fit_clone(decoder, source).predict(TARGET.X, TARGET.domains),
        hpca.compute_top_eigenvectors,
        np.random.default_rng(0),
        [],
    )

    def compute_rotated_eigenvectors(factors, k):
        U, s = compute_top_eigenvectors(factors, k)
        bases.append(U)
        if len(factors) == 1 and np.abs(factors[0].sum(axis=1)).max() < 1e-8:  # a session: its weights fix the axes
            return U * rng.choice([-1, 1], len(s)), s
        return U @ ortho_group.rvs(len(s), random_state=rng), s

    monkeypatch.setattr(hpca, "compute_top_eigenvectors", compute_rotated_eigenvectors)
    assert_array_equal(fit_clone(decoder, source).predict(TARGET.X, TARGET.domains), expected)
    assert len(bases) > 10


@parametrize_decoders
def test_zero_signal_is_at_chance(decoder):
    source, target = simulate_source_and_target(signal=0, subjects=8, sessions=1, trials=40)
    result = compute_score(
        target.table.label, fit_clone(decoder, source).predict(target.X, target.domains), target.domains
    )
    assert result.balanced_accuracy == pytest.approx(0.25, abs=0.07)  # three standard errors


@parametrize_decoders
def test_serialisation_preserves_predictions_and_predict_does_not_mutate(decoder, tmp_path):
    fitted = fit_clone(decoder)
    pickled, expected = pickle.dumps(fitted), predict_probabilities(fitted)
    run = TARGET.take(((TARGET.table.subject == "01") & (TARGET.table.session == "1")).to_numpy())
    frozen = fitted.calibrate(run.X, run.domains)
    assert pickle.dumps(fitted) == pickled
    assert_array_equal(predict_probabilities(pickle.loads(pickled)), expected)
    for original in (fitted, frozen):
        with warnings.catch_warnings(record=True, action="always") as caught:
            original.save(tmp_path / "model")
        assert bool(caught) == (decoder.method != "auto" and decoder.classifier is None)  # the SVM keeps samples
        loaded = TransferDecoder.load(tmp_path / "model")
        assert_allclose(predict_probabilities(loaded), predict_probabilities(original), atol=1e-12)
        assert repr(loaded) == repr(decoder)
    assert_allclose(
        [frozen.predict_proba(TARGET.X[i : i + 1])[0] for i in range(40, 45)], predict_probabilities(frozen)[40:45]
    )


def test_default_model_stores_no_samples_or_subject_ids(tmp_path):
    sizes = []
    for subjects in (6, 18):
        source, _ = simulate_source_and_target(subjects=subjects)
        source.table["subject"] = "participant" + source.table.subject
        fit_clone(TransferDecoder(), source).save(tmp_path / "model")
        stored = (tmp_path / "model").read_bytes()
        assert b"participant" not in stored
        assert not any(value.tobytes() in stored for value in source.X.to_numpy()[:, 0])
        sizes.append(len(stored))
    assert sizes[1] < 1.05 * sizes[0]


def test_saving_untrusted_classifier_raises_and_preserves_existing_file(tmp_path):
    fit_clone(TransferDecoder()).save(tmp_path / "model")
    with pytest.raises(InputError, match="Cannot save RandomForestClassifier"):
        fit_clone(FOREST).save(tmp_path / "model")
    assert TransferDecoder.load(tmp_path / "model").method == "auto"


@pytest.mark.parametrize("method", ["auto", "hpca"])
def test_pipeline_search_with_routing_matches_manual_loop(method):
    X, y, domains = SOURCE.X.to_numpy(), SOURCE.table.label.to_numpy(), SOURCE.domains
    folds = list(GroupKFold(3).split(X, y, SOURCE.table.person))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(RobustScaler(), TransferDecoder(method))
        search = GridSearchCV(pipeline, {"transferdecoder__k": [3, 8]}, cv=folds, error_score="raise")
        search.fit(X, y, domains=domains)
    for index, k in enumerate([3, 8]):
        for fold, (train, test) in enumerate(folds):
            scaler = RobustScaler().fit(X[train])
            decoder = TransferDecoder(method, k).fit(scaler.transform(X[train]), y[train], domains.iloc[train])
            accuracy = np.mean(decoder.predict(scaler.transform(X[test]), domains.iloc[test]) == y[test])
            assert search.cv_results_[f"split{fold}_test_score"][index] == pytest.approx(accuracy)


def test_custom_classifier_receives_aligned_features():
    fitted = fit_clone(
        TransferDecoder("hpca", k=6, classifier=SVC(kernel="linear", tol=1e-6, class_weight={"face": 3}))
    )
    reference = clone(fitted.classifier).fit(fitted.transform(SOURCE.X, SOURCE.domains), SOURCE.table.label)
    expected = reference.predict(fitted.transform(TARGET.X, TARGET.domains))
    assert_array_equal(fitted.predict(TARGET.X, TARGET.domains), expected)


@parametrize_decoders
def test_missing_constant_and_reordered_regions(decoder):
    source, target = simulate_source_and_target()
    for samples in (source, target):
        samples.X.loc[samples.table.subject == "01", "region002"] = np.nan
        samples.X.loc[samples.table.subject == "02", "region003"] = 0.0
    fitted = fit_clone(decoder, source)
    expected = fitted.predict_proba(target.X.assign(region009=np.nan), target.domains)
    with pytest.warns(UserWarning, match="no data for 1 of"):
        actual = fitted.predict_proba(target.X.drop(columns="region009").iloc[:, ::-1], target.domains)
    assert_array_equal(actual, expected)
    assert_allclose(expected.sum(axis=1), 1)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
@pytest.mark.parametrize("names", [["a", "b", "c"], [3, 5, 7]])
def test_missing_labels_do_not_form_a_class(missing, names):
    y = SOURCE.table.label.map(dict(zip(["face", "house", "tool"], names, strict=True))).astype(object)
    y = np.array([missing if pd.isna(label) else type(names[0])(label) for label in y], dtype=object)
    fitted = TransferDecoder().fit(SOURCE.X, y, SOURCE.domains)
    assert list(fitted.classes_) == names
    assert fitted.score(SOURCE.X, y, domains=SOURCE.domains) > 0.6


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"method": "best"}, "one of auto"),
        ({"k": 0}, "k is 0"),
        ({"kernal": "rbf"}, "no parameter 'kernal'"),
        ({"classifier": RobustScaler()}, "classifier is"),
    ],
)
def test_invalid_parameter_error_names_the_parameter(params, message):
    with pytest.raises(InputError, match=message):
        fit_clone(TransferDecoder(**params))
