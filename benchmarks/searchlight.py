"""Time the searchlight beside nilearn's, and measure its error rate and power on simulated studies.

    BRAINTL_DATA=... python benchmarks/searchlight.py

Times are CPU times on one thread, for the 160 rejection maps in memory. nilearn's are extrapolated from a sample of
spheres. Writes results/searchlight.json.
"""

import json
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn.decoding import SearchLight
from scipy import ndimage
from scipy.signal import lfilter
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import PredefinedSplit
from threadpoolctl import threadpool_limits

from braintl.atlas.features import make_mask_atlas
from braintl.audit.searchlight import (
    ALPHA,
    SearchlightOptions,
    align_voxels,
    assign_folds,
    cross_validate_spheres,
    transfer_spheres,
)
from braintl.data.load import load
from braintl.data.study import Samples, combine
from braintl.evaluation.searchlight import Spheres, compute_sphere_offsets
from braintl.utilities.parallel import ExecutionOptions

EXECUTION = ExecutionOptions(jobs=1)
NILEARN_SPHERE_COUNTS = 20, 320  # the difference separates the time per sphere from the fixed time
SHAPE, STUDY_COUNT = (8, 8, 4), 200
BLOB = np.pad(np.ones((2, 2, 2), dtype=bool), [(1, 5), (1, 5), (1, 1)])


def measure_cpu_time(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def measure_speed(directory: Path) -> dict[str, Any]:
    images = [nib.load(path) for path in sorted(directory.glob("maps/*.nii.gz"))]
    is_inside = np.all([np.nan_to_num(image.get_fdata(caching="unchanged")) != 0 for image in images], axis=0)
    mask_image = nib.Nifti1Image(is_inside.astype(np.uint8), images[0].affine)
    mask = make_mask_atlas(mask_image)
    samples = combine([load(directory / f"{side}.tsv", mask=mask) for side in ("source", "target")])
    spheres = Spheres(mask.regions.astype(int) - 1, compute_sphere_offsets(mask.affine, 8))
    seconds, result = measure_cpu_time(
        cross_validate_spheres, samples, spheres, SearchlightOptions(permutations=0), EXECUTION
    )
    rows = [{"what": "braintl", "seconds": round(seconds, 1)}]

    aligned, split = (
        mask.to_image(align_voxels(samples, "session").T),
        PredefinedSplit(assign_folds(samples.table, 5)[0]),
    )
    order = np.random.default_rng(0).permutation(len(mask.names))
    for name, estimator in [("its default SVM", "svc"), ("the same ridge", RidgeClassifier(len(spheres.offsets)))]:
        times = []
        for count in NILEARN_SPHERE_COUNTS:
            peer = SearchLight(mask_image, mask.to_image(order < count), 8, estimator, cv=split)
            times.append(measure_cpu_time(peer.fit, aligned, samples.table["label"].to_numpy())[0])
        peer_seconds = np.polyval(np.polyfit(NILEARN_SPHERE_COUNTS, times, 1), len(order))
        rows.append(
            {"what": f"nilearn, {name}", "seconds": round(peer_seconds), "ratio": round(peer_seconds / seconds)}
        )
    difference = np.abs(peer.masked_scores_ - result.scores[order < count]).max()

    seconds, result = measure_cpu_time(cross_validate_spheres, samples, spheres, SearchlightOptions(), EXECUTION)
    rows.append({"what": "braintl, with 1,000 permutations", "seconds": round(seconds, 1)})
    summary = {"spheres": len(order), "significant_spheres": int((result.p <= ALPHA).sum())}
    return summary | {"nilearn_spheres": count, "max_difference": round(difference, 9), "rows": rows}


def simulate_study(rng: np.random.Generator, design: str, effect: float = 0) -> Samples:
    "Return spatially smooth noise of unit variance with session offsets. The classes differ by `effect` in `BLOB`."
    session_count, sample_count = {"blocks": (4, 40), "groups": (24, 2)}.get(design, (16, 4))
    sessions = np.repeat(np.arange(session_count), sample_count)
    noise = rng.normal(size=(session_count, sample_count, *SHAPE))
    noise = ndimage.gaussian_filter(noise, 0.7, mode="wrap", axes=(2, 3, 4))
    table = pd.DataFrame({"dataset": "simulated", "subject": sessions, "session": sessions, "person": sessions})
    labels = sessions % 2 if design == "groups" else np.arange(len(sessions)) % 2
    if design == "blocks":  # one subject, whose runs have autocorrelated volumes and share an order of eight blocks
        noise = lfilter([1], [1, -0.7], noise, axis=1)
        labels = np.tile(np.repeat(rng.permutation(8) % 2, 5), session_count)
        table = table.assign(subject=0, person=0, onset=2.0 * np.tile(np.arange(sample_count), session_count))
    if design == "outcome":
        table = table.assign(outcome=(labels := rng.normal(size=len(sessions)) / 2))
    X = (noise / noise.std() + rng.normal(size=(session_count, 1, *SHAPE))).reshape(len(sessions), -1)
    return Samples(pd.DataFrame(X + effect * np.outer(labels, BLOB)), table.assign(label=labels))


def measure_detection(name: str, design: str, effect: float = 0, target_effect: float | None = None) -> dict[str, Any]:
    "Return the shares of studies with a significant sphere that has no signal, and with one centred in the blob."
    spheres = Spheres(np.arange(BLOB.size).reshape(SHAPE), compute_sphere_offsets(np.diag([4.0, 4, 4, 1]), 4))
    has_signal = ndimage.binary_dilation(BLOB).ravel() & bool(effect)
    rng, detections = np.random.default_rng(0), []
    for seed in range(STUDY_COUNT):
        samples = simulate_study(rng, design, effect)
        options = SearchlightOptions(permutations=39, seed=seed)
        if target_effect is None:
            result = cross_validate_spheres(samples, spheres, options, EXECUTION)
        else:
            result = transfer_spheres(samples, simulate_study(rng, design, target_effect), spheres, options, EXECUTION)
        detections.append([(result.p[selected] <= ALPHA).any() for selected in (~has_signal, BLOB.ravel())])
    error_rate, power = np.mean(detections, axis=0).tolist()
    return {"what": name, "error_rate": error_rate, "power": power if effect else None}


def main() -> None:
    with threadpool_limits(1):
        speed = measure_speed(Path(os.environ["BRAINTL_DATA"], "rejection"))
        simulations = [
            measure_detection("noise: 16 subjects with 4 maps", "maps"),
            measure_detection("noise: two groups of 12 subjects", "groups"),
            measure_detection("noise: one subject, autocorrelated blocks", "blocks"),
            measure_detection("noise: an outcome", "outcome"),
            measure_detection("transfer: a blob in the target only", "maps", 0, 2),
            measure_detection("a blob, d = 1", "maps", 1),
            measure_detection("transfer: a blob in both, d = 1", "maps", 1, 1),
        ]
    results = {"machine": platform.machine(), "load_average": round(os.getloadavg()[1], 1), "speed": speed}
    text = json.dumps(results | {"simulated_studies": STUDY_COUNT, "simulations": simulations}, indent=1)
    print(text)
    Path(__file__).with_name("results").joinpath("searchlight.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
