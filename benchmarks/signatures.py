"""The responses and CPU time of a published pain signature on single trials, beside nilearn.

    BRAINTL_DATA=DIRECTORY python benchmarks/signatures.py

It writes results/signatures.json, in under a minute on one core.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn.image import resample_to_img
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from braintl.atlas.images import open_image
from braintl.atlas.weight_maps import load_weight_map, resample_weight_map
from braintl.data.load import load
from braintl.utilities.parallel import ExecutionOptions
from braintl.workflows import predict


def main() -> None:
    data = Path(os.environ["BRAINTL_DATA"])
    path, trials = data / "signatures/pdm.nii.gz", data / "pain-trials/trials.tsv"
    table = pd.read_csv(trials, sep="\t")
    images = [trials.parent / name for name in table["path"].unique()]

    def read_responses(directory: Path) -> NDArray:
        weight_map = resample_weight_map(load_weight_map(path), open_image(images[0]))
        samples = load(trials, weight_map.atlas, execution=ExecutionOptions(jobs=1, cache=directory))
        return weight_map.compute_responses(samples.X.to_numpy())

    def run_command(directory: Path) -> NDArray:
        predict(path, trials, directory / "out", positive="heat", execution=ExecutionOptions(1, directory / "cache"))
        return pd.read_csv(directory / "out/predictions.tsv", sep="\t")["response"].to_numpy()

    def resample_images(directory: Path) -> NDArray:
        weights = nib.load(path).get_fdata()
        resampled = (resample_to_img(image, path, "linear").get_fdata() for image in images)
        return np.concatenate([np.tensordot(weights, values, 3) for values in resampled])

    def resample_map(directory: Path) -> NDArray:
        weights = resample_to_img(path, images[0]).get_fdata()
        return np.concatenate([np.tensordot(weights, nib.load(image).get_fdata(), 3) for image in images])

    methods = {
        "braintl, responses": read_responses,
        "braintl predict, with audit and report": run_command,
        "nilearn, images resampled to the map": resample_images,
        "nilearn, map resampled to the images": resample_map,
    }
    rows, reference = [], None
    for name, method in methods.items():
        with tempfile.TemporaryDirectory() as directory:
            start = time.process_time()
            responses = method(Path(directory))
            row = {"method": name, "cpu_seconds": time.process_time() - start}
        reference = responses if reference is None else reference
        row |= {"auc": roc_auc_score(table["label"] == "heat", responses), "mean_response": responses.mean()}
        rows.append(row | {"correlation_with_braintl": np.corrcoef(responses, reference)[0, 1]})
    (Path(__file__).parent / "results/signatures.json").write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
