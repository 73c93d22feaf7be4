"""Time each comparison method beside its reference implementation, on simulated data: CPU time on one thread.

    python benchmarks/methods.py [--repeats N] [--out FILE]

Prints a table and writes results/methods.json beside this script.
"""

import argparse
import json
import platform
import re
import time
import tracemalloc
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from brainiak.funcalign.srm import DetSRM
from cca_zoo.linear import GCCA
from kalelinear.estimator import CoIRLS, CoIRSVM
from kalelinear.transformer import MIDA
from sklearn.metrics.pairwise import rbf_kernel
from threadpoolctl import threadpool_limits
from torch import nn
from torch.distributions import Normal, kl_divergence

from braintl.baselines.mddl import find_correlated_pairs, fit_dictionary
from braintl.baselines.mida import encode_one_hot, solve_mida
from braintl.baselines.sider import solve_sider
from braintl.baselines.srm import fit_shared_response
from braintl.baselines.sstl import compute_projector_factors, fit_common_space
from braintl.baselines.timelines import Timeline, compute_polar_factor
from braintl.baselines.vae import train_vae
from braintl.decoder import TransferDecoder

COMPONENT_COUNT, REGION_COUNT = 20, 116
type Job = Callable[[], Any]
type Case = tuple[str, str, str, Job, Job | None]  # method, size, reference name, braintl job, reference job


