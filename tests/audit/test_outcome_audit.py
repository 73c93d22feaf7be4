"""The audit of a regressor passes a planted effect, and rejects leaks and signal in the target alone."""

import numpy as np
import pytest

from benchmarks.outcomes import audit_studies, simulate_outcomes
from braintl.audit.checks import build_samples
from braintl.audit.noise import SamplesWithRuns
from braintl.audit.outcomes import audit_regressor, use_outcome_as_label
from braintl.audit.responses import audit_responses, build_correlation_statistic
from braintl.decoder import TransferRegressor


@pytest.mark.parametrize("level", ["sample", "session", "subject"])
def test_planted_effect_is_significant_under_permutations_of_its_level(level):
    design = {"level": level, "signal": 0.5, "subject_count": 24, "session_count": 3, "sample_count": 3}
    audit = audit_studies(simulate_outcomes(0, **design), simulate_outcomes(1, **design))
    assert audit.verdict == "significant"
    assert audit.permutation.design.unit_name == audit.source_permutation.design.unit_name == level


def test_signal_in_the_target_alone_passes_only_the_target_permutations():
    design = {"subject_count": 6, "feature_count": 12}
    audits = [
        audit_studies(simulate_outcomes(seed, signal=0, **design), simulate_outcomes(99, signal=3, **design))
        for seed in range(8)
    ]
    assert sum(audit.permutation.p <= 0.05 for audit in audits) >= 2
    assert sum(audit.verdict == "significant" for audit in audits) <= 1


def test_shared_samples_and_outcome_dependence_are_invalid():
    X, y, domains = simulate_outcomes(0)
    source, target = (
        SamplesWithRuns(build_samples(X, y, domains.assign(outcome=y, dataset=name))) for name in ("a", "b")
    )
    fitted = TransferRegressor().fit(source.samples.X, y, source.samples.domains)
    assert "is in the sources too" in audit_regressor(fitted, source, target, "within", 19, 3).summary

    def predict_with_leak(samples):
        return samples.X[0].to_numpy() + np.isnan(samples.table["outcome"].to_numpy())

    target.samples.table.loc[::2, "outcome"] = np.nan
    arguments = use_outcome_as_label(target), lambda groups: build_correlation_statistic("within", groups), 0, 3, 19
    assert audit_responses(predict_with_leak, *arguments).verdict == "invalid"
