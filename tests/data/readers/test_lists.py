"""Tables of samples, lists of maps, and tables of time series."""

import csv
import json
import re

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from studies import (
    EVENTS,
    REGIONS,
    assert_features_close,
    compute_expected_features,
    make_bold,
    make_signals,
    write_atlas,
    write_file,
)

from braintl.data.load import find_study, load
from braintl.data.sampling import Preprocessing
from braintl.data.selection import Filter
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.evaluation.patterns import detect_leaking_features
from braintl.utilities.parallel import ExecutionOptions

ROWS = pd.DataFrame({"subject": ["01", "01", "1", "02"], "label": ["0", "1", "0", "1"]})
SUBJECTS = ["01", "01", "01", "02"]  # each ID in its first spelling
TABLE = ROWS.join(make_signals(0, 4))


def test_a_table_of_samples(tmp_path):
    samples = load(write_file(tmp_path / "betas.tsv", TABLE))
    assert samples.X.equals(make_signals(0, 4))
    assert samples.table[["subject", "label"]].to_numpy().tolist() == ROWS.assign(subject=SUBJECTS).to_numpy().tolist()
    assert set(samples.table["dataset"]) == {"betas"}
    assert samples.table["person"].nunique() == 2  # 01 and 1 are one subject
    assert samples.notes == ()


def test_table_without_labels_is_unlabelled(tmp_path):
    samples = load(write_file(tmp_path / "betas.tsv", TABLE.drop(columns="label")))
    assert samples.X.equals(make_signals(0, 4))
    assert samples.table["label"].isna().all()


def test_a_table_saved_by_excel(tmp_path):
    path = tmp_path / "betas.csv"
    text = TABLE.rename(columns=str.title).to_csv(sep=";", decimal=",", lineterminator="\r\n")
    path.write_bytes(("\ufeff" + text + ";;;;;\r\n").encode())
    samples = load(path)
    assert_array_equal(samples.X, make_signals(0, 4))
    assert samples.table["subject"].tolist() == SUBJECTS


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("trial", [1, 2, 3, 4]),
        ("Response Time", [0.41, 0.52, 0.33, 0.64]),
        ("age", [21.5, 21.5, 30.5, 40.5]),
        ("is_stop", [0, 1, 0, 1]),
        ("comment", ["fine", None, "moved", None]),
        ("trial_type", ["a", "b", "a", "b"]),
        ("scanned", ["2020-01-02"] * 4),
    ],
)
def test_metadata_columns_are_excluded(tmp_path, name, values):
    samples = load(write_file(tmp_path / "betas.tsv", TABLE.assign(**{name: values})))
    assert list(samples.X) == REGIONS
    assert name in str(samples.notes[0])


ATLASES = {
    "numbered": [f"roi_{n}" for n in range(12)],
    "numbers": [str(n) for n in range(12)],
    "sides": [f"area{letter}_{side}" for letter in "abcdefghijklmnop" for side in "LR"],
    "hand-picked": ["FFA", "PPA", "EBA", "LOC", "ACC", "TPJ", "dlPFC", "vmPFC", "SMA", "IPS", "OFA", "Temp_Pole"],
}


@pytest.mark.parametrize("regions", ATLASES)
@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [("pain_rating", 0, 1), ("meanRT", 0, 1), ("RT left", 0, 1), ("wait", 250, 50), ("heat", 46, 2), ("craving", 0, 1)],
)
def test_label_correlated_measure_is_excluded(tmp_path, regions, name, mean, std):
    rng, names = np.random.default_rng(0), [*ATLASES[regions], "Brain-Stem", "preSMA"]
    table = pd.DataFrame(rng.normal(size=(60, len(names))), columns=names).assign(subject="01", label=[0, 1] * 30)
    table[name] = mean + std * (table["label"] + rng.normal(size=60) / 3)
    samples = load(write_file(tmp_path / "betas.tsv", table))
    if (regions, name) == ("hand-picked", "craving"):  # only the labels distinguish it from a region
        assert "craving separates the classes" in str(detect_leaking_features(samples)[0])
    else:
        assert list(samples.X) == names
        assert name in str(samples.notes[0])
    assert name in load(f"{tmp_path / 'betas.tsv'}::features=*").X


