"""Raw BIDS and fMRIPrep output, compared with runs that are constructed directly."""

import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn.interfaces.fmriprep import load_confounds
from numpy.testing import assert_allclose, assert_array_equal
from studies import (
    AFFINE,
    EVENTS,
    LABELS,
    MNI,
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
    write_raw_study,
)

from braintl.atlas.labels import load_atlas
from braintl.data.confounds import STRATEGIES
from braintl.data.load import find_study, load
from braintl.data.sampling import SAMPLINGS, Preprocessing
from braintl.errors import InputError

RAW_STEM = "sub-01/func/sub-01_task-stop_run-01"
DERIVATIVE_STEM = "derivatives/fmriprep/sub-01/func/sub-01_task-stop_run-1"


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    return load_atlas(write_atlas(tmp_path_factory.mktemp("atlas")))


@pytest.fixture
def raw_study(tmp_path):
    """A raw study of one run."""
    return write_raw_study(tmp_path / "study", ["01"], [1])


@pytest.fixture
def preprocessed_study(raw_study):
    write_fmriprep(raw_study / "derivatives/fmriprep", ["01"], [1])
    return raw_study


def get_error_message(*arguments):
    with pytest.raises(InputError) as error:
        find_study(*arguments)
    return str(error.value)


# Finding the runs


def test_images_need_an_atlas(preprocessed_study):
    assert "Pass atlas" in get_error_message(preprocessed_study)
    assert "Pass atlas" in get_error_message(f"{preprocessed_study}::derivatives=none")


@pytest.mark.parametrize(
    ("raw", "derivative"),
    [
        ("study", "study/derivatives/fmriprep"),
        ("study", "study/derivatives"),
        ("study", "study/derivatives/v20/fmriprep"),
        ("study", "study-fmriprep"),
        ("project/rawdata", "project/derivatives/fmriprep-23.2"),
        ("project/bids", "project/fmriprep"),
        ("out/sourcedata/raw", "out"),
    ],
)
def test_raw_and_derivative_directories_find_each_other(tmp_path, atlas, raw, derivative):
    write_raw_study(tmp_path / raw, ["01"], [1])
    write_fmriprep(tmp_path / derivative, ["01"], [1])
    samples = load(tmp_path / raw, atlas)
    assert_features_close(samples, compute_expected_features(make_signals([1, 1, 1]), confounds=make_motion(1)))
    assert_same_samples(load(tmp_path / derivative, atlas), samples)


def test_remote_derivative_is_found_by_setting_or_link(raw_study, tmp_path, atlas):
    derivative = write_fmriprep(tmp_path / "scratch/a,b", ["01"], [1])
    assert "::raw=" in get_error_message(derivative, atlas)
    assert_features_close(load(raw_study, atlas), compute_expected_features(make_signals([1, 1])))
    samples = load(f"{raw_study}::derivatives={derivative}::run=1", atlas)
    assert_features_close(samples, compute_expected_features(make_signals([1, 1, 1]), confounds=make_motion(1)))
    assert_same_samples(load(f"{derivative}::raw={raw_study}", atlas), samples)
    write_file(derivative / "dataset_description.json", {"DatasetLinks": {"raw": str(raw_study)}})
    assert_same_samples(load(derivative, atlas), samples)


def test_copied_study_reads_events_from_the_copy(preprocessed_study, tmp_path, atlas):
    write_file(
        preprocessed_study / "derivatives/fmriprep/dataset_description.json",
        {"DatasetLinks": {"raw": str(preprocessed_study)}},
    )
    copy = Path(shutil.copytree(preprocessed_study, tmp_path / "copy"))
    write_file(copy / f"{RAW_STEM}_events.tsv", EVENTS.drop(columns="trial_type"))
    assert load(copy / "derivatives/fmriprep", atlas).table["label"].isna().all()


def test_ambiguous_derivatives_are_listed(preprocessed_study, atlas):
    write_fmriprep(preprocessed_study / "derivatives/fmriprep-old", ["01"], [1])
    assert re.search(
        r"derivatives=\S+fmriprep or ::derivatives=\S+fmriprep-old", get_error_message(preprocessed_study, atlas)
    )
    assert "fmriprep-old" in str(load(f"{preprocessed_study}::derivatives=fmriprep-old", atlas).notes[0])


