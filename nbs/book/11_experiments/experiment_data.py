"""Data for the experiment notebooks in this directory. 01_experiment_data.ipynb describes and checks it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from braintl.audit.checks import build_samples
from braintl.data.events import read_events
from braintl.data.load import load
from braintl.data.sampling import compute_event_responses
from braintl.data.study import Run, Samples, combine
from braintl.datasets.downloads import fetch_stop_signal
from braintl.datasets.simulation import CLASSES, SimulationDesign, simulate_runs, simulate_samples

THESIS_TASKS = {
    "Word": ("ds000007", "stopword"),
    "Manual": ("ds000007", "stopmanual"),
    "Vocal": ("ds000007", "stopvocal"),
    "Signal": ("ds000008", "conditionalstopsignal"),
}
REPETITION_TIME = 2.0  # seconds, in all four OpenNeuro studies
MEAN_RESPONSE_GAIN = 5  # as in the simulator


def get_real_data_directory() -> Path | None:
    "Return `BRAINTL_DATA` as a path. If it is unset, print that the experiment is skipped and return None."
    if directory := os.environ.get("BRAINTL_DATA"):
        return Path(directory)
    print("Skipped: set BRAINTL_DATA to the directory of real data.")
    return None


def describe_data_origin(samples: Samples) -> str:
    "Return a caption that names the datasets of `samples` and says whether they are simulated."
    return f"{'Simulated' if samples.simulated else 'Real'} data: {', '.join(samples.table['dataset'].unique())}"


def _simulate_two_class_studies(study_count: int) -> Samples:
    samples = simulate_samples(SimulationDesign(study_count, subjects=6, sessions=1, trials=24))
    labels = samples.table["label"]
    return replace(samples, table=samples.table.assign(label=labels.where(labels.isin(CLASSES[:2]))))


def load_stop_signal_studies() -> Samples:
    "Return successful and failed stops in four studies, or simulated samples if `BRAINTL_DATA` is unset."
    if not (directory := os.environ.get("BRAINTL_DATA")):
        return _simulate_two_class_studies(4)
    with tempfile.TemporaryDirectory() as cache_directory:
        # A populated cache prevents the download.
        shutil.copytree(Path(directory, "stop-signal-originals"), Path(cache_directory, "stop-signal"))
        table = fetch_stop_signal(Path(cache_directory))
    labels = table["label"].where(table["label"] != "go")
    return build_samples(table.filter(like="component"), labels, table[["dataset", "subject", "session"]])


def load_pain_studies() -> Samples:
    "Return heat and rating trials in two groups of subjects, or simulated samples if `BRAINTL_DATA` is unset."
    if not (directory := os.environ.get("BRAINTL_DATA")):
        return _simulate_two_class_studies(2)
    samples = combine([load(Path(directory, "pain", group)) for group in ("odd", "even")])
    return replace(samples, table=samples.table.assign(dataset="pain-" + samples.table["dataset"]))


def read_public_events(data_directory: Path, tasks: dict[str, tuple[str, str]]) -> pd.DataFrame:
    """Return events with the columns dataset, subject, session, onset, duration and label.

    `tasks` maps each dataset name to its OpenNeuro accession number and BIDS task.
    """
    tables = [
        read_events(path).assign(dataset=name, subject=path.parts[-3], session=path.stem.split("_")[-2])
        for name, (study, task) in tasks.items()
        for path in sorted((data_directory / "bids-metadata" / study).glob(f"sub-*/func/*_task-{task}_*events.tsv"))
    ]
    return pd.concat(tables, ignore_index=True)


def simulate_runs_for_events(
    events: pd.DataFrame, signal: float = 1.0, region_count: int = 116
) -> Iterator[tuple[str, str, str, Run]]:
    """Yield (dataset, subject, session, run) with simulated signals for each session of `events`.

    `events` has at most four labels, and sessions of at most seven minutes. `signal` scales the class patterns.
    """
    rng, classes = np.random.default_rng(0), pd.Index(sorted(events["label"].dropna().unique()))
    patterns = SimulationDesign(regions=region_count, signal=signal).patterns
    for seed, (dataset, dataset_events) in enumerate(events.groupby("dataset", sort=False)):
        session_counts = dataset_events.groupby("subject")["session"].nunique()
        noise_design = SimulationDesign(
            1, len(session_counts), session_counts.max(), 64, region_count, signal=0, seed=seed
        )
        noise_runs = simulate_runs(noise_design)
        for subject, subject_events in dataset_events.groupby("subject"):
            subject_patterns = patterns + 0.35 * patterns.std() * rng.normal(size=patterns.shape)
            session_noise = [next(noise_runs)[3].signals for _ in range(session_counts.max())]
            for (session, run_events), noise in zip(subject_events.groupby("session"), session_noise, strict=False):
                times = np.arange(0, run_events["onset"].max() + 10, REPETITION_TIME)
                trials = run_events.dropna(subset="label")
                responses = compute_event_responses(times, trials["onset"].to_numpy(), trials["duration"].to_numpy())
                activation = MEAN_RESPONSE_GAIN * responses @ subject_patterns[classes.get_indexer(trials["label"])]
                run = Run(
                    noise[: len(times)] + activation, times, REPETITION_TIME, run_events[["onset", "duration", "label"]]
                )
                yield dataset, subject, session, run
