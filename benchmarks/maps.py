"""The error rate, power and CPU time of thresholded maps, beside nilearn's permuted_ols.

    BRAINTL_DATA=DIRECTORY python benchmarks/maps.py

It writes results/maps.json, in about two minutes on one core.
"""

import json
import os
import time
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn.mass_univariate import permuted_ols
from numpy.typing import NDArray
from scipy import ndimage, stats

from braintl.data.hierarchy import Groups
from braintl.evaluation.map_inference import ContrastDesign, bootstrap_maps

DESIGNS = ("paired", "trials", "three classes", "two groups", "outcome")
SUBJECT_COUNTS = (8, 12, 20)


def simulate_design(
    name: str, subject_count: int, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[NDArray, NDArray, pd.DataFrame]:
    "Return smooth noise (n_samples, n_voxels), the targets and the domains. Subjects differ in noise and in effects."
    counts = {"paired": 2, "two groups": 1}.get(name) or rng.integers(6, 16, subject_count)
    subjects = np.repeat(np.arange(subject_count), counts)
    index = np.arange(len(subjects))
    Y = {"three classes": np.eye(3)[index % 3], "outcome": rng.normal(size=(len(index), 1))}.get(name)
    Y = 1.0 * (index % 2)[:, None] if Y is None else Y

    def draw_noise(count: int) -> NDArray:
        return ndimage.gaussian_filter(rng.normal(size=(count, *shape)), 0.8, axes=(1, 2, 3)).reshape(count, -1)

    X = draw_noise(len(Y)) * rng.lognormal(0, 0.3, subject_count)[subjects, None]
    X += draw_noise(subject_count)[subjects] + 0.5 * (Y - Y.mean())[:, :1] * draw_noise(subject_count)[subjects]
    return X, Y, pd.DataFrame({"subject": subjects})


def compute_p_values(X: NDArray, Y: NDArray, domains: pd.DataFrame, bootstraps: int, seed: int) -> dict[str, NDArray]:
    "Return each test's corrected p-values. For pairs of maps, they include the naive bootstrap's."
    design = ContrastDesign.fit(Y, Groups.from_domains(domains))
    tests = zip(("patterns", "weights"), bootstrap_maps(X, design, bootstraps, seed=seed), strict=True)
    p = {f"{name}_{key}": getattr(test, f"p_{key}") for name, test in tests for key in ("fwe", "fdr")}
    if len(X) == 2 * (count := design.unit_count):
        differences = X[Y[:, 0] > 0] - X[Y[:, 0] == 0]
        resampled = np.random.default_rng(seed).multinomial(count, [1 / count] * count, 200) @ differences
        z = differences.sum(axis=0) / resampled.std(axis=0)
        p["naive_fdr"] = stats.false_discovery_control(2 * stats.norm.sf(np.abs(z)))[None]
    return p


def measure_error_rates(
    name: str, subject_count: int, study_count: int, shape: tuple[int, ...], bootstraps: int
) -> dict[str, float]:
    "Return the share of null studies with any significant voxel, for each test."
    rng, errors = np.random.default_rng(subject_count), []
    for seed in range(study_count):
        p_values = compute_p_values(*simulate_design(name, subject_count, shape, rng), bootstraps, seed)
        errors.append({test: p.min() <= 0.05 for test, p in p_values.items()})
    return pd.DataFrame(errors).mean().to_dict()


def measure_real_noise(pairs: NDArray, subject_count: int, study_count: int) -> list[dict[str, object]]:
    "Return error rates on real `pairs` (n_subjects, 2, n_voxels) in random order, and a planted effect's recovery."
    rng, errors, recovered = np.random.default_rng(subject_count), [], []
    Y, domains = np.tile([[0.0], [1]], (subject_count, 1)), pd.DataFrame({"subject": np.arange(2 * subject_count) // 2})
    is_planted = np.arange(pairs.shape[2]) // (pairs.shape[2] // 20) == 10
    effect = 1.5 * is_planted * np.sqrt(np.mean(np.diff(pairs, axis=1) ** 2, axis=(0, 1)))
    for seed in range(study_count):
        subjects, order = rng.permutation(len(pairs))[:subject_count, None], rng.integers(2, size=(subject_count, 1))
        X = pairs[subjects, order ^ [0, 1]].reshape(len(Y), -1)
        errors.append({test: p.min() <= 0.05 for test, p in compute_p_values(X, Y, domains, 1000, seed).items()})
        if seed % 10 == 0:
            for test, p in compute_p_values(X + Y * effect, Y, domains, 1000, seed).items():
                is_significant = p[0] <= 0.05
                false_share = is_significant[~is_planted].sum() / max(is_significant.sum(), 1)
                recovered.append((test, is_significant[is_planted].mean(), false_share))
    recovery = pd.DataFrame(recovered, columns=["test", "sensitivity", "false_share"]).groupby("test").mean()
    rates = {"error_rate": pd.DataFrame(errors).mean(), **recovery}
    return [{"subjects": subject_count, "measure": measure, **values} for measure, values in rates.items()]


def measure_speed(pairs: NDArray) -> dict[str, object]:
    "Return CPU seconds beside nilearn on the real `pairs`, and for simulated studies of 2,000 samples."
    X, count = pairs.reshape(2 * len(pairs), -1), len(pairs)
    groups = Groups.from_domains(pd.DataFrame({"subject": np.arange(2 * count) // 2}))
    start = time.process_time()
    patterns, _ = bootstrap_maps(X, ContrastDesign.fit(np.tile([[0.0], [1]], (count, 1)), groups))
    middle = time.process_time()
    peer = permuted_ols(np.ones((count, 1)), pairs[:, 1] - pairs[:, 0], n_perm=1000, random_state=0)
    result = {"voxels": X.shape[1], "braintl_seconds": middle - start, "nilearn_seconds": time.process_time() - middle}
    result["largest_t_difference"] = float(np.abs(peer["t"] - patterns.t).max())
    result["significant"] = {"braintl": int((patterns.p_fwe <= 0.05).sum())}
    result["significant"]["nilearn"] = int((peer["logp_max_t"] >= -np.log10(0.05)).sum())
    groups = Groups.from_domains(pd.DataFrame({"subject": np.arange(2000) // 20}))
    design, result["scaling"] = ContrastDesign.fit(np.tile([[0.0], [1]], (1000, 1)), groups), []
    for voxel_count in (57_500, 230_000):
        X = np.random.default_rng(0).random((2000, voxel_count), np.float32)
        tracemalloc.start()
        start = time.process_time()
        bootstrap_maps(X, design)
        seconds, megabytes = time.process_time() - start, tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        result["scaling"].append({"voxels": voxel_count, "seconds": seconds, "extra_megabytes": megabytes})
    return result


def main() -> None:
    paths = sorted(Path(os.environ["BRAINTL_DATA"], "rejection/maps").glob("*_heat.nii.gz"))
    pairs = [
        [nib.load(str(path).replace("_heat", name)).get_fdata() for name in ("_warmth", "_heat")] for path in paths
    ]
    pairs = np.array(pairs)[:, :, np.all(pairs, axis=(0, 1))]
    results = {"study_count": 200, "speed": measure_speed(pairs)}
    results["simulated"] = [
        {"design": name, "subjects": count, **measure_error_rates(name, count, 200, (8, 8, 8), 500)}
        for name in DESIGNS
        for count in SUBJECT_COUNTS
    ]
    results["real"] = [row for count in SUBJECT_COUNTS for row in measure_real_noise(pairs[..., ::10], count, 200)]
    (Path(__file__).parent / "results/maps.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