def test_person_keys_are_equal_for_equivalent_paths(tmp_path, atlas, monkeypatch):
    study = write_raw_study(tmp_path / "study")
    write_fmriprep(study / "derivatives/fmriprep")
    (tmp_path / "link").symlink_to(study)
    monkeypatch.chdir(study / "sub-02")
    people = find_study(f"{study}::sub=01", atlas).people
    views = ["../sub-01", "../sub-01/func", f"../{RAW_STEM}_bold.nii.gz", "../../link::subject=1::run=2"]
    for data in [*views, "..::derivatives=none,sub=01", "../derivatives/fmriprep/sub-01"]:
        assert find_study(data, atlas).people == people == set(load(data, atlas).table["person"]), data
    assert len(people) == 1
    assert not people & find_study(".", atlas).people
    assert not people & find_study(write_raw_study(tmp_path / "other"), atlas).people


def test_inheritance_and_unique_sessions(tmp_path, atlas):
    write_file(tmp_path / "bold.json", {"RepetitionTime": 2})
    write_file(tmp_path / "task-stop_acq-mb_bold.json", {"RepetitionTime": 1.75})
    write_file(tmp_path / "task-stop_events.tsv", EVENTS)
    write_file(tmp_path / "sub-01/ses-b/sub-01_ses-b_task-stop_events.tsv", EVENTS[:3])
    runs = {
        "ses-a_task-stop_acq-mb_run-1": (1.75, EVENTS),
        "ses-a_task-stop_acq-sb_run-1": (2, EVENTS),
        "ses-b_task-stop_run-2": (2, EVENTS[:3]),
        "ses-b_task-stop_run-10": (2, EVENTS[:3]),
    }
    for seed, name in enumerate(runs):
        write_file(tmp_path / f"sub-01/{name[:5]}/func/sub-01_{name}_bold.nii", make_bold(make_signals(seed)))
    write_file(tmp_path / "sub-01/ses-a/func/._sub-01_ses-a_task-stop_run-9_bold.nii", "left by macOS")
    samples = load(tmp_path, atlas)
    assert list(samples.table["session"].unique()) == list(runs)
    for seed, (name, (tr, events)) in enumerate(runs.items()):
        assert_features_close(
            samples.take((samples.table["session"] == name).to_numpy()),
            compute_expected_features(make_signals(seed), events, tr),
        )


def test_skipped_runs_are_reported(tmp_path, atlas):
    study = write_raw_study(tmp_path / "study")
    write_fmriprep(study / "derivatives/fmriprep", ["01"])
    write_file(
        study / f"derivatives/fmriprep/sub-01/func/sub-01_task-rest_{MNI}_desc-preproc_bold.nii.gz",
        make_bold(make_signals(0)),
    )
    write_file(study / "sub-03/func/sub-03_task-stop_run-1_events.tsv", EVENTS)
    notes = " ".join(map(str, load(study, atlas).notes))
    for name in ("sub-01_task-rest", "sub-02_task-stop_run-01", "sub-02_task-stop_run-02", "sub-03_task-stop_run-1"):
        assert name in notes
    assert "Not read" not in " ".join(map(str, load(f"{study}::sub=01::task=stop", atlas).notes))

    (study / f"{RAW_STEM}_events.tsv").unlink()
    assert "no events for sub-01_task-stop_run-1," in get_error_message(study, atlas)
    assert load(f"{study}::file!=sub-01_*run-1*", atlas).table["session"].nunique() == 1


def test_errors_of_all_runs_are_collected(tmp_path, atlas):
    study = write_raw_study(tmp_path / "study", ["01", "02", "03"])
    derivative = write_fmriprep(study / "derivatives/fmriprep", ["01", "02", "03"])
    images = sorted(derivative.glob("sub-*/func/*bold.nii.gz"))
    images[0].unlink()
    images[0].symlink_to("../../.git/annex/objects/xx/never-fetched.nii.gz")
    images[1].write_bytes(images[1].read_bytes()[:-300])
    write_file(derivative / "sub-02/func/sub-02_task-stop_run-1_desc-confounds_timeseries.tsv", make_motion(0, 58))
    write_file(study / "sub-02/func/sub-02_task-stop_run-02_events.tsv", EVENTS.assign(onset=EVENTS["onset"] * 1000))
    write_file(
        derivative / f"sub-03/func/sub-03_task-stop_run-1_{MNI}_desc-preproc_bold.json", '{"RepetitionTime": 2,}'
    )
    events = study / "sub-03/func/sub-03_task-stop_run-02_events.tsv"
    events.unlink()
    events.symlink_to("nowhere")
    lines = get_error_message(study, atlas).splitlines()
    assert lines[0] == "6 problems:"
    causes = ["datalad get", "truncated", "has 58 rows", "milliseconds", "not valid JSON", "datalad get"]
    for index, (line, cause) in enumerate(zip(lines[1:], causes, strict=True)):
        assert cause in line
        assert re.search(f"sub-0{index // 2 + 1}_task-stop_run-0?{index % 2 + 1}_", line)


