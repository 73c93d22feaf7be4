"""XCP-D's tables and HCP's directories."""

import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from studies import (
    REGIONS,
    assert_features_close,
    assert_same_samples,
    compute_expected_features,
    make_bold,
    make_dtseries,
    make_signals,
    write_atlas,
    write_dlabel,
    write_file,
    write_fmriprep,
    write_hcp_run,
    write_raw_study,
)

from braintl.data.load import find_study, load
from braintl.data.sampling import Preprocessing
from braintl.errors import InputError

STEM = "derivatives/xcp_d/sub-01/func/sub-01_task-stop"
NAMES = {"seg": "space-fsLR_seg-Toy_stat-mean", "atlas": "space-fsLR_atlas-Toy_den-91k"}
CENSORED = np.isin(np.arange(60), [12, 13, 40])


def write_xcpd(root, dummy_count=0, delete_censored=True, names="seg"):
    """Return the study's directory and its expected features."""
    study, values, volume_mask = (
        write_raw_study(root / "study", ["01"], [1]),
        make_signals(3),
        ~CENSORED & (np.arange(60) >= dummy_count),
    )
    write_file(
        study / "derivatives/xcp_d/dataset_description.json", {"GeneratedBy": [{"Name": "xcp_d"}, {"Name": "fMRIPrep"}]}
    )
    write_file(
        study / f"{STEM}_run-1_{NAMES[names]}_timeseries.tsv",
        values[volume_mask] if delete_censored else values[dummy_count:],
    )
    write_file(study / f"{STEM}_{NAMES[names]}_timeseries.tsv", pd.concat([values, values]))
    write_file(study / f"{STEM}_run-1_space-fsLR_den-91k_desc-denoised_bold.dtseries.nii", "not to be read")
    write_file(
        study / f"{STEM}_run-1_outliers.tsv", pd.DataFrame({"framewise_displacement": 1 * CENSORED[dummy_count:]})
    )
    write_file(
        study / f"{STEM}_run-1_motion.tsv", pd.DataFrame({"framewise_displacement": np.arange(dummy_count, 60) / 1000})
    )
    coverage = "space-fsLR_seg-Toy_stat-coverage_bold" if names == "seg" else f"{NAMES[names]}_coverage"
    write_file(study / f"{STEM}_run-1_{coverage}.tsv", pd.DataFrame({"Node": REGIONS, "coverage": [1, 0.75, 1]}))
    return study, compute_expected_features(values, volume_mask=volume_mask)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("delete_censored", [True, False])
@pytest.mark.parametrize("dummy_count", [0, 3])
def test_xcpd_rows_keep_their_times(tmp_path, dummy_count, delete_censored, names):
    study, expected = write_xcpd(tmp_path, dummy_count, delete_censored, names)
    samples = load(study / "derivatives/xcp_d", write_atlas(tmp_path))
    assert_features_close(samples, expected)
    assert samples.coverage["cuneus"] == 0.75
    assert_same_samples(load(study), samples)
    assert find_study(study).people == find_study(study, write_atlas(tmp_path)).people


def test_xcpd_dummy_count_requires_evidence(tmp_path):
    study, expected = write_xcpd(tmp_path, dummy_count=3)
    (study / "sub-01/func/sub-01_task-stop_run-01_bold.nii.gz").unlink()
    with pytest.raises(InputError, match="::dummy=COUNT"):
        load(study)
    assert_features_close(load(f"{study}::dummy=3"), expected)
    log = write_file(study / "derivatives/xcp_d/sub-01/log/1/xcp_d.toml", "[workflow]\ndummy_scans = 3\n")
    assert_features_close(load(study), expected)
    write_file(log, '[workflow]\ndummy_scans = "auto"\n')
    write_fmriprep(study / "derivatives/fmriprep", ["01"], [1])
    assert_features_close(load(study), expected)


