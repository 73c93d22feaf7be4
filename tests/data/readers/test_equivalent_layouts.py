"""Property tests: equivalent layouts and file names give the same samples, to a relative tolerance of 1e-9."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import (
    EVENTS,
    MNI,
    assert_features_close,
    assert_same_samples,
    compute_expected_features,
    make_bold,
    make_motion,
    make_signals,
    write_atlas,
    write_file,
)

from braintl.atlas.labels import load_atlas
from braintl.data.confounds import read_confounds
from braintl.data.load import load
from braintl.evaluation.protocols import synchronise_samples

RUN_NUMBERS = (2, 10)  # their text order depends on padding
EXTENSIONS = st.sampled_from([".tsv", ".tsv.gz", ".csv", ".xlsx"])
DIRECTORY_PAIRS = st.sampled_from(
    [
        ("study", "study/derivatives/{}"),
        ("study", "study/derivatives/v2/{}"),
        ("study", "study-{}"),
        ("project/rawdata", "project/derivatives/{}-1a2b"),
        ("project/bids", "project/{}"),
    ]
)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    return load_atlas(write_atlas(tmp_path_factory.mktemp("atlas")))


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".xlsx":
        table.to_excel(path, index=False)
        write_file(path.with_name(f"~${path.name}"), "Excel's lock file")
    else:
        table.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    return path


@st.composite
def draw_stem_formats(draw):
    """Return a format of a run's relative path, with the fields `run` and `hash`."""
    directory = draw(st.sampled_from(["", "sub-01/", "sub-01/func/"]))
    return directory + "sub-01{hash}_task-stop_run-{run:0" + str(draw(st.integers(1, 3))) + "}"


def write_raw_metadata(root, draw):
    """Write the TR and events of each run, inherited from the root or beside the run."""
    stem_format, extension, is_inherited = draw(draw_stem_formats()), draw(EXTENSIONS), draw(st.booleans())
    (root / "sub-01").mkdir(parents=True, exist_ok=True)
    for stem in ["task-stop"] if is_inherited else [stem_format.format(run=run, hash="") for run in RUN_NUMBERS]:
        write_file(root / f"{stem}_bold.json", {"RepetitionTime": 2})
        write_table(root / f"{stem}_events{extension}", EVENTS)


def assert_runs_close(samples, expected_by_run):
    assert_features_close(samples, pd.concat(expected_by_run))
    assert samples.table["label"].tolist() == EVENTS["trial_type"].tolist() * len(RUN_NUMBERS)
    assert samples.table["session"].nunique() == len(RUN_NUMBERS)


@given(st.data(), DIRECTORY_PAIRS, draw_stem_formats(), st.booleans(), st.sampled_from([".nii", ".nii.gz"]))
def test_fmriprep_layouts(atlas, data, directories, stem_format, is_legacy, extension):
    with tempfile.TemporaryDirectory() as root:
        raw, derivative = (Path(root, name.format("fmriprep")) for name in directories)
        write_raw_metadata(raw, data.draw)
        image_ending = f"bold_{MNI}_preproc" if is_legacy else f"{MNI}_desc-preproc_bold"
        confounds_ending = data.draw(
            st.sampled_from(["bold_confounds", "desc-confounds_regressors", "desc-confounds_timeseries"])
        )
        for run in RUN_NUMBERS:
            stem, motion = stem_format.format(run=run, hash=""), make_motion(run)
            motion = motion.set_axis(["X", "Y", "Z", "RotX", "RotY", "RotZ"], axis=1) if is_legacy else motion
            write_file(derivative / f"{stem}_{image_ending}{extension}", make_bold(make_signals(run)))
            write_file(derivative / f"{stem}_{confounds_ending}.tsv", motion[data.draw(st.permutations(list(motion)))])
        samples = load(data.draw(st.sampled_from([raw, derivative])), atlas)
    assert_runs_close(
        samples, [compute_expected_features(make_signals(n), confounds=make_motion(n)) for n in RUN_NUMBERS]
    )