def test_parent_directory_error_lists_nested_studies(tmp_path):
    write_raw_study(tmp_path / "LR", ["01"], [1])
    write_file(tmp_path / "maps.tsv", "path\tsubject\n")
    assert "these may be: LR, maps.tsv" in get_error_message(tmp_path)


def test_simulated_flag_is_read_from_the_description(preprocessed_study, atlas):
    assert not load(preprocessed_study, atlas).simulated
    write_file(preprocessed_study / "dataset_description.json", {"Simulated": True})
    assert load(preprocessed_study / "derivatives/fmriprep", atlas).simulated


# Variants of a run


def test_atlas_selects_the_variant(preprocessed_study, atlas, tmp_path):
    for name in (
        "space-T1w_desc-preproc",
        "desc-preproc",
        f"{MNI}_desc-smoothAROMAnonaggr",
        f"{MNI}_res-1_desc-preproc",
    ):
        write_file(
            preprocessed_study / f"{DERIVATIVE_STEM}_{name}_bold.nii.gz", make_bold(make_signals(7), upsample=True)
        )
    write_file(
        preprocessed_study / f"{DERIVATIVE_STEM}_echo-1_{MNI}_desc-preproc_bold.nii.gz", make_bold(make_signals(7))
    )
    write_file(
        preprocessed_study / f"{DERIVATIVE_STEM}_space-fsLR_den-91k_bold.dtseries.nii", make_dtseries(make_signals(8))
    )
    assert_features_close(
        load(preprocessed_study, atlas), compute_expected_features(make_signals([1, 1, 1]), confounds=make_motion(1))
    )
    assert_features_close(
        load(f"{preprocessed_study}::res=1", atlas),
        compute_expected_features(make_signals(7), confounds=make_motion(1)),
    )
    assert_features_close(
        load(preprocessed_study, write_dlabel(tmp_path)),
        compute_expected_features(make_signals(8), confounds=make_motion(1)),
    )
    assert "T1w space" in get_error_message(f"{preprocessed_study}::space=T1w", atlas)
    assert "Omit smoothing" in get_error_message(preprocessed_study, write_dlabel(tmp_path), Preprocessing(smoothing=4))


def test_suggested_filters_select_distinct_variants(preprocessed_study, atlas):
    write_file(
        preprocessed_study / f"{DERIVATIVE_STEM}_{MNI}_res-2_desc-preproc_bold.nii.gz", make_bold(make_signals(7))
    )
    write_file(
        preprocessed_study / f"{DERIVATIVE_STEM}_space-MNI152NLin6Asym_desc-preproc_bold.nii.gz",
        make_bold(make_signals(8)),
    )
    options = re.findall(r"::\S+", get_error_message(preprocessed_study, atlas))
    assert len({find_study(f"{preprocessed_study}{option}", atlas).manifest.scans[0].path for option in options}) == 3


def test_unfetched_variant_is_reported(preprocessed_study, atlas):
    image = preprocessed_study / f"{DERIVATIVE_STEM}_{MNI}_desc-preproc_bold.nii.gz"
    image.unlink()
    image.symlink_to("nowhere")
    write_file(preprocessed_study / f"{DERIVATIVE_STEM}_space-T1w_desc-preproc_bold.nii.gz", make_bold(make_signals(7)))
    assert "datalad get" in get_error_message(preprocessed_study, atlas)


def test_duplicate_run_is_rejected(raw_study, atlas):
    write_file(raw_study / f"{RAW_STEM}_bold.nii", make_bold(make_signals(7)))
    assert "are the same run" in get_error_message(raw_study, atlas)