@pytest.mark.parametrize(
    "names",
    [
        ["L_IFG", "R_IFG", "L_STN", "R_STN", "L_M1", "R_M1", "L_GPe", "R_GPe", "motor", "midbrain"],
        ["lFFA", "rFFA", "lPPA", "rPPA", "lEBA", "rEBA", "lOFA", "rOFA", "V1", "EVC"],
        [*(f"7Networks_LH_Vis_{n}" for n in range(40)), "NAcc", "vmPFC", "dACC", "STN", "CC_Anterior", "habenula"],
    ],
    ids=["sides and midline", "visual", "an atlas and own regions"],
)
def test_custom_region_names_are_features(tmp_path, names):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, len(names))), columns=names)
    assert list(load(write_file(tmp_path / "betas.tsv", table.assign(subject="01"))).X) == names


def test_numbered_and_lateralised_measures_are_excluded(tmp_path):
    rng, names = np.random.default_rng(0), ATLASES["numbered"]
    measures = {f"rating_{n}": rng.normal(size=60) for n in range(5)} | {"force_left": 150 * rng.normal(size=60)}
    table = pd.DataFrame(rng.normal(size=(60, 12)), columns=names).assign(subject="01", **measures)
    assert list(load(write_file(tmp_path / "betas.tsv", table)).X) == names


def test_saved_model_regions_override_column_exclusion(braintl, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("source", "target"):
        table = pd.DataFrame(rng.normal(size=(60, 12)), columns=ATLASES["numbered"])
        table = table.assign(subject=np.repeat(range(6), 10), label=[0, 1] * 30)
        write_file(tmp_path / f"{name}.tsv", table.assign(wedge=4 * table["label"] + rng.normal(size=60)))
    source, target = load(f"{tmp_path / 'source.tsv'}::features=*"), tmp_path / "target.tsv"
    TransferDecoder().fit(source.X, source.table["label"], source.domains).save(tmp_path / "model")
    assert "wedge" not in load(target).X
    braintl("predict", "--model", tmp_path / "model", "--target", target, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["balanced_accuracy"] > 0.85


def test_regressor_column_in_time_series_is_excluded(tmp_path, capsys):
    table = pd.DataFrame(np.random.default_rng(0).normal(900, 9, (50, 12)), columns=ATLASES["hand-picked"])
    write_file(tmp_path / "sub-1/func/sub-1_task-x_timeseries.tsv", table.assign(faces=np.sin(np.arange(50))))
    write_file(tmp_path / "sub-1/func/sub-1_task-x_events.tsv", EVENTS)
    assert list(load(f"{tmp_path}::tr=2", execution=ExecutionOptions(progress=True)).X) == list(table)
    assert "Columns not used as regions: faces" in capsys.readouterr().err
    assert list(load(f"{tmp_path}::tr=2::features=FFA,f*").X) == ["FFA", "faces"]


def test_real_runs_have_no_excluded_columns(real):
    assert not [scan.path for scan in find_study(real / "pain/odd").manifest.scans if scan.excluded_columns]


@pytest.mark.parametrize("atlas", ["aal", "mist122", "schaefer100"])
def test_every_region_of_a_real_atlas_is_a_feature(real, tmp_path, atlas):
    maps = load(real / "rejection/target.tsv", real / f"atlases/{atlas}.nii.gz")
    assert list(load(write_file(tmp_path / "betas.tsv", maps.table[["subject"]].join(maps.X))).X) == list(maps.X)


def test_constant_and_integer_features_are_kept(tmp_path):
    assert list(load(write_file(tmp_path / "a.tsv", TABLE.assign(vermis=0))).X) == REGIONS
    assert list(load(write_file(tmp_path / "b.tsv", TABLE.round())).X) == REGIONS


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.drop(columns="subject"), "no 'subject' column"),
        (TABLE.assign(subject=["01", None, "02", "02"]), "row 2 below the header: the subject is missing"),
        (TABLE.assign(session=["a", "a", None, "b"]), "row 3 below the header: the session is missing"),
        (TABLE.assign(cuneus=[1.5, 2.5, "#DIV/0!", 1]), "row 3 below the header, column 'cuneus'"),
        (TABLE.assign(cuneus=[1.5, np.inf, 2, 1]), "not a finite number"),
        (ROWS.join(make_signals(0, 3)), "row 4 below the header: every feature is missing"),
        (TABLE.assign(subject=["01", "02", "03", "Total"]), "is a summary"),
        (ROWS, "no feature columns"),
        (TABLE[:0], "no rows"),
    ],
)
def test_unusable_tables(tmp_path, table, cause):
    with pytest.raises(InputError, match=f"betas.tsv.*{cause}"):
        load(write_file(tmp_path / "betas.tsv", table))