@given(st.data(), DIRECTORY_PAIRS, draw_stem_formats(), st.integers(0, 4), st.sets(st.integers(5, 59), max_size=8))
def test_xcpd_layouts(atlas, data, directories, stem_format, dummy_count, censored_indices):
    censored = np.isin(np.arange(60), list(censored_indices))
    volume_mask = ~censored & (np.arange(60) >= dummy_count)
    stored_mask = data.draw(st.sampled_from([volume_mask, np.arange(60) >= dummy_count]))
    suffix, key = data.draw(st.sampled_from(["", "_hash-1a2b"])), data.draw(st.sampled_from(["atlas", "seg", None]))
    with tempfile.TemporaryDirectory() as root:
        raw, derivative = (Path(root, name.format("xcp_d")) for name in directories)
        write_raw_metadata(raw, data.draw)
        for run in RUN_NUMBERS:
            write_file(raw / f"sub-01/func/sub-01_task-stop_run-{run}_bold.nii", make_bold(make_signals(0)))
            stem, signals = stem_format.format(run=run, hash=suffix), make_signals(run)[stored_mask]
            if key is None:
                write_file(derivative / f"{stem}_{MNI}_desc-denoised_bold.nii", make_bold(signals))
            else:
                write_file(derivative / f"{stem}_{MNI}_{key}-Toy_stat-mean_timeseries.tsv", signals.add_suffix(suffix))
            outliers = pd.DataFrame({f"framewise_displacement{suffix}": 1 * censored[dummy_count:]})
            write_file(derivative / f"{stem}_outliers.tsv", outliers)
        samples = load(data.draw(st.sampled_from([raw, derivative])), None if key else atlas)
    assert_runs_close(
        samples, [compute_expected_features(make_signals(n), volume_mask=volume_mask) for n in RUN_NUMBERS]
    )


@given(st.data(), draw_stem_formats(), EXTENSIONS)
def test_time_series_layouts(data, stem_format, extension):
    with tempfile.TemporaryDirectory() as root:
        write_raw_metadata(Path(root), data.draw)
        for run in RUN_NUMBERS:
            write_table(Path(root, f"{stem_format.format(run=run, hash='')}_timeseries{extension}"), make_signals(run))
        samples = load(root)
    assert_runs_close(samples, [compute_expected_features(make_signals(run)) for run in RUN_NUMBERS])


@given(st.integers(0, 120), st.permutations(range(12)))
def test_compcor_is_independent_of_numbering_and_column_order(first_number, order):
    table = pd.DataFrame({f"a_comp_cor_{first_number + rank:02}": [rank + 0.5] * 2 for rank in order})
    with tempfile.TemporaryDirectory() as root:
        sidecar = {name: {"Mask": "combined"} for name in sorted(table)}
        confounds = read_confounds(write_file(Path(root, "confounds.tsv"), table), sidecar)
    assert confounds.iloc[0].tolist() == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]


def test_workbooks_are_read_as_sample_tables_and_map_lists(atlas, tmp_path):
    rows, signals = pd.DataFrame({"subject": ["01", "02"], "label": ["go", "stop"], "dataset": "a"}), make_signals(0, 2)
    for index in rows.index:
        write_file(tmp_path / f"{index}.nii", make_bold(signals[index : index + 1]))
    for table in (rows.join(signals), rows.assign(path=["0.nii", "1.nii"])):
        samples = load(write_table(tmp_path / "table.xlsx", table), atlas)
        assert samples.X.equals(signals)
        assert_same_samples(samples, load(write_table(tmp_path / "table.tsv", table), atlas))


def test_text_table_takes_precedence_over_its_workbook(tmp_path):
    write_file(tmp_path / "sub-01_timeseries.tsv", make_signals(0))
    write_file(tmp_path / "sub-01_events.tsv", EVENTS)
    write_file(tmp_path / "sub-01_events.xlsx", "not to be read")
    assert_features_close(load(f"{tmp_path}::tr=2"), compute_expected_features(make_signals(0)))


def test_synchronised_order_is_independent_of_padding(atlas, tmp_path):
    signals, results = make_signals(0, 12), []
    for width in (1, 2):
        rows = pd.DataFrame({"subject": "01", "label": ["go", "stop"] * 6})
        rows["path"] = [f"beta_{index:0{width}}.nii" for index in rows.index]
        for index, path in rows["path"].items():
            write_file(tmp_path / path, make_bold(signals[index : index + 1]))
        results += synchronise_samples(load(write_file(tmp_path / "maps.tsv", rows), atlas))
    assert results[0].X.equals(results[1].X)