def test_the_mask_of_the_same_space_is_used(preprocessed_study, atlas):
    mask = (LABELS != 3).astype("uint8")
    mask[0, :2] = 0
    write_file(
        preprocessed_study / f"{DERIVATIVE_STEM}_space-T1w_desc-brain_mask.nii.gz", nib.Nifti1Image(1 - mask, AFFINE)
    )
    write_file(preprocessed_study / f"{DERIVATIVE_STEM}_desc-brain_mask.nii.gz", nib.Nifti1Image(1 - mask, AFFINE))
    assert load(preprocessed_study, atlas).X.notna().all(axis=None)
    write_file(preprocessed_study / f"{DERIVATIVE_STEM}_{MNI}_desc-brain_mask.nii.gz", nib.Nifti1Image(mask, AFFINE))
    samples = load(preprocessed_study, atlas)
    assert samples.coverage == {"insula": 0.5, "cuneus": 1, "vermis": 0}
    assert samples.X.isna().all().tolist() == [False, False, True]


# Timing


@pytest.mark.parametrize("header_tr", [0, 1, 2000])
def test_sidecar_tr_overrides_the_header(raw_study, atlas, header_tr):
    write_file(raw_study / f"{RAW_STEM}_bold.nii.gz", make_bold(make_signals(0), tr=header_tr))
    assert_features_close(load(raw_study, atlas), compute_expected_features(make_signals(0)))
    assert "not tr=3" in get_error_message(f"{raw_study}::tr=3", atlas)
    (raw_study / "task-stop_bold.json").unlink()
    assert "run-01_bold.nii.gz has no repetition time" in get_error_message(raw_study, atlas)
    assert_features_close(load(f"{raw_study}::tr=2", atlas), compute_expected_features(make_signals(0)))


def test_header_tr_is_used_without_a_sidecar(raw_study, atlas):
    (raw_study / "task-stop_bold.json").unlink()
    samples = load(raw_study, atlas)
    assert_features_close(samples, compute_expected_features(make_signals([1, 1])))
    assert "image header: 2 s" in str(samples.notes[1])


def test_inconsistent_timing_metadata_is_noted(preprocessed_study, atlas):
    write_file(preprocessed_study / "task-stop_bold.json", {"RepetitionTime": 2.5, "SliceTiming": [0, 1.25]})
    notes = " ".join(map(str, load(preprocessed_study, atlas).notes))
    assert "The TR used is 2.5 s, though the image header says 2 s" in notes
    assert "whether slice times were corrected" in notes


def test_start_time_offsets_volume_times(raw_study, atlas):
    write_fmriprep(raw_study / "derivatives/fmriprep", ["01"], [1], {"SliceTimingCorrected": True, "StartTime": 0.96})
    assert_features_close(
        load(raw_study, atlas),
        compute_expected_features(make_signals([1, 1, 1]), start_time=0.96, confounds=make_motion(1)),
    )


def test_unsorted_and_incomplete_event_rows(raw_study, atlas):
    rows = "55\t0\tStop \n-3\t4\tgo\nn/a\t4\tgo\n31\tn/a\tn/a\n10\t4\t01\n"
    write_file(raw_study / f"{RAW_STEM}_events.tsv", "onset\tduration\ttrial_type\n" + rows)
    samples = load(raw_study, atlas)
    assert samples.table["onset"].tolist() == [-3, 10, 31, 55]
    assert samples.table["label"].tolist() == ["go", "01", None, "Stop"]
    assert samples.X.notna().all(axis=None)
    assert "onset is n/a: 1" in str(samples.notes[1])


@pytest.mark.parametrize(
    ("name", "labelled_count"), [("trial_type", 5), ("Trial Type", 5), ("trialType", 5), ("other", 0)]
)
def test_a_column_of_codes_is_not_the_label(raw_study, atlas, name, labelled_count):
    write_file(
        raw_study / f"{RAW_STEM}_events.tsv",
        EVENTS.rename(columns={"trial_type": name}).assign(TrialType=[0, 1, 0, 1, 0]),
    )
    assert load(raw_study, atlas).table["label"].dropna().tolist() == EVENTS["trial_type"][:labelled_count].tolist()


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_labels_never_change_the_samples(preprocessed_study, atlas, sampling):
    events = pd.concat([EVENTS, EVENTS[:1].assign(duration=1.0, trial_type="cue")])
    results = []
    for labels in (events["trial_type"].to_numpy(), events["trial_type"].to_numpy()[::-1], None):
        table = events.assign(trial_type=labels).dropna(axis="columns")
        write_file(preprocessed_study / f"{RAW_STEM}_events.tsv", table)
        results.append(load(preprocessed_study, atlas, Preprocessing(sampling)))
    for result in results[1:]:
        assert_array_equal(result.X, results[0].X)
        assert result.table.drop(columns="label").equals(results[0].table.drop(columns="label"))
    assert results[2].table["label"].isna().all()


