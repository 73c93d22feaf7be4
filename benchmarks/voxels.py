"""Voxel decoding beside nilearn, and the time and memory of `transfer` on simulated whole-brain maps.

    python benchmarks/voxels.py accuracy          # needs BRAINTL_DATA
    python benchmarks/voxels.py scale 57500 230000 [--samples 2000]

Each result replaces its entry in results/voxels.json. Times are CPU seconds, so set OMP_NUM_THREADS=1.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip
from nilearn.decoding import Decoder
from sklearn.metrics import balanced_accuracy_score

from braintl.data.load import load
from braintl.decoder import TransferDecoder

RESULTS_PATH = Path(__file__).parent / "results" / "voxels.json"
MNI_SHAPE, MNI_AFFINE = (91, 109, 91), nib.affines.from_matvec(np.diag([-2.0, 2, 2]), [90, -126, -72])
SUBJECT_COUNT, NOISE_RANK = 40, 20


def measure_accuracy(directory: Path) -> dict:
    "Train on the rejection maps of source.tsv, and score those of target.tsv, on the voxels that every map has."
    source, target = (pd.read_csv(directory / f"{name}.tsv", sep="\t") for name in ("source", "target"))
    source_paths, target_paths = ([str(directory / path) for path in table["path"]] for table in (source, target))
    is_inside = np.all([np.nan_to_num(nib.load(path).get_fdata()) for path in source_paths + target_paths], axis=0)
    mask = nib.Nifti1Image(is_inside.astype(np.uint8), nib.load(source_paths[0]).affine)

    def predict_with_braintl() -> np.ndarray:
        training, test = (load(directory / f"{name}.tsv", mask=mask) for name in ("source", "target"))
        return TransferDecoder().fit(training.X, source["label"], training.domains).predict(test.X, test.domains)

    def predict_with_nilearn(**parameters: object) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            return (
                Decoder(mask=mask, **parameters).fit(source_paths, source["label"].to_numpy(str)).predict(target_paths)
            )

    pipelines = {
        "braintl": predict_with_braintl,
        "nilearn default": predict_with_nilearn,
        "nilearn ridge": lambda: predict_with_nilearn(estimator="ridge_classifier", screening_percentile=100),
    }
    results: dict = {"voxels": int(is_inside.sum())}
    for name, predict in pipelines.items():
        start = time.process_time()
        accuracy = balanced_accuracy_score(target["label"], predict())
        results[name] = {"balanced_accuracy": round(accuracy, 3), "cpu_seconds": round(time.process_time() - start, 1)}
    return results


def write_simulated_maps(directory: Path, voxel_count: int, sample_count: int) -> None:
    "Write mask.nii.gz on the 2 mm MNI grid, one beta series for each subject, and source.tsv and target.tsv."
    rng, radii = np.random.default_rng(0), np.sum((np.indices(MNI_SHAPE).T / MNI_SHAPE - 0.5).T ** 2, axis=0)
    is_inside = radii.argsort(axis=None).argsort().reshape(MNI_SHAPE) < voxel_count
    nib.save(nib.Nifti1Image(is_inside.astype(np.uint8), MNI_AFFINE), directory / "mask.nii.gz")
    # This amplitude keeps the accuracy similar at every size.
    patterns = np.float32(0.3 / voxel_count**0.25) * rng.standard_normal((4, voxel_count), np.float32)
    components = np.float32(0.2) * rng.standard_normal((NOISE_RANK, voxel_count), np.float32)
    rows, trial_count = [], sample_count // SUBJECT_COUNT
    for subject in range(SUBJECT_COUNT):
        labels, noise = (
            rng.permutation(trial_count) % 4,
            rng.standard_normal((trial_count + 1, voxel_count), np.float32),
        )
        values = noise[1:] + noise[0] + rng.standard_normal((trial_count, NOISE_RANK), np.float32) @ components
        volumes = np.zeros((*MNI_SHAPE, trial_count), np.float32, order="F")
        volumes[is_inside] = (values + 2 * patterns[labels]).T
        with igzip.open(directory / f"sub-{subject}.nii.gz", "wb", compresslevel=1) as file:
            nib.Nifti1Image(volumes, MNI_AFFINE).to_stream(file)
        rows += [(f"sub-{subject}.nii.gz", volume, subject, "abcd"[label]) for volume, label in enumerate(labels)]
    table = pd.DataFrame(rows, columns=["path", "volume", "subject", "label"])
    for name, half in zip(("source", "target"), np.split(table.index, 2), strict=True):
        table.loc[half].to_csv(directory / f"{name}.tsv", sep="\t", index=False)


def measure_transfer(voxel_count: int, sample_count: int) -> dict:
    "Run the `transfer` command, with its audit and report, in a process of its own."
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_simulated_maps(directory, voxel_count, sample_count)
        arguments = "transfer --source source.tsv --target target.tsv --mask mask.nii.gz --out out --jobs 1 -q"
        command = [sys.executable, "-c", "from braintl.cli.main import main; main()", *arguments.split()]
        with subprocess.Popen(command, cwd=directory) as process:
            usage = os.wait4(process.pid, 0)[2]
        metrics = json.loads((directory / "out" / "metrics.json").read_text())
    return {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gigabytes": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "data_gigabytes": round(4 * voxel_count * sample_count / 1e9, 2),
        "balanced_accuracy": round(metrics["balanced_accuracy"], 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["accuracy", "scale"])
    parser.add_argument("voxel_counts", type=int, nargs="*", default=[230_000])
    parser.add_argument("--samples", type=int, default=2000)
    options = parser.parse_args()
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    if options.measurement == "accuracy":
        results["rejection maps"] = measure_accuracy(Path(os.environ["BRAINTL_DATA"], "rejection"))
    for count in options.voxel_counts if options.measurement == "scale" else ():
        results[f"simulated, {count} voxels, {options.samples} samples"] = measure_transfer(count, options.samples)
    thread_count = os.environ.get("OMP_NUM_THREADS", "all")
    results["machine"] = f"{platform.machine()}, Python {platform.python_version()}, {thread_count} thread(s)"
    RESULTS_PATH.write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))