def test_xcpd_inherits_fmripreps_start_time(tmp_path):
    study, _ = write_xcpd(tmp_path)
    write_fmriprep(study / "derivatives/fmriprep", ["01"], [1], {"StartTime": 0.9})
    assert_features_close(
        load(study), compute_expected_features(make_signals(3), start_time=0.9, volume_mask=~CENSORED)
    )


def test_xcpd_without_outliers_is_rejected(tmp_path):
    study, _ = write_xcpd(tmp_path)
    (study / f"{STEM}_run-1_outliers.tsv").unlink()
    with pytest.raises(InputError, match="accounts for 57 volumes, but the run has 60"):
        load(study)


def test_xcpd_parcellations_are_listed(tmp_path):
    study, expected = write_xcpd(tmp_path)
    write_file(study / f"{STEM}_run-1_space-fsLR_seg-Gordon_stat-mean_timeseries.tsv", make_signals(9))
    with pytest.raises(InputError, match="::seg=Gordon or ::seg=Toy"):
        load(study)
    assert_features_close(load(f"{study}::seg=Toy"), expected)


def test_xcpd_round_trips_through_extraction(tmp_path):
    study, _ = write_xcpd(tmp_path, dummy_count=3)
    (output_directory := tmp_path / "out").mkdir()
    find_study(study, None, Preprocessing(confounds="simple")).extract(output_directory)
    assert_same_samples(load(output_directory), load(study))


def format_blocks(*onsets, duration=12):
    return "".join(f"{onset}\t{duration}\t1\n" for onset in onsets)


def make_events(onsets, labels, duration=12.0):
    return pd.DataFrame({"onset": onsets, "duration": duration, "trial_type": labels})


GAMBLING = {
    "win": format_blocks(30),
    "loss": format_blocks(8, 55),
    "win_event": format_blocks(9, 31, duration=3.5),
    "neut_event": "",
}


def test_hcp_reads_blocks_not_trials(tmp_path):
    atlas, root = write_atlas(tmp_path), tmp_path / "HCP"
    directory = write_hcp_run(root, "100307", "tfMRI_GAMBLING_LR", GAMBLING, make_signals(0, 120))
    write_file(directory / "tfMRI_GAMBLING_LR_SBRef.nii.gz", "not to be read")
    write_file(directory.with_name("tfMRI_GAMBLING") / "tfMRI_GAMBLING_hp200_s4_level2.fsf", "not a run")
    write_hcp_run(root, "100307", "rfMRI_REST1_LR", {}, make_signals(1))
    samples = load(root, atlas)
    assert samples.table["label"].tolist() == ["loss", "win", "loss"]
    assert set(samples.table["subject"] + " " + samples.table["session"]) == {"100307 task-GAMBLING_dir-LR"}
    assert_features_close(
        samples, compute_expected_features(make_signals(0, 120), make_events([8, 30, 55], None), tr=0.72)
    )
    assert "100307/rfMRI_REST1_LR" in str(samples.notes[0])
    for data in (root / "100307", directory.parent, directory, f"{root}::task=gambling::dir=LR"):
        assert_same_samples(load(data, atlas), samples)
    assert load(f"{root}::evs=win_event,neut_event", atlas).table["onset"].tolist() == [9, 31]

    (output_directory := tmp_path / "out").mkdir()
    find_study(root, atlas).extract(output_directory)
    assert_same_samples(load(output_directory), samples)


def test_hcp_order_does_not_come_from_file_names(tmp_path):
    atlas = write_atlas(tmp_path)
    write_hcp_run(tmp_path / "a", "1", "tfMRI_GAMBLING_LR", GAMBLING, make_signals(0, 120))
    write_hcp_run(
        tmp_path / "b", "1", "tfMRI_GAMBLING_LR", {"win": format_blocks(8, 30, 55), "loss": ""}, make_signals(0, 120)
    )
    assert_array_equal(load(tmp_path / "a", atlas).X, load(tmp_path / "b", atlas).X)


