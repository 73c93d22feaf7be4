"""Time `run_grid` beside a plain loop of fit and predict on the same cores, and check that their scores are equal.

    python benchmarks/compare.py [--jobs N] [--repeats N]

Both run the default methods on simulated studies. The loop is parallel too, and fits a method without k only once.
Writes results/compare.json.
"""

import argparse
import json
import os
import platform
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed, parallel_config
from sklearn.metrics import balanced_accuracy_score

from braintl.comparison.grid import ComparisonGrid, run_grid
from braintl.data.study import Samples
from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder
from braintl.utilities.parallel import ExecutionOptions, map_in_parallel

DESIGNS = {
    "2 studies of 12 subjects": (SimulationDesign(studies=2, subjects=12, regions=116), 1),
    "4 studies of 4 subjects": (SimulationDesign(studies=4, subjects=4, sessions=1, regions=116), 1 / 2),
}


def score_with_loop(samples: Samples, rows: pd.DataFrame) -> list[float]:
    table, scores = samples.table, []
    for row in rows.itertuples():
        is_source = table["dataset"].isin(row.sources.split(" + ")) & (
            table["dataset"] + "/" + table["subject"] != row.left_out
        )
        source, target = samples.take(is_source.to_numpy()), samples.take((table["dataset"] == row.target).to_numpy())
        decoder = TransferDecoder(row.method, 20 if pd.isna(row.k) else int(row.k))
        predicted = decoder.fit(source.X, source.table["label"], source.domains).predict(target.X, target.domains)
        scores.append(balanced_accuracy_score(target.table["label"], predicted))
    return scores


def warm_up(samples: Samples) -> None:
    "Start a worker and import the package, so that neither timing includes this."
    TransferDecoder("raw").fit(samples.X[:50], samples.table["label"][:50])


def measure_speed(design: SimulationDesign, grid: ComparisonGrid, jobs: int) -> dict[str, float]:
    samples = simulate_samples(design)
    map_in_parallel(warm_up, [samples] * 4 * jobs, ExecutionOptions(jobs), "", processes=True)
    start = time.perf_counter()
    scores = run_grid(samples, grid, ExecutionOptions(jobs)).scores
    grid_end = time.perf_counter()
    with parallel_config("loky", n_jobs=jobs, inner_max_num_threads=1):
        batches = Parallel()(
            delayed(score_with_loop)(samples, scores[row : row + 8]) for row in range(0, len(scores), 8)
        )
    grid_seconds, loop_seconds = grid_end - start, time.perf_counter() - grid_end
    difference = float(np.abs(np.concatenate(batches) - scores["balanced_accuracy"]).max())
    assert difference < 1e-12, f"The scores differ by {difference}."
    times = {
        "compare_s": round(grid_seconds, 1),
        "loop_s": round(loop_seconds, 1),
        "speed_up": round(loop_seconds / grid_seconds, 2),
    }
    return {"scores": len(scores), **times, "difference": difference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=8, help="for two studies; half as many for four")
    options, rows = parser.parse_args(), []
    for name, (design, repeat_fraction) in DESIGNS.items():
        grid = ComparisonGrid(repeats=max(1, round(repeat_fraction * options.repeats)))
        rows.append({"case": name, "repeats": grid.repeats, **measure_speed(design, grid, options.jobs)})
        print(rows[-1], flush=True)
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    result = {"setup": {"processor": processor[0], "cores": options.jobs}, "rows": rows}
    (Path(__file__).parent / "results/compare.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