def test_table_filters_and_people(tmp_path):
    path = write_file(tmp_path / "betas.tsv", TABLE.assign(subject="01", dataset=list("aabb"), run=[1, 2, 1, 2]))
    samples = load(f"{path}::run=2")
    assert_array_equal(samples.X, make_signals(0, 4)[1::2])
    assert samples.table[["dataset", "subject", "session"]].to_numpy().tolist() == [["a", "01", "2"], ["b", "01", "2"]]
    assert find_study(f"{path}::run=1").people == set(samples.table["person"])
    assert not find_study(f"{path}::dataset=a").people & find_study(f"{path}::dataset=b").people
    for filters, cause in [("sub=07", "It has sub=01"), ("label=0", "Use classes"), ("tr=2", "does not apply")]:
        with pytest.raises(InputError, match=cause):
            load(f"{path}::{filters}")


@given(st.integers(0, 30), st.integers(0, 30), st.integers(0, 30), st.integers(1, 4))
def test_ranges_ignore_padding(low, high, value, width):
    assert Filter("run", (f"{low}-{high:02}",)).accepts(str(value).zfill(width)) == (low <= value <= high)


def write_maps(root):
    paths = [f"maps/sub-{subject}/{row}.nii.gz" for row, subject in enumerate(ROWS["subject"])]
    for row, path in enumerate(paths):
        write_file(root / path, nib.four_to_three(make_bold(make_signals(0, 4)))[row])
    return ROWS.assign(path=paths)


def test_a_list_of_maps(tmp_path, monkeypatch):
    atlas, table = write_atlas(tmp_path), write_maps(tmp_path / "study")
    write_file(tmp_path / "study/all.tsv", table.assign(age=30))
    write_file(tmp_path / "first.tsv", table[:2].assign(path="study\\" + table["path"]))
    monkeypatch.chdir(tmp_path)
    samples = load("study/all.tsv", atlas)
    assert samples.X.equals(make_signals(0, 4))
    assert samples.table["path"].tolist() == table["path"].tolist()
    assert find_study("first.tsv", atlas).people == set(samples.table["person"][:2])
    assert find_study("study/all.tsv::subject=02", atlas).people == set(samples.table["person"][3:])
    assert not load("study/all.tsv", atlas, Preprocessing(smoothing=12)).X.equals(samples.X)
    with pytest.raises(InputError, match="Pass atlas"):
        load("study/all.tsv")


def test_map_list_errors_are_collected(tmp_path):
    table = write_maps(tmp_path)
    (tmp_path / table["path"][0]).unlink()
    write_file(tmp_path / table["path"][1], make_bold(make_signals(0)))
    with pytest.raises(InputError, match=r"(?s)3 problems.*3\.nii\.gz more than once.*does not exist.*60 volumes"):
        find_study(write_file(tmp_path / "maps.tsv", pd.concat([table, table[3:]])), write_atlas(tmp_path))


def write_time_series(root, **runs):
    write_file(root / "events.tsv", EVENTS)
    for subject, values in runs.items():
        write_file(root / f"sub-{subject}_timeseries.tsv", values)
    return f"{root}::tr=2"


def test_regions_are_matched_by_name(tmp_path):
    values = make_signals(0)
    data = write_time_series(
        tmp_path, a=values, b=values[["vermis", "insula"]].assign(time=np.arange(60) * 2.0), c=values.assign(cuneus=0)
    )
    assert_features_close(load(f"{data}::sub=a"), compute_expected_features(values))
    expected = compute_expected_features(values).assign(cuneus=np.nan)
    assert_features_close(load(data), pd.concat([compute_expected_features(values), expected, expected]))


