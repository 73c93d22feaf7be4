"""`TransferRegressor` beside ridge regression and nilearn, its intervals' coverage, and its audit's error rate.

    python benchmarks/outcomes.py     # needs BRAINTL_DATA; writes results/outcomes.json

Times are CPU seconds, so set OMP_NUM_THREADS=1.
"""

import json
import os
import platform
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import scale
lazy import nibabel as nib
lazy from nilearn.decoding import DecoderRegressor

from braintl.audit.checks import build_samples
from braintl.audit.noise import SamplesWithRuns
from braintl.audit.outcomes import audit_regressor, permute_source_outcomes
from braintl.audit.permutation import build_permutation_design
from braintl.audit.result import AuditResult
from braintl.data.hierarchy import LEVELS
from braintl.data.load import load
from braintl.decoder import TransferRegressor
from braintl.evaluation.correlation import compute_outcome_score

RESULTS_PATH = Path(__file__).parent / "results" / "outcomes.json"
STUDY_COUNT = 100


class StudyArrays(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    domains: pd.DataFrame


def simulate_outcomes(
    seed: int,
    level: str = "sample",  # at which the outcome varies: sample, session or subject
    signal: float = 0.3,
    subject_count: int = 10,
    session_count: int = 2,
    sample_count: int = 10,  # in each session
    feature_count: int = 40,
) -> StudyArrays:
    "Return a study with its own units and offsets. The outcome has the mean 50 and one pattern for every `seed`."
    rng, samples = np.random.default_rng([seed, 7]), np.arange(subject_count * session_count * sample_count)
    codes = {"sample": samples, "session": samples // sample_count, "subject": samples // sample_count // session_count}
    z = rng.normal(size=len(samples))[codes[level]]
    X = signal * np.outer(z, np.random.default_rng(0).normal(size=feature_count))
    for name, sd in [("sample", 1), ("session", 0.5), ("subject", 1.5)]:
        X += sd * rng.normal(size=(codes[name][-1] + 1, feature_count))[codes[name]]
    domains = {"dataset": f"study-{seed}", "subject": codes["subject"], "session": codes["session"] % session_count}
    return StudyArrays(X * rng.uniform(1, 9) + 100 * rng.normal(size=feature_count), 50 + 10 * z, pd.DataFrame(domains))


def compute_correlation(y: np.ndarray, predicted: np.ndarray, domains: pd.DataFrame) -> float:
    return getattr(compute_outcome_score(y, predicted, domains).within, "correlation", 0.0)


def standardise_subjects(values: np.ndarray, domains: pd.DataFrame) -> np.ndarray:
    standardised = np.empty(values.shape)
    for rows in domains.groupby("subject").indices.values():
        standardised[rows] = scale(values[rows])
    return standardised


def predict_with_ridge(source: StudyArrays, target: StudyArrays) -> np.ndarray:
    ridge = RidgeCV(np.logspace(0, 5, 11))
    ridge.fit(standardise_subjects(source.X, source.domains), standardise_subjects(source.y, source.domains))
    return ridge.predict(standardise_subjects(target.X, target.domains))


def score_task(path: Path) -> dict[str, float]:
    "Return the correlations and the 90% intervals' coverage, averaged over each dataset in `path` as the target."
    data, rows = np.load(path), []
    domains = pd.DataFrame({level: data[level] for level in LEVELS})
    for name in np.unique(data["dataset"]):
        masks = data["dataset"] != name, data["dataset"] == name
        source, target = (StudyArrays(data["X"][m].astype(float), data["outcome"][m], domains[m]) for m in masks)
        predicted, lower, upper = TransferRegressor().fit(*source).predict_interval(target.X, target.domains)
        predictions = {"braintl": predicted, "z-scored subjects + ridge": predict_with_ridge(source, target)}
        rows.append({key: compute_correlation(target.y, values, target.domains) for key, values in predictions.items()})
        rows[-1]["coverage"] = np.mean((lower <= target.y) & (target.y <= upper))
    return pd.DataFrame(rows).mean().to_dict()


def measure_voxels(table_path: Path) -> dict[str, Any]:
    "Train on the first half of the subjects' trial maps, and predict the others' ratings, from the files."
    table = pd.read_csv(table_path, sep="\t", dtype={"subject": str})
    images = {path: nib.load(table_path.parent / path) for path in table["path"].unique()}
    is_inside = np.all([(np.asarray(image.dataobj) != 0).all(axis=3) for image in images.values()], axis=0)
    mask = nib.Nifti1Image(is_inside.astype(np.uint8), next(iter(images.values())).affine)
    is_source = table["subject"].isin(table["subject"].unique()[: table["subject"].nunique() // 2]).to_numpy()
    y, domains = table["rating"].to_numpy(), table[["subject"]]

    def predict_with_braintl() -> np.ndarray:
        X = load(table_path, mask=mask).X
        return (
            TransferRegressor()
            .fit(X[is_source], y[is_source], domains[is_source])
            .predict(X[~is_source], domains[~is_source])
        )

    def predict_with_nilearn(**parameters: object) -> np.ndarray:
        series = {path: np.asarray(image.dataobj) for path, image in images.items()}
        maps = np.stack([series[row.path][..., row.volume] for row in table.itertuples()], axis=3)
        rows = is_source & ~np.isnan(y)
        with warnings.catch_warnings(action="ignore"):
            fitted = DecoderRegressor(mask=mask, **parameters).fit(
                nib.Nifti1Image(maps[..., rows], mask.affine), y[rows]
            )
            return fitted.predict(nib.Nifti1Image(maps[..., ~is_source], mask.affine))

    methods = {
        "braintl": predict_with_braintl,
        "nilearn DecoderRegressor": predict_with_nilearn,
        "nilearn DecoderRegressor, ridge": lambda: predict_with_nilearn(estimator="ridge"),
    }
    rows = []
    for name, predict in methods.items():
        start, predicted = time.process_time(), predict()
        correlation = compute_correlation(y[~is_source], predicted, domains[~is_source])
        rows.append({"method": name, "correlation": correlation, "seconds": time.process_time() - start})
    return {"voxels": int(is_inside.sum()), "samples": len(table), "rows": rows}


def measure_wide_fit(feature_count: int) -> dict[str, float]:
    "Time a fit to 500 simulated samples, and the prediction of 500 others."
    source, target = (
        simulate_outcomes(seed, signal=0.03, subject_count=25, feature_count=feature_count) for seed in (0, 1)
    )
    start = time.process_time()
    TransferRegressor().fit(*source).predict(target.X, target.domains)
    return {"features": feature_count, "seconds": time.process_time() - start}


def audit_studies(source: StudyArrays, target: StudyArrays, permutations: int = 39) -> AuditResult:
    "Fit a regressor to `source`, and audit it on `target`."
    sides = [build_samples(X, y, domains.assign(outcome=y)) for X, y, domains in (source, target)]
    fitted = TransferRegressor().fit(sides[0].X, source.y, sides[0].domains)
    level = compute_outcome_score(target.y, target.y, target.domains).level
    return audit_regressor(fitted, *map(SamplesWithRuns, sides), level, permutations, noise_draws=5)


def measure_error_rates(level: str, target_signal: float) -> dict[str, Any]:
    "Audit studies whose source is noise, and return each check's rate of p ≤ 0.05 and the intervals' coverage."
    design = {"level": level, "feature_count": 16, "subject_count": 10, "session_count": 3, "sample_count": 3}
    rows = []
    for seed in range(0, 2 * STUDY_COUNT, 2):
        source = simulate_outcomes(seed, signal=0, **design)
        audit = audit_studies(source, simulate_outcomes(seed + 1, signal=target_signal, **design))
        assert audit.source_permutation
        rows.append(
            {
                "target permutations": audit.permutation.p <= 0.05,
                "source permutations": audit.source_permutation.p <= 0.05,
            }
        )
        rows[-1]["verdict"] = audit.verdict == "significant"
    return {"outcome varies by": level, "signal in the target": bool(target_signal), **pd.DataFrame(rows).mean()}


def measure_source_error_rate(study_count: int = 400) -> dict[str, float]:
    "Return the source permutations' rate of p ≤ 0.05 in further studies with a signal in the target alone."
    design: dict[str, Any] = {"feature_count": 16, "subject_count": 10, "session_count": 3, "sample_count": 3}
    p_values, fitted = [], None
    for seed in range(2 * STUDY_COUNT, 2 * (STUDY_COUNT + study_count), 2):
        studies = simulate_outcomes(seed, signal=0, **design), simulate_outcomes(seed + 1, signal=1, **design)
        source, target = (build_samples(X, y, domains.assign(outcome=y)) for X, y, domains in studies)
        fitted = fitted or TransferRegressor().fit(source.X, studies[0].y, source.domains)  # only its alignment is used
        units = build_permutation_design(target, np.ones(len(target.X), bool))
        p_values.append(permute_source_outcomes(fitted, source, target, units, "within").p)
    return {"studies": study_count, "rate": float(np.mean(np.array(p_values) <= 0.05))}


def main() -> None:
    directory = Path(os.environ["BRAINTL_DATA"])
    conditions = [("sample", 0), ("session", 0), ("subject", 0), ("sample", 1)]
    results = {
        "machine": f"{platform.machine()}, one thread, Python {platform.python_version()}",
        "tasks": {path.stem: score_task(path) for path in sorted(directory.glob("outcomes/*.npz"))},
        "voxels": measure_voxels(directory / "pain-trials/trials.tsv"),
        "wide": [measure_wide_fit(count) for count in (10_000, 40_000)],
        "simulated_studies": STUDY_COUNT,
        "error_rates": [measure_error_rates(*condition) for condition in conditions],
        "source_permutations": measure_source_error_rate(),
    }
    RESULTS_PATH.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
