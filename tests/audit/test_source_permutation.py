"""Refits on permuted source labels, the audit of a fixed model, and the causes of an inconclusive verdict."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

from braintl.audit import permutation
from braintl.audit.checks import build_samples
from braintl.audit.permutation import build_permutation_design, run_source_permutation_test
from braintl.audit.verdict import audit_predictions, run_audit
from braintl.data.load import load
from braintl.decoder import TransferDecoder
from braintl.evaluation.patterns import detect_leaking_features
from braintl.evaluation.protocols import fit_decoder

LDA = TransferDecoder("standardised", classifier="lda")


def simulate_maps(dataset, subject_count, rng, signal=1.0):
    labels = np.tile(["a", "b"], subject_count)
    X = signal * (labels == "a")[:, None] + rng.normal(size=(len(labels), 12))
    return build_samples(X, labels, pd.DataFrame({"subject": np.arange(len(X)) // 2, "dataset": dataset}))


def run_test(score_refit, source, target):
    design = build_permutation_design(target, np.ones(len(target.X), dtype=bool))
    return run_source_permutation_test(score_refit, source, target, design, score_refit(source))


def predict_by_clustering(source, target):
    """Split the target on its first component, and use the source's labels only for the sign."""
    Z = (target.X - target.X.mean()).to_numpy()
    axis = np.linalg.svd(Z, full_matrices=False)[2][0]
    sign = np.sign(np.where(source.table.label == "a", 1, -1) @ source.X.to_numpy() @ axis)
    return np.where(sign * Z @ axis > 0, "a", "b")


def test_clustering_with_a_correct_sign_needs_informative_sources():
    rng = np.random.default_rng(0)
    target, informative = simulate_maps("t", 30, rng, 2), simulate_maps("s", 10, rng, 2)
    assert run_audit(predict_by_clustering, informative, target, noise_draws=10).verdict == "significant"
    noise = simulate_maps("s", 10, rng, 0)
    audits = [run_audit(predict_by_clustering, replace(noise, X=sign * noise.X), target) for sign in (1, -1)]
    audit = max(audits, key=lambda audit: audit.score.balanced_accuracy)
    assert audit.score.balanced_accuracy > 0.95 and audit.verdict == "not significant"
    assert "does not beat refits on shuffled source labels" in audit.summary
    assert json.loads(json.dumps(audit.to_dict()))["source_permutation"]["p"] > 0.05


def test_enumerated_p_value_equals_the_exact_rank(monkeypatch):
    """Five subjects have 32 arrangements. With unit weights the statistic is the score."""
    monkeypatch.setattr(permutation, "compute_agreement_weights", lambda *arguments: np.ones(len(arguments[2])))
    rng = np.random.default_rng(0)
    source, target = simulate_maps("s", 5, rng), simulate_maps("t", 5, rng)
    result = run_test(lambda permuted: np.mean(permuted.table.label == source.table.label), source, target)
    assert result.p == result.minimum_p == 1 / 32 and len(result.scores) == 31
    assert run_test(lambda permuted: 0.9, source, target).p == 1


def test_refits_keep_events_duplicates_and_class_counts():
    rng, events = np.random.default_rng(0), np.arange(240) // 5
    labels = np.concatenate([rng.permutation(list("ab" * 6)) for _ in range(4)])[events]
    domains = pd.DataFrame({"subject": events // 12, "onset": np.arange(240.0), "event": events})
    rows = np.r_[0:240, 0:60]
    domains = domains.iloc[rows].assign(subject=np.r_[events // 12, [9] * 60])
    source, tables = build_samples(rng.normal(size=(240, 12))[rows], labels[rows], domains), []

    def record_refit(permuted):
        tables.append(permuted.table)
        return 0.6 if len(tables) == 1 else 0.5

    run_test(record_refit, source, simulate_maps("t", 5, rng))
    assert 3 < len(tables) <= 40
    for table in tables[1:]:
        assert table.groupby("event").label.nunique().max() == 1 and not table.label.equals(source.table.label)
        assert (pd.crosstab(table.subject, table.label) == 30).all(axis=None)


def test_three_source_subjects_are_inconclusive():
    rng = np.random.default_rng(0)
    audit = run_audit(predict_by_clustering, simulate_maps("s", 3, rng, 2), simulate_maps("t", 30, rng, 2))
    assert audit.verdict == "inconclusive" and "Add subjects or runs to the source" in audit.summary


def test_fixed_block_order_is_named_on_real_data(real):
    source, target = (load(real / name) for name in ("hcp-wm/LR::sub=100000-103500", "hcp-wm/RL::sub=125000-128200"))
    source, target = (
        replace(side, table=side.table.assign(label=side.table.label.str.extract("(face|place)")[0]))
        for side in (source, target)
    )
    audit = run_audit(LDA, source, target, noise_draws=3)
    assert audit.verdict == "inconclusive" and "fixed block order" in audit.summary and "another order" in audit.summary


def test_fixed_model_audit_states_its_limits():
    rng = np.random.default_rng(0)
    fitted, target = fit_decoder(LDA, simulate_maps("s", 30, rng)), simulate_maps("t", 20, rng)

    def predict(samples):
        return fitted.predict(samples.X, samples.domains)

    for noise_draws in (5, None):
        audit = audit_predictions(predict, target, fitted.classes_, noise_draws=noise_draws)
        assert audit.verdict == "significant" and "were not tested" in audit.summary
        assert json.loads(json.dumps(audit.to_dict()))["overlap"] is None and len(audit.to_table()) == 7
    assert audit_predictions(predict, simulate_maps("t", 20, rng, 0), fitted.classes_).verdict == "not significant"
    assert audit_predictions(lambda samples: samples.table.label, target, ["a", "b"]).verdict == "invalid"


def test_no_real_parcel_is_reported_as_behaviour(real):
    rng = np.random.default_rng(0)
    for name in ("pain/odd::sub=03", "hcp-wm/LR::sub=100307"):
        regions = load(real / name).X.columns
        samples = simulate_maps("s", 20, rng)
        X = pd.DataFrame(rng.normal(size=(40, len(regions))), columns=regions)
        selective = 9.0 * (samples.table.label == "a") + X.iloc[:, 0]
        samples = replace(samples, table=samples.table.assign(subject=0))
        for region in regions[::5]:
            assert not detect_leaking_features(replace(samples, X=X.assign(**{region: selective}))), region
        assert detect_leaking_features(replace(samples, X=X.assign(craving=selective)))
