"""The conventions of XCP-D, fMRIPrep and HCP, with planted answers."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from studies import (
    AFFINE,
    EVENTS,
    LABELS,
    MNI,
    MOTION,
    REGIONS,
    assert_features_close,
    assert_same_samples,
    compute_expected_features,
    make_bold,
    make_dtseries,
    make_motion,
    make_signals,
    write_atlas,
    write_dlabel,
    write_file,
    write_fmriprep,
    write_hcp_run,
    write_raw_study,
)

from braintl.atlas.labels import load_atlas
from braintl.data.classes import ClassMapping
from braintl.data.confounds import read_confounds
from braintl.data.load import find_study, load
from braintl.data.sampling import Preprocessing
from braintl.errors import InputError
from braintl.networks.clips import ClipOptions, plan_clips, read_clips

STEM = "sub-01/func/sub-01_task-stop_run-1"
CENSORED = np.isin(np.arange(60), [12, 13, 14, 40])
DUMMY_COUNT = 4


@pytest.fixture(scope="module")
def atlas_path(tmp_path_factory):
    return write_atlas(tmp_path_factory.mktemp("atlas"))


@pytest.fixture
def study(tmp_path):
    return write_raw_study(tmp_path / "study", ["01"], [1])


def get_note_codes(samples):
    return {note.code for note in samples.notes}


def extract_and_load(data, atlas, directory):
    directory.mkdir()
    find_study(data, atlas).extract(directory)
    return load(directory)


# XCP-D


def write_xcpd_companions(study, censored=CENSORED, suffix=""):
    """Write the files that time a run. Return its path stem, and the mask of the volumes that were kept."""
    root = study / "derivatives/xcp_d"
    write_file(root / "dataset_description.json", {"GeneratedBy": [{"Name": "xcp_d"}]})
    stem, column = f"{root}/sub-01/func/sub-01{suffix}_task-stop_run-1", f"framewise_displacement{suffix}"
    write_file(root / f"{stem}_motion.tsv", pd.DataFrame({column: np.arange(DUMMY_COUNT, 60) / 1000}))
    if censored.any():
        write_file(root / f"{stem}_outliers.tsv", pd.DataFrame({column: 1 * censored[DUMMY_COUNT:]}))
    return stem, ~censored & (np.arange(60) >= DUMMY_COUNT)


@pytest.mark.parametrize("mode", ["censored", "interpolated", "uncensored"])
@pytest.mark.parametrize("is_cifti", [False, True])
def test_xcpd_images_preserve_timing(study, atlas_path, tmp_path, mode, is_cifti):
    stem, volume_mask = write_xcpd_companions(study, CENSORED & (mode != "uncensored"))
    signals, atlas = make_signals(3), write_dlabel(tmp_path) if is_cifti else atlas_path
    stored = signals[volume_mask] if mode == "censored" else signals[DUMMY_COUNT:]
    space, extension, make_image = (
        ("space-fsLR_den-91k", "dtseries.nii", make_dtseries) if is_cifti else (MNI, "nii.gz", make_bold)
    )
    path = write_file(study / f"{stem}_{space}_desc-denoised_bold.{extension}", make_image(stored))
    write_file(study / f"{stem}_{space}_desc-denoisedSmoothed_bold.{extension}", make_image(stored * 2))
    write_file(path.with_name(path.name.replace("_run-1", "")), make_image(pd.concat([stored, stored])))
    samples = load(study / "derivatives/xcp_d", atlas)
    assert_features_close(samples, compute_expected_features(signals, volume_mask=volume_mask))
    assert {"xcpd-task-data", "already-denoised"} <= get_note_codes(samples)
    assert_same_samples(extract_and_load(study, atlas, tmp_path / "extracted"), samples)

    write_file(study / f"{stem}_{space}_atlas-Toy_stat-mean_timeseries.tsv", stored * 3)
    for data in (path, f"{study}::desc=denoised"):
        assert_same_samples(load(data, atlas), samples)


def test_xcpd_clips_are_equal_for_censored_and_interpolated_images(study, atlas_path):
    stem, volume_mask = write_xcpd_companions(study)
    signals, classes, frames = make_signals(3), ClassMapping(("go",), (("go",),)), []
    for stored in (signals[volume_mask], signals[DUMMY_COUNT:]):
        write_file(study / f"{stem}_{MNI}_desc-denoised_bold.nii.gz", make_bold(stored))
        xcpd_study = find_study(study, atlas_path)
        clips = read_clips(xcpd_study, plan_clips([xcpd_study], classes, ClipOptions()))
        frames.append(np.load(clips.table["clip_path"][0]))
    assert frames[0].any()
    assert_array_equal(*frames)


def test_fmriprep_is_preferred_to_xcpd_with_an_atlas(study, atlas_path):
    stem, volume_mask = write_xcpd_companions(study)
    write_file(
        study / f"{stem}_space-fsLR_desc-denoised_bold.dtseries.nii", make_dtseries(make_signals(3)[volume_mask])
    )
    write_fmriprep(study / "derivatives/fmriprep", ["01"], [1])
    expected = compute_expected_features(make_signals([1, 1, 1]), confounds=make_motion(1))
    assert_features_close(load(study, atlas_path), expected)


@pytest.mark.parametrize("suffix", ["_hash-1a2b3c4d", "_hash-9f8e7d6c+1a2b3c4d"])
def test_xcpd_multiverse_names(study, suffix):
    stem, volume_mask = write_xcpd_companions(study, suffix=suffix)
    write_file(study / f"{stem}_atlas-Toy_stat-mean_timeseries.tsv", make_signals(3)[volume_mask].add_suffix(suffix))
    coverage = pd.DataFrame({"Node": REGIONS, f"coverage{suffix}": [1, 0.75, 1]})
    write_file(study / f"{stem}_atlas-Toy_stat-coverage_bold.tsv", coverage)
    expected = compute_expected_features(make_signals(3), volume_mask=volume_mask)
    samples = load(f"{study}::seg=Toy")
    assert_features_close(samples, expected)
    assert (samples.coverage["cuneus"], set(samples.table["session"])) == (0.75, {"task-stop_run-1"})
    assert list(load(f"{study}::features=insula").X) == ["insula"]

    next(study.glob("sub-01/func/*_bold.nii.gz")).unlink()
    with pytest.raises(InputError, match="::dummy=COUNT"):
        load(study)
    confounds = "derivatives/nibabies/sub-01/func/sub-01_hash-9f8e7d6c_task-stop_run-1_desc-confounds_timeseries.tsv"
    write_file(study / confounds, make_motion(0))
    assert_features_close(load(study), expected)


# fMRIPrep


def test_compcor_takes_the_leading_components_of_a_real_sidecar(real, tmp_path):
    sidecar = json.loads(next((real / "bids-metadata/ds000001-fmriprep").glob("*.json")).read_text())
    retained = [name for name, entry in sidecar.items() if name.startswith("a_comp_cor") and entry["Retained"]]
    table = pd.DataFrame({name: [float(name.removeprefix("a_comp_cor_"))] * 2 for name in retained})
    numbers = read_confounds(write_file(tmp_path / "confounds.tsv", table), sidecar).iloc[0].tolist()
    assert numbers == [76, 77, 78, 79, 80, 81]
    combined = [name for name in retained if sidecar[name]["Mask"] == "combined"]
    assert numbers == table.loc[0, sorted(combined, key=lambda name: -sidecar[name]["SingularValue"])[:6]].tolist()


def test_compcor_ignores_other_masks_when_there_are_few_components(tmp_path):
    masks = {f"a_comp_cor_{index:02}": {"Mask": mask} for index, mask in enumerate(["CSF", "WM", "combined"])}
    path = write_file(tmp_path / "confounds.tsv", pd.DataFrame([[0.5, 1.5, 2.5]] * 2, columns=list(masks)))
    assert read_confounds(path, masks).iloc[0].to_dict() == {"a_comp_cor_00": 2.5}


def test_minimal_output_is_rejected_with_the_fmriprep_option(study, atlas_path):
    derivative = study / "derivatives/fmriprep"
    for ending in ("desc-hmc_boldref.nii.gz", "desc-coreg_boldref.nii.gz", "from-orig_to-boldref_desc-hmc_xfm.txt"):
        write_file(derivative / f"{STEM}_{ending}", "not to be read")
    for data in (study, derivative, derivative / "sub-01", f"{study}::derivatives=fmriprep"):
        with pytest.raises(InputError, match="--level full") as error:
            find_study(data, atlas_path)
        assert "elsewhere" not in str(error.value)
    expected = compute_expected_features(make_signals([1, 1]))
    assert_features_close(load(f"{study}::derivatives=none", atlas_path), expected)


def test_motion_is_not_regressed_from_aroma_images(study, atlas_path):
    derivative = write_fmriprep(study / "derivatives/fmriprep", ["01"], [1])
    write_file(derivative / f"{STEM}_{MNI}_desc-smoothAROMAnonaggr_bold.nii.gz", make_bold(make_signals(7)))
    samples = load(f"{study}::desc=smoothAROMAnonaggr", atlas_path)
    assert_features_close(samples, compute_expected_features(make_signals(7)))


# Templates


def test_the_atlas_template_is_selected_and_a_mismatch_is_noted(study, atlas_path, tmp_path):
    derivative = write_fmriprep(study / "derivatives/fmriprep", ["01"], [1])
    fsl_image = make_bold(make_signals(7), upsample=True)  # the other template is on the atlas's grid
    write_file(derivative / f"{STEM}_space-MNI152NLin6Asym_desc-preproc_bold.nii.gz", fsl_image)
    named_atlas = write_file(tmp_path / "tpl-MNI152NLin6Asym_dseg.nii.gz", nib.Nifti1Image(LABELS, AFFINE))
    for atlas in (named_atlas, f"{atlas_path}::space=MNI152NLin6Asym"):
        samples = load(study, atlas)
        assert_array_equal(samples.X, load(f"{study}::space=MNI152NLin6Asym", atlas_path).X)
        assert "template-mismatch" not in get_note_codes(samples)
        assert "template-mismatch" in get_note_codes(load(f"{study}::space=MNI152NLin2009cAsym", atlas))


def test_an_unnamed_atlas_has_the_template_of_its_bounding_box(study, tmp_path):
    def make_image(origin, shape, voxel_size):
        labels = np.ones(shape, "uint8")
        labels[: shape[0] // 2] = 2
        return nib.Nifti1Image(labels, nib.affines.from_matvec(np.eye(3) * voxel_size, origin))

    for space, origin, shape in [("6", (-90, -126, -72), (31, 37, 31)), ("2009c", (-96, -132, -78), (33, 39, 33))]:
        path = study / f"derivatives/fmriprep/{STEM}_space-MNI152NLin{space}Asym_desc-preproc_bold.nii.gz"
        write_file(path, make_image(origin, (*shape, 60), 6))
    atlas = write_file(tmp_path / "atlas.nii.gz", make_image((-90, -126, -72), (61, 73, 61), 3))
    assert find_study(study, atlas).manifest.scans[0].space == "MNI152NLin6Asym"


def test_published_atlases_keep_their_space(real):
    assert {load_atlas(real / f"atlases/{name}.nii.gz").space for name in ("aal", "mist122", "schaefer100")} == {"MNI"}


@pytest.mark.parametrize("code", ["talairach", "aligned"])
def test_talairach_image_is_rejected_for_an_mni_atlas(atlas_path, tmp_path, code):
    image = nib.Nifti1Image(np.ones((54, 64, 50), "float32"), None)
    image.set_sform(nib.affines.from_matvec(np.eye(3) * 3, (-79.5, -109.5, -63.5)), code)
    write_file(tmp_path / "beta.nii.gz", image)
    with pytest.raises(InputError, match="is in Talairach space"):
        find_study(write_file(tmp_path / "maps.tsv", "path\tsubject\nbeta.nii.gz\t01\n"), atlas_path)


# HCP

HCP_EVS = {"win": "30\t12\t1\n", "loss": "8\t12\t1\n55\t12\t1\n"}
HCP_EVENTS = EVENTS[:3].assign(onset=[8.0, 30, 55], duration=12.0)


@pytest.mark.parametrize("voxel_size", ["2", "2.0", "1.60"])
def test_hcp_mask_is_found_at_any_voxel_size(atlas_path, tmp_path, voxel_size):
    directory = write_hcp_run(tmp_path, "1", "tfMRI_GAMBLING_LR", HCP_EVS, make_signals(0, 120))
    write_file(directory / f"brainmask_fs.{voxel_size}.nii.gz", nib.Nifti1Image((LABELS != 3).astype("uint8"), AFFINE))
    write_file(directory / "brainmask_fs.0.7.nii.gz", "not to be read")
    assert load(tmp_path, atlas_path).coverage == {"insula": 1, "cuneus": 1, "vermis": 0}


def test_hcp_tasks_without_events_are_skipped(atlas_path, tmp_path):
    write_hcp_run(tmp_path, "1", "tfMRI_GAMBLING_LR", HCP_EVS, make_signals(0, 120))
    expected = load(tmp_path, atlas_path)
    write_file(tmp_path / "1/MNINonLinear/Results/tfMRI_MOVIE1_7T_AP/tfMRI_MOVIE1_7T_AP.nii.gz", "not to be read")
    write_hcp_run(tmp_path, "1", "tfMRI_RETCCW_7T_AP", {}, make_signals(1))
    samples = load(tmp_path, atlas_path)
    assert_same_samples(samples, expected)
    assert "1/tfMRI_MOVIE1_7T_AP, 1/tfMRI_RETCCW_7T_AP" in str(samples.notes[0])
    with pytest.raises(InputError, match="no events for any selected run"):
        load(f"{tmp_path}::task=MOVIE1", atlas_path)
    write_hcp_run(tmp_path, "1", "tfMRI_WM_LR", {}, make_signals(1))
    with pytest.raises(InputError, match=r"lacks 0bk_body\.txt"):
        load(tmp_path, atlas_path)


def test_motion_is_not_regressed_from_hcp_cleaned_images(atlas_path, tmp_path):
    root, signals, motion = tmp_path / "HCP", make_signals(0, 120), make_motion(0, 120)[MOTION]
    directories = [write_hcp_run(root, subject, "tfMRI_GAMBLING_LR", HCP_EVS, signals) for subject in "12"]
    for directory in directories:
        np.savetxt(directory / "Movement_Regressors.txt", motion)
    (directories[0] / "tfMRI_GAMBLING_LR.nii.gz").rename(directories[0] / "tfMRI_GAMBLING_LR_hp2000_clean.nii.gz")
    unchanged = compute_expected_features(signals, HCP_EVENTS, 0.72)
    regressed = compute_expected_features(signals, HCP_EVENTS, 0.72, confounds=motion)
    for index, (data, expected) in enumerate([(f"{root}::sub=1", [unchanged]), (root, [unchanged, regressed])]):
        samples = load(data, atlas_path)
        assert_features_close(samples, pd.concat(expected))
        assert_same_samples(extract_and_load(data, atlas_path, tmp_path / f"extracted-{index}"), samples)
    samples = load(f"{root}::sub=1", atlas_path, Preprocessing(confounds="motion"))
    assert_features_close(samples, regressed)
    assert "denoised-twice" in get_note_codes(samples)