# Confounds


@pytest.mark.parametrize(("strategy", "excluded_volumes"), [("auto", [0, 1]), ("motion-scrubbing", [0, 1, 30])])
def test_excluded_volumes_preserve_timing(preprocessed_study, atlas, strategy, excluded_volumes):
    volume = np.arange(60)
    table = make_motion(1).assign(
        framewise_displacement=np.where(volume == 30, 2, 0.1), std_dvars=1.0, remarks="checked"
    )
    table.loc[0, ["framewise_displacement", "std_dvars"]] = np.nan
    table = table.assign(non_steady_state_outlier00=1 * (volume == 0), non_steady_state_outlier01=1 * (volume == 1))
    write_file(preprocessed_study / f"{DERIVATIVE_STEM}_desc-confounds_timeseries.tsv", table)
    expected = compute_expected_features(
        make_signals([1, 1, 1]), volume_mask=~np.isin(volume, excluded_volumes), confounds=make_motion(1)
    )
    samples = load(preprocessed_study, atlas, Preprocessing(confounds=strategy))
    assert_features_close(samples, expected)
    assert 90 < samples.X.mean(axis=None) < 110  # the run's mean is preserved
    assert_features_close(
        load(preprocessed_study, atlas, Preprocessing(confounds="none")),
        compute_expected_features(make_signals([1, 1, 1]), volume_mask=volume > 1),
    )


def test_names_of_fmriprep_1_0(raw_study, atlas):
    directory, stem = raw_study / "derivatives/fmriprep/sub-01/func", "sub-01_task-stop_run-01_bold"
    write_file(directory / f"{stem}_{MNI}_preproc.nii.gz", make_bold(make_signals(5)))
    write_file(directory / f"{stem}_{MNI}_variant-smoothAROMAnonaggr_preproc.nii.gz", make_bold(make_signals(6)))
    write_file(
        directory / f"{stem}_confounds.tsv",
        make_motion(1).set_axis(["X", "Y", "Z", "RotX", "RotY", "RotZ"], axis="columns"),
    )
    assert_features_close(load(raw_study, atlas), compute_expected_features(make_signals(5), confounds=make_motion(1)))


@pytest.mark.parametrize(
    ("table", "strategy", "cause"),
    [
        (make_motion(0) * 1e5, "motion-scrubbing", "every volume is scrubbed"),
        (make_motion(0).assign(non_steady_state_outlier00=1), "none", "every volume is scrubbed"),
        (make_motion(0).assign(rot_y=np.where(np.arange(60) == 7, np.nan, 1)), "auto", "row 8 below the header: rot_y"),
        (make_motion(0).drop(columns="rot_z"), "auto", "lacks rot_z"),
        (make_motion(0), "simple", "lacks white_matter, csf"),
        (make_motion(0, 61), "auto", "has 61 rows"),
    ],
)
def test_unusable_confounds(preprocessed_study, atlas, table, strategy, cause):
    write_file(preprocessed_study / f"{DERIVATIVE_STEM}_desc-confounds_timeseries.tsv", table)
    message = get_error_message(preprocessed_study, atlas, Preprocessing(confounds=strategy))
    assert cause in message
    assert "sub-01_task-stop_run-1_" in message


def test_explicit_strategy_requires_a_confounds_file(raw_study, atlas):
    assert "no confounds file" in get_error_message(raw_study, atlas, Preprocessing(confounds="simple"))
    assert "motion24" in get_error_message(raw_study, atlas, Preprocessing(confounds="36P"))


# Real metadata, with simulated images


def copy_with_images(real, name, directory, volume_count):
    study = Path(shutil.copytree(real / "bids-metadata" / name, directory / name, copy_function=shutil.copyfile))
    image = write_file(directory / "image.nii.gz", make_bold(make_signals(0, volume_count), tr=1))
    files = sorted(study.glob("sub-*/func/*_events.tsv"))
    for events in files:
        shutil.copyfile(image, str(events).replace("_events.tsv", "_bold.nii.gz"))
    return study, files


