"""Small simulated studies, in the layouts that the readers take."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import cifti2
from numpy.testing import assert_allclose

from braintl.data.sampling import Preprocessing, sample_run
from braintl.data.study import Run

REGIONS = ["insula", "cuneus", "vermis"]
LABELS = np.repeat([1, 2, 3], 16).reshape(3, 4, 4).astype("int16")
AFFINE = np.diag([8.0, 8, 8, 1])
EVENTS = pd.DataFrame({"onset": [10.0, 31, 55, 78, 96], "duration": 4.0, "trial_type": ["go", "stop"] * 2 + ["go"]})
MOTION = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
MNI = "space-MNI152NLin2009cAsym"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, sep="\t", index=False, na_rep="n/a")
    elif isinstance(content, dict):
        path.write_text(json.dumps(content))
    elif isinstance(content, str):
        path.write_text(content)
    else:
        nib.save(content, path)
    return path


def make_signals(seed, volume_count=60):
    """Return signals (volume_count, 3) in multiples of 1/8, which float32 represents exactly."""
    return pd.DataFrame(100 + np.random.default_rng(seed).integers(-80, 80, (volume_count, 3)) / 8, columns=REGIONS)


def make_bold(values, tr=2.0, upsample=False):
    """Return an image whose region means are `values`; `upsample` halves the voxel size."""
    voxels, affine = values.to_numpy("float32").T[LABELS - 1], AFFINE
    if upsample:
        voxels = voxels.repeat(2, 0).repeat(2, 1).repeat(2, 2)
        affine = AFFINE @ nib.affines.from_matvec(np.eye(3) / 2, [-0.25] * 3)
    image = nib.Nifti1Image(voxels, affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = tr
    return image


def write_atlas(directory):
    """Write an atlas whose name states MNI space."""
    write_file(directory / "space-MNI152_atlas.tsv", pd.DataFrame({"index": [1, 2, 3], "name": REGIONS}))
    return write_file(directory / "space-MNI152_atlas.nii.gz", nib.Nifti1Image(LABELS, AFFINE))


_VERTICES = cifti2.BrainModelAxis.from_surface(np.arange(48), 50, "CortexLeft")


def make_dtseries(values, tr=2.0):
    voxels = values.to_numpy("float32")[:, LABELS.ravel() - 1]
    return nib.Cifti2Image(voxels, (cifti2.SeriesAxis(0, tr, len(values)), _VERTICES))


def write_dlabel(directory):
    table = {code: (name, (0, 0, 0, 1)) for code, name in enumerate(["???", *REGIONS])}
    image = nib.Cifti2Image(LABELS.reshape(1, -1).astype("float32"), (cifti2.LabelAxis(["toy"], table), _VERTICES))
    return write_file(directory / "toy.dlabel.nii", image)


def make_motion(seed, volume_count=60):
    return pd.DataFrame(np.random.default_rng(seed).normal(0, 1e-4, (volume_count, 6)), columns=MOTION)


def compute_expected_features(
    values, events=EVENTS, tr=2.0, start_time=0.0, volume_mask=slice(None), confounds=None, **settings
):
    """Return the features of a run that is constructed without a reader."""
    times = start_time + tr * np.arange(len(values))
    events = events.rename(columns={"trial_type": "label"})
    regressors = None if confounds is None else np.asarray(confounds)[volume_mask]
    return sample_run(Run(values[volume_mask], times[volume_mask], tr, events, regressors), Preprocessing(**settings)).X


def assert_features_close(samples, expected):
    assert list(samples.X) == list(expected)
    assert_allclose(samples.X, expected, rtol=1e-9)


def assert_same_samples(actual, expected):
    pd.testing.assert_frame_equal(actual.X, expected.X, check_exact=True)
    pd.testing.assert_frame_equal(actual.table.drop(columns="dataset"), expected.table.drop(columns="dataset"))
    assert (actual.coverage, actual.simulated) == (expected.coverage, expected.simulated)


def write_raw_study(root, subjects=("01", "02"), runs=(1, 2)):
    write_file(root / "task-stop_bold.json", {"RepetitionTime": 2})
    for subject in subjects:
        for run in runs:
            stem = root / f"sub-{subject}/func/sub-{subject}_task-stop_run-{run:02}"
            write_file(stem.with_name(f"{stem.name}_bold.nii.gz"), make_bold(make_signals([int(subject), run])))
            write_file(stem.with_name(f"{stem.name}_events.tsv"), EVENTS)
    return root


def write_fmriprep(root, subjects=("01", "02"), runs=(1, 2), sidecar=None):
    """Write a derivative with other signals than `write_raw_study`, and unpadded run numbers."""
    write_file(root / "dataset_description.json", {"DatasetType": "derivative", "GeneratedBy": [{"Name": "fMRIPrep"}]})
    for subject in subjects:
        for run in runs:
            directory, stem = root / f"sub-{subject}/func", f"sub-{subject}_task-stop_run-{run}"
            write_file(
                directory / f"{stem}_{MNI}_desc-preproc_bold.nii.gz", make_bold(make_signals([int(subject), run, 1]))
            )
            write_file(directory / f"{stem}_{MNI}_desc-preproc_bold.json", sidecar or {})
            write_file(directory / f"{stem}_desc-confounds_timeseries.tsv", make_motion(run))
    return root


def write_hcp_run(root, subject, name, evs, values):
    directory = root / subject / "MNINonLinear/Results" / name
    write_file(directory / f"{name}.nii.gz", make_bold(values, tr=0.72))
    for condition, rows in {**evs, "Sync": "29.006\n"}.items():
        write_file(directory / f"EVs/{condition}.txt", rows)
    return directory
