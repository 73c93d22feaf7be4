"""The audit's false positive rate and power, and the coverage of the 95% interval.

    BRAINTL_DATA=DIRECTORY python benchmarks/audit.py source-labels [--method auto]
    BRAINTL_DATA=DIRECTORY python benchmarks/audit.py simulated [--method auto]

source-labels decodes heat against rejection on real maps, with permuted and with true source labels. It writes
results/audit-source-labels-METHOD.json, in under three minutes on one core. simulated puts simulated signals on random
orders and on the real events of hcp-wm and pain. It writes results/audit-METHOD.json, in about ten minutes.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from braintl.audit.checks import build_pipeline, build_samples, run_pipeline
from braintl.audit.noise import SamplesWithRuns
from braintl.audit.permutation import run_permutation_test
from braintl.audit.verdict import run_audit
from braintl.data.load import find_study
from braintl.data.sampling import compute_event_responses
from braintl.data.study import Run
from braintl.decoder import TransferDecoder
from braintl.evaluation.metrics import compute_score

REGION_COUNT, RUN_COUNT, SOURCE_SUBJECT_COUNT = 32, 12, 10
type Schedule = list[tuple[str, str, Run]]  # subject, session, and a run that has only its timing
type Design = Callable[[int, np.random.Generator], Schedule]  # for site 0 or 1


def evaluate_study(
    decoder: TransferDecoder, source: SamplesWithRuns, target: SamplesWithRuns, seed: int, is_audited: bool = True
) -> dict[str, float]:
    "Return the score and its interval, and whether it passes each stage of the audit."
    predicted = run_pipeline(build_pipeline(decoder), source.samples, target.samples)
    score = compute_score(target.samples.table["label"], predicted, target.samples.domains)
    row = dict(zip(("low", "high"), score.interval or (), strict=True), accuracy=score.balanced_accuracy)
    if not is_audited:
        return row
    if run_permutation_test(target.with_events(), predicted, seed=seed).p > 0.05:  # the audit's first test fails
        return row | {"beats_shuffles": 0.0, "beats_shuffles_and_noise": 0.0, "significant": 0.0}
    audit = run_audit(decoder, source, target, seed=seed)
    if source_test := audit.source_permutation:
        row["refits"] = len(source_test.scores)
    row |= {"beats_shuffles": 1.0, "beats_shuffles_and_noise": float(source_test is not None)}
    return row | {"significant": float(audit.verdict == "significant")}


def measure_source_labels(decoder: TransferDecoder, data: Path, null_count: int, signal_count: int) -> Iterator[dict]:
    "Yield the rates over random splits of 40 subjects, with permuted and with true source labels."
    arrays = np.load(data / "tasks/rejection.npz")
    samples = build_samples(arrays["X"].astype(float), arrays["label"], pd.DataFrame({"subject": arrays["subject"]}))
    samples = samples.take(samples.table["label"].isin(["heat", "rejection"]).to_numpy())
    for condition, count in [("permuted", null_count), ("true", signal_count)]:
        rows = []
        for seed in range(count):
            rng, table = np.random.default_rng(seed), samples.table
            subjects = rng.choice(table["subject"].unique(), SOURCE_SUBJECT_COUNT, replace=False)
            is_source = table["subject"].isin(subjects).to_numpy()
            split = replace(samples, table=table.assign(dataset=np.where(is_source, "source", "target")))
            source, target = split.take(is_source), split.take(~is_source)
            if condition == "permuted":
                labels = source.table["label"].astype(object).groupby(source.table["subject"])
                source = replace(source, table=source.table.assign(label=labels.transform(rng.permutation)))
            rows.append(evaluate_study(decoder, SamplesWithRuns(source), SamplesWithRuns(target), seed))
        means = pd.DataFrame(rows).mean().filter(["accuracy", "beats_shuffles_and_noise", "significant", "refits"])
        yield {"source_labels": condition, "runs": count, **means.to_dict()}


def draw_random_schedule(site: int, rng: np.random.Generator) -> Schedule:
    runs = []
    for subject in range(8):
        onsets = np.cumsum(rng.uniform(6, 12, rng.integers(28, 37)))
        events = pd.DataFrame({"onset": onsets, "duration": 3.0, "label": rng.choice(list("abcd"), len(onsets))})
        runs.append((str(subject), "1", Run(pd.DataFrame(), np.arange(0, onsets[-1] + 20, 2.0), 2.0, events)))
    return runs


def load_design(*directories: Path) -> Design:
    "Return the events of the first `RUN_COUNT` runs of a real source and target."
    schedules = [
        [
            (scan.subject, scan.session, Run(pd.DataFrame(), times, scan.tr, scan.events))
            for scan in find_study(directory).manifest.scans[:RUN_COUNT]
            for times in [scan.start_time + scan.tr * np.arange(len(scan.volume_mask))]
        ]
        for directory in directories
    ]
    return lambda site, rng: schedules[site]


def simulate_study(schedule: Schedule, site: int, signal: float, rng: np.random.Generator) -> SamplesWithRuns:
    """Return new subjects from one of two fixed sites.

    Even without signal, every event evokes one common response, and every run starts with the same transient.
    """
    classes = sorted({label for *_, run in schedule for label in run.events["label"]})
    site_maps = np.random.default_rng(0).normal(size=(len(classes) + 7, REGION_COUNT))
    site_maps += 0.35 * np.random.default_rng(1 + site).normal(size=site_maps.shape)
    subjects = sorted({row[0] for row in schedule})
    subject_maps = {name: site_maps + 0.35 * rng.normal(size=site_maps.shape) for name in subjects}
    runs = []
    for subject, session, run in schedule:
        common, transient, networks, patterns = np.split(subject_maps[subject], [1, 2, 7])
        evoked = 0.3 * common + signal * patterns[pd.Index(classes).get_indexer(run.events["label"])]
        Y = compute_event_responses(run.times, *run.events[["onset", "duration"]].to_numpy().T) @ evoked
        innovations = 0.35 * rng.normal(size=(len(Y), 5)) @ networks + 0.6 * rng.normal(size=Y.shape)
        Y += lfilter([1], [1, -np.exp(-run.tr / 2)], innovations, axis=0)
        Y += 0.05 * rng.normal(size=Y.shape).cumsum(axis=0) + 0.5 * np.exp(-run.times[:, None] / 15) * transient
        Y = np.exp(0.2 * rng.normal(size=REGION_COUNT)) * Y + rng.normal(200, 5, REGION_COUNT)
        runs.append((f"site-{site}", subject, session, replace(run, signals=pd.DataFrame(Y).add_prefix("r"))))
    return SamplesWithRuns.from_runs(runs)


def measure_simulated(decoder: TransferDecoder, data: Path, null_count: int, signal_count: int) -> Iterator[dict]:
    "Yield the rates for each design, with and without signal. Coverage uses `null_count` studies in both."
    designs: dict[str, tuple[Design, float]] = {
        "random orders": (draw_random_schedule, 0.11),
        "hcp-wm": (load_design(data / "hcp-wm/LR", data / "hcp-wm/RL"), 0.15),
        "pain": (load_design(data / "pain/odd", data / "pain/even"), 0.08),
    }
    for name, (design, amplitude) in designs.items():
        for signal, audited_count in [(0, null_count), (amplitude, min(signal_count, null_count))]:
            rows = []
            for seed in range(null_count):
                rng = np.random.default_rng([seed, round(1000 * signal)])
                source, target = (simulate_study(design(site, rng), site, signal, rng) for site in (0, 1))
                rows.append(evaluate_study(decoder, source, target, seed, seed < audited_count))
            table = pd.DataFrame(rows)
            accuracy = table["accuracy"].mean()  # of this pipeline over new samples of people
            coverage = ((table["low"] <= accuracy) & (accuracy <= table["high"])).mean()
            row: dict[str, Any] = {"design": name, "signal": signal, "studies": null_count, "true_accuracy": accuracy}
            row |= {"covered": coverage, "audited": audited_count}
            yield row | table[["beats_shuffles", "significant"]].mean().to_dict()


def main() -> None:
    parts = {"source-labels": (measure_source_labels, "audit-source-labels"), "simulated": (measure_simulated, "audit")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--null-runs", type=int, default=200, help="audits for the false positive rate")
    parser.add_argument("--signal-runs", type=int, default=40, help="audits for the power")
    options, data, rows = parser.parse_args(), Path(os.environ["BRAINTL_DATA"]), []
    measure_rates, file_stem = parts[options.part]
    for row in measure_rates(TransferDecoder(options.method), data, options.null_runs, options.signal_runs):
        rows.append(row)
        print(row, flush=True)
    path = Path(__file__).parent / "results" / f"{file_stem}-{options.method}.json"
    path.write_text(pd.DataFrame(rows).to_json(orient="records", indent=1, double_precision=4) + "\n")


if __name__ == "__main__":
    main()
