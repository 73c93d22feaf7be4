"""The stored format of `extract`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from studies import EVENTS, assert_same_samples, make_motion, write_atlas, write_file, write_fmriprep, write_raw_study
from test_lists import TABLE, write_maps

from braintl.data.load import find_study, load
from braintl.data.sampling import SAMPLINGS, Preprocessing
from braintl.errors import InputError


def extract_study(study, output_directory):
    output_directory.mkdir(parents=True)
    study.extract(output_directory)
    return output_directory


@pytest.fixture
def study(tmp_path):
    study = write_raw_study(tmp_path / "study", runs=[1])
    derivative = write_fmriprep(study / "derivatives/fmriprep", runs=[1], sidecar={"StartTime": 0.9})
    write_file(study / "dataset_description.json", {"Simulated": True})
    write_file(
        study / "sub-01/func/sub-01_task-stop_run-01_events.tsv",
        EVENTS.assign(trial_type=["=1+1", "-a", "01", None, "é"]),
    )
    table = make_motion(1).assign(non_steady_state_outlier00=1 * (np.arange(60) == 0))
    table.loc[30:, "trans_x"] += 2
    write_file(derivative / "sub-01/func/sub-01_task-stop_run-1_desc-confounds_timeseries.tsv", table)
    return study


def test_extracted_tables_reproduce_the_image_samples(study, tmp_path):
    atlas = write_atlas(tmp_path)
    output_directory = extract_study(find_study(study, atlas), tmp_path / "out")
    for sampling, strategy in zip(SAMPLINGS, ["auto", "motion-scrubbing", "none"], strict=True):
        settings = Preprocessing(sampling, confounds=strategy)
        assert_same_samples(load(output_directory, None, settings), load(study, atlas, settings))
    assert load(output_directory).simulated
    assert str(tmp_path) not in "".join(path.read_text() for path in output_directory.rglob("*.*"))

    moved = shutil.move(output_directory, tmp_path / "elsewhere")
    assert_same_samples(load(moved / "sub-02", atlas), load(f"{study}::sub=02", atlas))
    assert_same_samples(load(extract_study(find_study(moved), study / "derivatives/again")), load(study, atlas))


def test_extraction_settings_are_stored(study, tmp_path):
    atlas, settings = write_atlas(tmp_path), Preprocessing(confounds="motion-scrubbing", smoothing=12)
    output_directory = extract_study(find_study(study, atlas, settings), tmp_path / "out")
    assert_same_samples(load(output_directory), load(study, atlas, settings))
    assert "smoothed" not in " ".join(map(str, load(output_directory, None, settings).notes))
    assert "extracted with 12 mm" in str(load(output_directory, None, Preprocessing(smoothing=4)).notes[-1])


def test_lists_and_tables_round_trip(tmp_path):
    atlas = write_atlas(tmp_path)
    tables = {"maps": write_maps(tmp_path).assign(dataset=list("aabb")), "betas": TABLE.assign(onset=0.5, label=None)}
    for name, table in tables.items():
        path = write_file(tmp_path / f"{name}.tsv", table)
        output_directory = extract_study(find_study(path, atlas), tmp_path / f"{name}-out")
        assert_same_samples(load(output_directory), load(path, atlas))
        assert_same_samples(load(output_directory / "samples.tsv"), load(path, atlas))
        assert load(f"{output_directory}::sub=02").table["subject"].tolist() == ["02"]


# Format 1, as the first release wrote it. Later releases must read exactly these bytes: never edit them.
DESCRIPTION = """{"Name": "study", "BIDSVersion": "1.9.0", "DatasetType": "derivative",
"GeneratedBy": [{"Name": "braintl", "Version": "0.1.0"}], "Simulated": true,
"Braintl": {"Format": 1, "Origin": "0123456789abcdef0123456789abcdef", "Confounds": "none", "Smoothing": 6.0,
"Notes": ["Signals come from fmriprep."]}}"""
COVERAGE = "Node\tcoverage\ninsula\t0.5\nvermis\t0.0\n"
RUN = {
    "timeseries.tsv": (
        "insula\tvermis\n90.0\tn/a\n1.0\tn/a\n4.0\tn/a\nn/a\tn/a\n2.0\tn/a\n8.0\tn/a\n5.0\tn/a\n7.0\tn/a\n"
    ),
    "timeseries.json": '{"RepetitionTime": 2.0, "StartTime": 1.0}',
    "events.tsv": "onset\tduration\ttrial_type\n2.0\t1.0\t'-go\n10.0\tn/a\tn/a\n",
    "desc-confounds_timeseries.tsv": "non_steady_state_outlier00\n1.0\n0.0\n0.0\n0.0\n0.0\n0.0\n0.0\n0.0\n",
    "outliers.tsv": "outlier\n0\n0\n0\n1\n0\n0\n0\n0\n",
    "coverage.tsv": COVERAGE,
}
SAMPLES = "subject\tsession\tlabel\tpath\tinsula\tvermis\n01\t1\theat\tmaps/a.nii\t0.25\tn/a\n"
PERSON = "d6f3cbf00fea4d74cc92a331"  # the key that the first release's models store for subject 01


def test_format_1_runs(tmp_path):
    write_file(tmp_path / "dataset_description.json", DESCRIPTION)
    for name, text in RUN.items():
        write_file(tmp_path / f"sub-01/ses-a/func/sub-01_ses-a_task-stop_{name}", text)
    (scan,) = find_study(tmp_path).manifest.scans
    assert (scan.tr, scan.start_time, np.flatnonzero(~scan.volume_mask).tolist()) == (2, 1, [0, 3])

    samples = load(tmp_path, None, Preprocessing("volume", lag=0))
    assert samples.table["onset"].tolist() == [3, 5, 9, 11, 13, 15]
    assert samples.table["label"].tolist() == ["-go"] * 3 + [None] * 3
    assert samples.table.loc[0, ["subject", "session", "person"]].tolist() == [
        "01",
        "ses-a_task-stop",
        samples.person_aliases[PERSON],
    ]
    assert_allclose(samples.X.mean(), [4.5, np.nan])
    assert (samples.coverage, samples.simulated) == ({"insula": 0.5, "vermis": 0}, True)
    assert "Signals come from fmriprep." in str(samples.notes[0])


def test_format_1_samples(tmp_path):
    for name, text in {
        "dataset_description.json": DESCRIPTION,
        "samples.tsv": SAMPLES,
        "coverage.tsv": COVERAGE,
    }.items():
        write_file(tmp_path / name, text)
    samples = load(tmp_path)
    assert samples.X.equals(pd.DataFrame({"insula": [0.25], "vermis": np.nan}))
    assert samples.table.iloc[0].tolist() == [
        tmp_path.name,
        "01",
        "1",
        samples.person_aliases[PERSON],
        "heat",
        "maps/a.nii",
    ]
    assert (samples.coverage, samples.simulated) == ({"insula": 0.5, "vermis": 0}, True)


@pytest.mark.parametrize(
    ("change", "cause"), [({"Format": 2}, "Upgrade braintl"), ({"Format": "1"}, "damaged"), ({"Origin": 5}, "damaged")]
)
def test_unsupported_formats_are_rejected(tmp_path, change, cause):
    description = json.loads(DESCRIPTION)
    write_file(tmp_path / "dataset_description.json", {"Braintl": description["Braintl"] | change})
    with pytest.raises(InputError, match=cause):
        load(tmp_path)