def simulate_studies(sample_count: int, class_count: int = 4) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    "Return X, y and domains of four datasets, with 100 samples for each subject."
    rng, row_indices = np.random.default_rng(0), np.arange(sample_count)
    y, subject = row_indices % class_count, row_indices // 100
    X = rng.normal(size=(sample_count, REGION_COUNT)) + 0.2 * rng.normal(size=(class_count, REGION_COUNT))[y]
    X += 0.3 * rng.normal(size=(sample_count // 100, REGION_COUNT))[subject]
    return X, y, pd.DataFrame({"dataset": 4 * row_indices // sample_count, "subject": subject, "session": 1})


def simulate_time_locked_data(subject_count: int, time_point_count: int, region_count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    maps = rng.normal(size=(COMPONENT_COUNT, region_count)) + 0.5 * rng.normal(
        size=(subject_count, COMPONENT_COUNT, region_count)
    )
    data = rng.normal(size=(time_point_count, COMPONENT_COUNT)) @ maps + 3 * rng.normal(
        size=(subject_count, time_point_count, region_count)
    )
    return data - data.mean(axis=1, keepdims=True)


def train_reference_vae(X: np.ndarray, epochs: int) -> None:
    "Train the architecture of `train_vae` with torch's standard modules and data loader."
    encoder = nn.Sequential(nn.Linear(REGION_COUNT, 128), nn.ReLU(), nn.Linear(128, 2 * COMPONENT_COUNT))
    decoder = nn.Sequential(nn.Linear(COMPONENT_COUNT, 128), nn.ReLU(), nn.Linear(128, REGION_COUNT))
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)
    loader = torch.utils.data.DataLoader(torch.tensor(X, dtype=torch.float32), 128, shuffle=True)
    for _ in range(epochs):
        for x in loader:
            mean, log_variance = encoder(x).chunk(2, dim=1)
            q = Normal(mean, (log_variance / 2).exp())
            loss = ((x - decoder(q.rsample())) ** 2).sum(dim=1) + kl_divergence(q, Normal(0.0, 1.0)).sum(dim=1)
            optimiser.zero_grad()
            loss.mean().backward()
            optimiser.step()


def generate_kernel_cases(kernel: str) -> Iterator[Case]:
    def apply_coefficients(X: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        return (X if kernel == "linear" else rbf_kernel(X)) @ coefficients

    def build_problem(sample_count: int, class_count: int) -> tuple[Any, ...]:
        X, y, domains = simulate_studies(sample_count, class_count)
        return (
            X,
            np.where(domains.dataset < 3, y, -1),
            encode_one_hot(domains.dataset.to_numpy(), domains.subject.to_numpy()),
        )

    X, y, D = build_problem(2000, 4)
    yield (
        f"mida, {kernel}",
        "2,000 samples",
        "kalelinear MIDA",
        lambda: apply_coefficients(X, solve_mida(X, encode_one_hot(y + 1), D, COMPONENT_COUNT, kernel)),
        lambda: MIDA(COMPONENT_COUNT, kernel=kernel).fit_transform(X, y, covariates=D.toarray()),
    )
    yield (
        f"sider, {kernel}",
        "2,000 samples",
        "kalelinear CoIRLS",
        lambda: apply_coefficients(X, solve_sider(X, y, D, 1, 1, kernel)),
        lambda: CoIRLS(kernel=kernel).fit(X, y[y >= 0], D.toarray()).decision_function(X),
    )
    X, y, D = build_problem(1200, 2)
    yield (
        f"sider, {kernel}, hinge",
        "1,200 samples",
        "kalelinear CoIRSVM",
        lambda: apply_coefficients(X, solve_sider(X, y, D, 900, 900, kernel, "hinge")),
        lambda: CoIRSVM(kernel=kernel).fit(X, y[y >= 0], D.toarray()).decision_function(X),
    )


def generate_time_locked_cases(subject_count: int, time_point_count: int, region_count: int) -> Iterator[Case]:
    data, is_observed = (
        simulate_time_locked_data(subject_count, time_point_count, region_count),
        np.ones((subject_count, time_point_count), dtype=bool),
    )
    size = f"{subject_count} × {time_point_count} moments × {region_count:,} regions"
    yield (
        "srm and mdms, 30 iterations",
        size,
        "BrainIAK DetSRM",
        lambda: compute_polar_factor(
            data.mT @ fit_shared_response(data, is_observed, COMPONENT_COUNT, iterations=30, tolerance=0)
        ),
        lambda: DetSRM(n_iter=30, features=COMPONENT_COUNT).fit([X.T for X in data]),
    )
    if time_point_count > 2 * region_count:  # otherwise we truncate the projectors, and solve a different problem
        yield (
            "sstl",
            size,
            "cca-zoo GCCA",
            lambda: fit_common_space(compute_projector_factors(data), COMPONENT_COUNT),
            lambda: (
                GCCA(COMPONENT_COUNT, shrinkage=1e-4 / (1e-4 + time_point_count - 1))
                .fit(list(data))
                .transform(list(data))
            ),
        )
        timeline = Timeline(is_observed.astype(int), data / data.std())
        yield (
            "mddl",
            size,
            "",
            lambda: fit_dictionary([timeline], COMPONENT_COUNT, find_correlated_pairs(np.vstack(timeline.data)), 0.02),
            None,
        )


def generate_cases() -> Iterator[Case]:
    yield from generate_kernel_cases("linear")
    yield from generate_kernel_cases("rbf")
    yield from generate_time_locked_cases(20, 300, REGION_COUNT)
    yield from generate_time_locked_cases(20, 150, 5000)
    X = simulate_studies(2000)[0]
    braintl_job = lambda: train_vae(X, X[:, :0], COMPONENT_COUNT, 1.0, 20, 0)  # noqa: E731
    yield (
        "beta-vae, 20 epochs",
        "2,000 samples",
        "torch.nn and torch.distributions",
        braintl_job,
        lambda: train_reference_vae(X, 20),
    )


def measure_cpu_seconds(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def time_cases(repeats: int) -> Iterator[dict[str, Any]]:
    "Yield the minimum CPU time of both implementations of each case, over `repeats` alternating runs."
    for method, size, reference, braintl_job, reference_job in generate_cases():
        best_seconds = np.min(
            [[measure_cpu_seconds(job) for job in (braintl_job, reference_job) if job] for _ in range(repeats)], axis=0
        ).round(4)
        row = {"method": method, "size": size, "braintl_s": best_seconds[0]}
        yield row | ({"reference": reference, "reference_s": best_seconds[1]} if reference_job else {})


def time_large_decoders(sample_count: int = 50_000) -> Iterator[dict[str, Any]]:
    "Yield the CPU time and peak memory of `fit` and `score` on `sample_count` samples."
    X, y, domains = simulate_studies(sample_count)
    is_source = (domains.dataset < 3).to_numpy()
    for decoder in (
        TransferDecoder("mida", classifier="lda"),
        TransferDecoder("sider"),
        TransferDecoder("sider", loss="hinge"),
    ):
        tracemalloc.start()
        start = time.process_time()
        accuracy = decoder.fit(X[is_source], y[is_source], domains[is_source]).score(
            X[~is_source], y[~is_source], domains=domains[~is_source]
        )
        elapsed_seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        measurements = {
            "seconds": round(elapsed_seconds, 2),
            "peak_mb": round(peak_bytes / 1e6),
            "accuracy": round(accuracy, 3),
        }
        yield {"decoder": repr(decoder), "samples": sample_count, "regions": REGION_COUNT, **measurements}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="number of runs; the minimum time is reported")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/methods.json")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        rows, large_rows = list(time_cases(options.repeats)), list(time_large_decoders())
    table = pd.DataFrame(rows).eval("speed_up = reference_s / braintl_s")
    print(table.to_string(index=False, na_rep="", float_format="{:.3g}".format), pd.DataFrame(large_rows), sep="\n")
    cpuinfo_path = Path("/proc/cpuinfo")
    processor = re.findall(r"model name\s*: (.*)", cpuinfo_path.read_text() if cpuinfo_path.exists() else "") or [
        platform.machine()
    ]
    setup = {"processor": processor[0], "threads": 1, "repeats": options.repeats}
    setup |= {name: version(name) for name in ("kalelinear", "brainiak", "cca-zoo", "torch", "numpy", "scipy")}
    options.out.parent.mkdir(exist_ok=True)
    options.out.write_text(json.dumps({"setup": setup, "rows": rows, "at_scale": large_rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
