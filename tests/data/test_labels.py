"""Label columns, missing and rare labels, literal labels and subject IDs."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from braintl.data.classes import select_classes
from braintl.data.hierarchy import Groups
from braintl.data.load import find_study, load
from braintl.data.provenance import find_training_subjects
from braintl.data.sampling import Preprocessing
from braintl.data.study import compute_person_key
from braintl.datasets.simulation import SimulationDesign, save_image, write_studies
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.networks.clips import plan_clips, read_clips
from braintl.workflows.auditing import find_stored_overlap


def write_samples(path, labels=("go", "stop"), label_column="label", seed=0, **columns):
    rng, codes = np.random.default_rng(seed), np.resize(np.arange(len(labels)), 120)
    X = 3 * np.eye(10)[codes] + rng.normal(size=(120, 10))
    columns = {"subject": np.repeat(["01", "02", "03", "04", "05"], 24), label_column: np.take(labels, codes)} | columns
    pd.DataFrame(X).add_prefix("region").assign(**columns).to_csv(path, sep="\t", index=False)
    return path


def write_run(root, events):
    directory = root / "sub-01/func"
    directory.mkdir(parents=True)
    signals = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3))).add_prefix("region")
    signals.to_csv(directory / "sub-01_task-a_timeseries.tsv", sep="\t", index=False)
    pd.DataFrame({"onset": [0, 15, 30, 45], "duration": 1} | events).to_csv(
        directory / "sub-01_task-a_events.tsv", sep="\t", index=False
    )
    (root / "task-a_timeseries.json").write_text('{"RepetitionTime": 2}')
    return root


def test_label_column_of_events_survives_extraction(braintl, tmp_path):
    study = write_run(tmp_path / "study", {"stim_type": ["face", "NA", "house", "NaN"], "trial_type": "x"})
    braintl("extract", study, "--label-column", "stim_type", "--out", tmp_path / "out")
    for path in (study, tmp_path / "out"):
        samples = load(path, None, Preprocessing(label_column="stim_type"))
        assert samples.table.label.tolist() == ["face", None, "house", None]
        assert "missing-label-column" not in [note.code for note in samples.notes]


def test_label_column_of_events_matches_in_any_case(tmp_path):
    study = write_run(tmp_path, {"Stim Type": ["face", "house"] * 2})
    assert load(study, None, Preprocessing(label_column="stim_type")).table.label.tolist() == ["face", "house"] * 2


def test_missing_label_column_is_refused_by_predict_and_extract(braintl, tmp_path):
    table = write_samples(tmp_path / "a.tsv")
    samples = load(table)
    TransferDecoder().fit(samples.X, samples.table.label, samples.domains).save(tmp_path / "model")
    for arguments in (["extract", table], ["predict", "--model", tmp_path / "model", "--target", table]):
        output = braintl(*arguments, "--label-column", "lable", "--out", tmp_path / "out", status=2)
        assert "'lable' is not among the columns" in output


def test_study_extracted_without_its_labels_names_the_remedy(braintl, tmp_path):
    study = write_run(tmp_path / "study", {"stim_type": ["face", "house"] * 2})
    braintl("extract", study, "--out", tmp_path / "out")
    with pytest.raises(InputError, match="extract it again with"):
        select_classes(find_study(tmp_path / "out").labels)


@pytest.mark.parametrize("column", ["dataset", "session", "run"])
def test_label_column_does_not_define_the_hierarchy(tmp_path, column):
    samples = load(write_samples(tmp_path / "a.tsv", label_column=column), None, Preprocessing(label_column=column))
    assert samples.table.label.nunique() == 2 and len(samples.domains.drop_duplicates()) == 5


def test_spellings_of_a_session_or_run_id_are_one_session(tmp_path):
    path = write_samples(tmp_path / "a.tsv", session=np.resize(["01", "1"], 120), run=np.resize(["2", "2.0", "3"], 120))
    assert set(load(path).table.session) == {"01_run-2", "01_run-3"}


def test_label_column_of_a_list_of_maps(tmp_path):
    regions = np.arange(8, dtype=np.int16).reshape(2, 2, 2) + 1
    for name in ("atlas", "a", "b"):
        save_image(regions, np.eye(4), tmp_path / f"{name}.nii")
    (tmp_path / "maps.tsv").write_text("path\tsubject\tcontrast\na.nii\t1\theat\nb.nii\t1\tNaN\n")
    samples = load(tmp_path / "maps.tsv", tmp_path / "atlas.nii", Preprocessing(label_column="contrast"))
    assert samples.table.label.tolist() == ["heat", None]


def test_clips_follow_the_label_column_and_skip_log_rows(tmp_path):
    write_studies(tmp_path, SimulationDesign(studies=1, subjects=1, sessions=1, regions=4))
    path = next(tmp_path.rglob("*_events.tsv"))
    events = pd.read_table(path).rename(columns={"trial_type": "stim_type"})
    log_rows = pd.DataFrame({"onset": np.arange(0, events.onset.max() + 5, 2), "duration": 2})
    pd.concat([events, log_rows]).to_csv(path, sep="\t", index=False, na_rep="n/a")
    study = find_study(tmp_path / "study-a", tmp_path / "atlas.nii.gz", Preprocessing(label_column="stim_type"))
    clips = read_clips(study, plan_clips([study], select_classes(study.labels)))
    assert clips.table.label.tolist() == events.stim_type.tolist()


def test_candidate_columns_are_named(tmp_path):
    events = write_run(tmp_path / "study", {"stim_type": [*"abab"], "response_time": [0.4, 0.5, 0.6, 0.5]})
    for path in (events, write_samples(tmp_path / "a.tsv", label_column="stim_type")):
        with pytest.raises(InputError, match=r"could hold them: stim_type\. Select one with label_column"):
            select_classes(find_study(path).labels)


def test_a_numeric_label_column_is_neither_a_feature_nor_a_filter(tmp_path):
    path, preprocessing = write_samples(tmp_path / "a.tsv", (1, 2), "Code"), Preprocessing(label_column="Code")
    samples = load(path, None, preprocessing)
    assert samples.X.shape == (120, 10) and set(samples.table.label) == {"1", "2"}
    with pytest.raises(InputError, match="filter"):
        load(f"{path}::code=1", None, preprocessing)


def test_a_label_column_that_no_study_has_is_rejected(braintl, tmp_path):
    source, target = write_samples(tmp_path / "a.tsv"), write_samples(tmp_path / "b.tsv", seed=1)
    arguments = "--source", source, "--target", target, "--label-column", "stim", "--out", tmp_path / "out"
    assert "'stim' is not among the columns" in braintl("transfer", *arguments, status=2)


def test_missing_value_markers_are_not_labels(tmp_path):
    labels = load(write_samples(tmp_path / "a.tsv", ("na", "NA", "NaN", "None"))).table.label
    assert labels[:4].tolist() == ["na", None, None, "None"]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 80, "b": 79, "c": 1}, "ab"),
        ({"a": 80, "b": 76, "c": 2, "d": 1, "e": 1}, "ab"),
        ({"a": 400, "b": 40, "c": 10}, "abc"),
        ({"a": 2, "b": 2, "c": 1}, "abc"),
        ({"a": 40, "b": 2}, "ab"),
    ],
)
def test_only_rare_labels_are_left_out(counts, expected):
    sources = pd.DataFrame({"dataset": "study", "label": np.repeat(list(counts), list(counts.values()))})
    assert select_classes(sources).names == tuple(expected)
    assert select_classes(sources, list(counts)).names == tuple(counts)


def test_a_misspelling_throughout_one_subject_is_left_out_and_named(braintl, tmp_path):
    labels = ["go", "stpo"] * 12 + ["go", "stop"] * 48
    source, target = write_samples(tmp_path / "a.tsv", label=labels), write_samples(tmp_path / "b.tsv", seed=1)
    braintl("transfer", "--source", source, "--target", target, "--out", tmp_path / "out")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["left_out"] == ["stpo"] and metrics["balanced_accuracy"] > 0.9


def test_case_and_asterisks_distinguish_classes_in_a_saved_model(braintl, tmp_path):
    labels = ("A", "a", "go", "go*")
    source, target = (write_samples(tmp_path / f"{seed}.tsv", labels, seed=seed) for seed in (0, 1))
    rules = [argument for label in labels for argument in ("--class", label)]
    braintl("transfer", "--source", source, "--target", target, *rules, "--out", tmp_path / "fit")
    braintl("predict", "--model", tmp_path / "fit", "--target", target, "--out", tmp_path / "out")
    predictions = pd.read_table(tmp_path / "out/predictions.tsv")
    assert tuple(predictions.label[:4]) == labels and np.mean(predictions.predicted == predictions.label) > 0.85


def test_spellings_of_a_subject_id_are_one_person(tmp_path):
    mixed = write_samples(tmp_path / "a.tsv", subject=np.resize(["01", "1", "2", "002"], 120), dataset="lab")
    samples = load(mixed)
    assert set(samples.table.subject) == {"01", "2"} and samples.table.person.nunique() == 2
    assert len(load(f"{mixed}::sub=1").X) == 60
    other = write_samples(tmp_path / "b.tsv", subject="001", dataset="lab", seed=1)
    assert find_study(other).people < find_study(mixed).people
    stored_key = compute_person_key(f"{find_study(other).manifest.origin}\0lab", "001", normalise=False)
    assert find_training_subjects(load(other), (stored_key,)) == ["001"]
    assert find_stored_overlap(load(other), (stored_key,)).people == ("001",)


@pytest.mark.parametrize("method", ["sstl", "srm", "mdms", "mddl"])
def test_time_locked_methods_accept_runs_that_end_early(tmp_path, method):
    source, target = (
        load(write_samples(tmp_path / f"{seed}.tsv", seed=seed, onset=np.tile(2.0 * np.arange(24), 5)))
        for seed in (0, 1)
    )
    target = replace(target, table=target.table.assign(person=source.table.person))  # mdms needs shared people
    source, target = (
        samples.take((samples.table.onset < 48 - 2 * Groups.from_domains(samples.domains).subject).to_numpy())
        for samples in (source, target)
    )
    decoder = TransferDecoder(method, k=3).fit(source.X, source.table.label, domains=source.domains)
    assert np.mean(decoder.predict(target.X, domains=target.domains) == target.table.label) > 0.9