def test_hcp_motor_cues_are_nuisance_regressors(tmp_path):
    evs = {name: format_blocks(11 + 15 * index) for index, name in enumerate(["rh", "lf", "t", "rf", "lh"])}
    write_hcp_run(
        tmp_path, "1", "tfMRI_MOTOR_RL", {**evs, "cue": format_blocks(8, 23, duration=3)}, make_signals(0, 140)
    )
    atlas = write_atlas(tmp_path)
    samples = load(tmp_path, atlas)
    assert samples.table["label"].tolist() == ["rh", "lf", "t", "rf", "lh"]
    next(tmp_path.rglob("cue.txt")).unlink()
    assert not np.allclose(load(tmp_path, atlas).X, samples.X)


def test_hcp_tr_defaults_to_the_protocol(tmp_path):
    directory = write_hcp_run(tmp_path, "1", "tfMRI_GAMBLING_LR", GAMBLING, make_signals(0, 120))
    write_file(directory / "tfMRI_GAMBLING_LR.nii.gz", make_bold(make_signals(0, 120), tr=1))
    assert_features_close(
        load(tmp_path, write_atlas(tmp_path)),
        compute_expected_features(make_signals(0, 120), make_events([8, 30, 55], None), tr=0.72),
    )


def test_hcp_cifti(tmp_path):
    directory = write_hcp_run(tmp_path, "1", "tfMRI_GAMBLING_LR", GAMBLING, make_signals(0, 120))
    dlabel = write_dlabel(tmp_path)
    with pytest.raises(InputError, match=r"has no tfMRI_GAMBLING_LR_Atlas_MSMAll\.dtseries\.nii"):
        load(tmp_path, dlabel)
    for seed, name in [(1, "Atlas"), (2, "Atlas_MSMAll")]:
        write_file(directory / f"tfMRI_GAMBLING_LR_{name}.dtseries.nii", make_dtseries(make_signals(seed, 120), 0.72))
    for seed, data in [(1, f"{tmp_path}::desc=Atlas"), (2, tmp_path)]:
        assert_features_close(
            load(data, dlabel),
            compute_expected_features(make_signals(seed, 120), make_events([8, 30, 55], None), tr=0.72),
        )


def test_hcp_errors_are_collected(tmp_path):
    write_hcp_run(tmp_path, "1", "tfMRI_GAMBLING_LR", {"win": format_blocks(8)}, make_signals(0, 120))
    write_hcp_run(tmp_path, "2", "tfMRI_GAMBLING_LR", {**GAMBLING, "win": "8\t12\n"}, make_signals(0, 120))
    directory = write_hcp_run(tmp_path, "3", "tfMRI_GAMBLING_LR", GAMBLING, make_signals(0, 120))
    write_file(directory / "Movement_Regressors.txt", "0 0 0 0 0 0\n" * 119)
    with pytest.raises(InputError, match=r"(?s)3 problems.*lacks loss\.txt.*win\.txt, line 1.*has 119 rows"):
        find_study(tmp_path, write_atlas(tmp_path))
    with pytest.raises(InputError, match="Pass atlas"):
        find_study(tmp_path)


def test_real_hcp_events_and_motion(real, tmp_path):
    root = tmp_path / "HCP"
    for directory in (real / "hcp-evs").glob("*/tfMRI_*"):
        copy = root / directory.parent.name / "MNINonLinear/Results" / directory.name
        shutil.copytree(directory, copy, copy_function=shutil.copyfile)
        write_file(copy / f"{directory.name}.nii.gz", make_bold(make_signals(0, 176), tr=0.72))
    atlas = write_atlas(tmp_path)
    assert (
        load(root, atlas, Preprocessing(confounds="motion-scrubbing")).table["label"].tolist() == ["neut", "fear"] * 12
    )

    motion = np.loadtxt(real / "hcp-evs/100206/tfMRI_EMOTION_LR/Movement_Regressors.txt")[:, :6]
    timing = make_events([10.995, 32.08, 53.151, 74.223, 95.294, 116.365], None, 18.0)
    assert_features_close(
        load(f"{root}::sub=100206::dir=LR", atlas),
        compute_expected_features(make_signals(0, 176), timing, 0.72, confounds=motion),
    )