def test_task_columns_in_time_series_are_excluded(tmp_path):
    samples = load(
        write_time_series(tmp_path, a=make_signals(0).assign(stop_on=np.arange(60) // 10 % 2, remarks="checked"))
    )
    assert_features_close(samples, compute_expected_features(make_signals(0)))
    assert "remarks, stop_on" in str(samples.notes[0])


def test_missing_volume_preserves_timing(tmp_path):
    volume_mask = np.arange(60) != 20
    assert_features_close(
        load(write_time_series(tmp_path, a=make_signals(0)[volume_mask].reindex(range(60)))),
        compute_expected_features(make_signals(0), volume_mask=volume_mask),
    )


def test_runs_with_different_regions_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"sub-b_timeseries\.tsv has the regions x, y, z"):
        find_study(
            write_time_series(tmp_path, a=make_signals(0), b=make_signals(0).set_axis(list("xyz"), axis="columns"))
        )


LONG_TABLE = pd.DataFrame({"subject": np.repeat(["01", "02"], 20), "label": ["warm", "hot"] * 20}).join(
    make_signals(0, 40)
)


@pytest.mark.parametrize(
    "table",
    [
        LONG_TABLE.assign(heat=[44.3, 47.3] * 20),
        LONG_TABLE.round().assign(heat=[0, 1] * 20, **dict.fromkeys(REGIONS, range(40))),
        LONG_TABLE.assign(heat=range(40)),
    ],
)
def test_numeric_label_code_is_excluded(tmp_path, table):
    path = write_file(tmp_path / "betas.tsv", table)
    assert_array_equal(load(path).X, table[REGIONS])
    assert_array_equal(load(f"{path}::heat={table['heat'][1]}").X, table[REGIONS][table["heat"] == table["heat"][1]])


def test_numbered_integer_columns_are_kept_unless_categorical(tmp_path):
    table = LONG_TABLE.rename(columns=dict(zip(REGIONS, ["V1", "V2", "V3"], strict=True)))
    table = table.assign(V4=np.arange(40) * 7 % 41, V5=[0, 1] * 20)
    assert_array_equal(load(write_file(tmp_path / "betas.tsv", table)).X, table[["V1", "V2", "V3", "V4"]])


def test_features_can_be_named(tmp_path):
    table = LONG_TABLE.assign(count=range(40), latency=np.linspace(0.1, 0.9, 40), path="a.nii")
    path = write_file(tmp_path / "betas.tsv", table)
    assert_array_equal(load(f"{path}::features=c*,insula::sub=02").X, table[["insula", "cuneus", "count"]][20:])
    for data, cause in [(f"{path}::features=insula,amygdala", "no features=amygdala"), (path, "::features=")]:
        with pytest.raises(InputError, match=cause):
            load(data)


def test_exact_label_column_name_takes_precedence(tmp_path):
    table = LONG_TABLE.rename(columns={"label": "trial_type"}).assign(TrialType=range(40))
    samples = load(write_file(tmp_path / "betas.tsv", table))
    assert samples.table["label"].tolist() == LONG_TABLE["label"].tolist()
    assert list(samples.X) == REGIONS


def test_tables_as_r_writes_them(tmp_path):
    path = tmp_path / "betas.tsv"
    table = TABLE.set_axis(list("1234"))
    table.to_csv(path, sep="\t", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    assert_array_equal(load(path).X, make_signals(0, 4))
    assert load(path).table["subject"].tolist() == SUBJECTS
    table.to_csv(path, sep=" ", index=False)
    with pytest.raises(InputError, match="spaces between its columns"):
        load(path)


def test_tables_with_one_dataset_share_person_keys(tmp_path):
    first, same_dataset, other_dataset = (
        write_file(tmp_path / f"{n}.tsv", TABLE.assign(dataset=name)) for n, name in enumerate("aab")
    )
    assert find_study(first).people == find_study(same_dataset).people
    assert not find_study(first).people & find_study(other_dataset).people


def test_image_column_is_detected_and_covariates_are_ignored(tmp_path):
    atlas, table = write_atlas(tmp_path), write_maps(tmp_path).rename(columns={"path": "file"})
    assert load(write_file(tmp_path / "a.tsv", table.assign(score=[0.1, 0.7, 0.2, 0.9])), atlas).X.equals(
        make_signals(0, 4)
    )
    assert load(write_file(tmp_path / "b.tsv", table.join(make_signals(1, 4))), atlas).X.equals(make_signals(1, 4))
    with pytest.raises(InputError, match="Pass atlas"):
        load(write_file(tmp_path / "c.tsv", table))


def test_dataset_column_separates_lists_in_one_directory(tmp_path):
    atlas, table = write_atlas(tmp_path), write_maps(tmp_path).assign(subject="01")
    people = [find_study(write_file(tmp_path / "a.tsv", table.assign(dataset=name)), atlas).people for name in "ab"]
    assert not people[0] & people[1]


def test_duplicate_run_errors_are_reported_once(tmp_path):
    write_time_series(tmp_path / "my study", **dict.fromkeys("abcde", make_signals(0)))
    with pytest.raises(InputError) as error:
        find_study(tmp_path / "my study")
    assert str(error.value).count("no repetition time") == 1
    assert all(f"sub-{subject}_timeseries.tsv" in str(error.value) for subject in "abcde")


def test_skipped_run_warning_is_printed(tmp_path, capsys):
    data = write_time_series(tmp_path / "study", a=make_signals(0))
    write_file(tmp_path / "study/sub-b_events.tsv", EVENTS)
    (tmp_path / "out").mkdir()
    find_study(data).extract(tmp_path / "out", ExecutionOptions(progress=True))
    assert re.search("study: Not read.*sub-b", capsys.readouterr().err)