@pytest.mark.parametrize(("name", "unlabelled_count"), [("ds000007", 0), ("ds000008", 15)])
def test_the_stop_signal_studies(real, tmp_path, atlas, name, unlabelled_count):
    study, files = copy_with_images(real, name, tmp_path, 182)
    events = pd.concat(pd.read_csv(path, sep="\t") for path in files)
    samples = load(study, atlas)
    assert len(samples.table.drop_duplicates(["subject", "session"])) == len(files)
    assert (
        samples.table["label"]
        .value_counts()
        .equals(events["trial_type"][events["onset"] < 364].rename("label").astype(object).value_counts())
    )
    assert samples.table["label"].isna().sum() == unlabelled_count
    codes = [note.code for note in samples.notes]
    assert {"raw-images", "multiple-tasks"} <= set(codes)
    assert len(codes) == len(set(codes))  # one note of each kind, whatever the run count


def test_a_real_fmriprep_listing(real, tmp_path, atlas):
    study, _ = copy_with_images(real, "ds000102", tmp_path, 146)
    derivative = tmp_path / "ds000102-fmriprep"
    for name in (real / "bids-metadata/ds000102-fmriprep/FILELIST.txt").read_text().splitlines():
        if not name.startswith("sub-01/func"):
            continue
        content = {} if name.endswith(".json") else "not to be read"
        if name.endswith("_bold.nii.gz"):
            content = make_bold(make_signals(int("2009c" in name), 146), upsample=True)
        elif name.endswith("dtseries.nii"):
            content = make_dtseries(make_signals(2, 146))
        elif name.endswith("mask.nii.gz"):
            content = nib.Nifti1Image(np.ones_like(LABELS), AFFINE)
        elif name.endswith("timeseries.tsv"):
            content = make_motion(0, 146)
        write_file(derivative / name, content)
    events = pd.read_csv(study / "sub-01/func/sub-01_task-flanker_run-2_events.tsv", sep="\t")
    for seed, labels in [(1, atlas), (2, write_dlabel(tmp_path))]:
        expected = compute_expected_features(make_signals(seed, 146), events, confounds=make_motion(0, 146))
        assert_features_close(load(f"{study}::run=2", labels), expected)


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "none"])
def test_real_confounds_match_nilearn(real, tmp_path, atlas, strategy):
    study, _ = copy_with_images(real, "ds002790", tmp_path, 3)
    name = f"sub-0001_task-workingmemory_acq-seq_{MNI}_desc-preproc_bold.nii.gz"
    image = write_file(study / "derivatives/fmriprep/sub-0001/func" / name, make_bold(make_signals(0, 160)))
    (scan,) = find_study(study, atlas, Preprocessing(confounds=strategy)).manifest.scans
    expected_regressors, rows = load_confounds(str(image), n_compcor=6, **STRATEGIES[strategy])
    assert_allclose(scan.regressors, expected_regressors, rtol=1e-5, atol=1e-6)
    assert_array_equal(np.flatnonzero(scan.volume_mask), np.arange(160) if rows is None else rows)


def test_onsets_counted_from_an_earlier_run(real, tmp_path):
    study = Path(shutil.copytree(real / "pain/even/sub-02", tmp_path / "sub-02", copy_function=shutil.copyfile))
    shutil.copyfile(next((real / "awkward").iterdir()), study / "func/sub-02_task-heat_run-03_events.tsv")
    assert re.search("run-03_events.tsv: .* past the end .* earlier run", get_error_message(f"{tmp_path}::tr=2"))


@pytest.mark.parametrize(
    ("data", "labels", "shape", "subject_count", "class_count"),
    [
        ("hcp-wm/LR", None, (240, 100), 30, 8),
        ("pain/odd", None, (496, 122), 8, 2),
        ("haxby::run=1-8", "haxby-25mm", (64, 21), 1, 8),
        ("rejection/target.tsv", "aal", (40, 116), 10, 4),
    ],
)
def test_real_studies(real, data, labels, shape, subject_count, class_count):
    samples = load(f"{real}/{data}", labels and real / f"atlases/{labels}.nii.gz")
    assert samples.X.shape == shape
    assert samples.table[["subject", "person", "label"]].nunique().tolist() == [
        subject_count,
        subject_count,
        class_count,
    ]
