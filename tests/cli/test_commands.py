"""The commands, from files to outputs."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from braintl.data.load import load
from braintl.data.sampling import SAMPLINGS, Preprocessing
from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder
from braintl.method_registry import list_methods
from braintl.workflows import simulate

FAST_AUDIT = ["--noise-draws", "3"]


def read_tsv(path):
    return pd.read_csv(path, sep="\t", dtype={"subject": str}, keep_default_na=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated") / "data"
    simulate(directory, SimulationDesign(subjects=4, trials=16, regions=24, signal=2))
    return directory


@pytest.fixture
def transfer(braintl, data, tmp_path):
    """Runs study-a → study-c with more options, and returns the results directory."""

    def run_transfer(*options, target=data / "study-c", out="out", status=0):
        studies = ["--source", data / "study-a", "--target", target, "--atlas", data / "atlas.nii.gz"]
        output = braintl("transfer", *studies, "--out", tmp_path / out, *FAST_AUDIT, *options, status=status)
        return output if status else tmp_path / out

    return run_transfer


def copy_with_events(study, copy, transform):
    shutil.copytree(study, copy)
    for path in copy.rglob("*_events.tsv"):
        transform(pd.read_csv(path, sep="\t")).to_csv(path, sep="\t", index=False)
    return copy


def shuffle_labels(events):
    return events.assign(trial_type=np.random.default_rng(0).permutation(events.trial_type.to_numpy()))


def test_transfer_writes_all_outputs_and_predict_reproduces_them(transfer, braintl, data, tmp_path):
    out = transfer("--source", data / "study-b")
    metrics, predictions = json.loads((out / "metrics.json").read_text()), read_tsv(out / "predictions.tsv")
    recalls = (predictions.label == predictions.predicted).groupby(predictions.label).mean()
    assert metrics["balanced_accuracy"] == pytest.approx(recalls.mean())
    assert metrics["chance"] < metrics["interval"][0] < metrics["balanced_accuracy"] < metrics["interval"][1]
    assert {"raw", "standardised", "order alone"} <= set(metrics["baselines"])
    assert [row["source"] for row in metrics["source_gains"]] == ["study-a", "study-b"]
    assert list(predictions)[:5] == ["dataset", "subject", "session", "onset", "predicted"]
    assert len(predictions) == sum(len(read_tsv(path)) for path in (data / "study-c").rglob("*_events.tsv"))

    page = (out / "report.html").read_text()
    assert "simulated" in page and f"{metrics['balanced_accuracy']:.3f}" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))

    patterns, planted = read_tsv(out / "patterns.tsv"), read_tsv(data / "planted-patterns.tsv")
    assert np.corrcoef(patterns.face, planted.face - planted[metrics["classes"]].mean(axis=1))[0, 1] > 0.7
    in_region = nib.load(data / "atlas.nii.gz").get_fdata() == 5
    np.testing.assert_allclose(
        nib.load(out / "patterns.nii.gz").get_fdata()[in_region][0], patterns.iloc[4, 1:].astype(float), atol=1e-6
    )

    braintl("predict", "--model", out / "model", "--target", data / "study-c", "--out", tmp_path / "again")
    assert (tmp_path / "again/predictions.tsv").read_text() == (out / "predictions.tsv").read_text()
    braintl(*shlex.split(metrics["command"])[1:], "--overwrite")
    assert json.loads((out / "metrics.json").read_text()) == metrics


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_shuffled_or_deleted_target_labels_change_no_prediction(transfer, data, tmp_path, sampling):
    options = ["--sampling", sampling, "--class", "face", "--class", "house"]
    transforms = {
        "same": lambda events: events,
        "shuffled": shuffle_labels,
        "deleted": lambda events: events.drop(columns="trial_type"),
    }
    output_directories = [
        transfer(
            *options, target=copy_with_events(data / "study-c", tmp_path / name / "lab", transform), out=f"{name}-out"
        )
        for name, transform in transforms.items()
    ]
    first, *others = (read_tsv(out / "predictions.tsv").filter(regex="^(?!.*label)") for out in output_directories)
    assert all(first.equals(other) for other in others)
    assert json.loads((output_directories[2] / "metrics.json").read_text())["balanced_accuracy"] is None
    assert "label" not in read_tsv(output_directories[2] / "predictions.tsv")
    assert "no score" in (output_directories[2] / "report.html").read_text()


def test_merged_classes_and_excluded_labels(transfer):
    out = transfer("--class", "alive=FACE", "--class", "made=ho*,tool", "--method", "hpca")
    metrics, predictions = json.loads((out / "metrics.json").read_text()), read_tsv(out / "predictions.tsv")
    assert (metrics["classes"], metrics["left_out"]) == (["alive", "made"], ["word"])
    excluded_rows = predictions[predictions.original_label == "word"]
    assert set(excluded_rows.label) == {"n/a"} and set(excluded_rows.predicted) <= {"alive", "made"}
    assert any("support vectors" in caution for caution in metrics["cautions"])
    assert not (out / "patterns.tsv").exists()


def test_few_shot_scores_unlabelled_subjects_and_reports_learning_curve(transfer):
    out = transfer("--protocol", "few-shot", "--labelled", "1,02")
    metrics = json.loads((out / "metrics.json").read_text())
    assert set(read_tsv(out / "predictions.tsv").subject) == {"03", "04"}
    assert metrics["protocol"] == "few-shot"
    assert [row["labelled_subjects"] for row in metrics["learning_curve"]] == [0, 1, 2]
    assert metrics["learning_curve"][-1]["sources_and_target"] == pytest.approx(metrics["balanced_accuracy"])


def test_calibrated_decodes_the_later_runs(transfer):
    out = transfer("--protocol", "calibrated")
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["protocol"] == "calibrated" and metrics["balanced_accuracy"] > 0.45
    assert read_tsv(out / "predictions.tsv").session.str.endswith("run-2").all()


def test_shared_people_require_same_people_flag(transfer, data, tmp_path):
    copy = shutil.copytree(data / "study-a", tmp_path / "copy")
    for target in (f"{data}/study-a::run=2", copy):
        assert "--same-people" in transfer(target=target, status=2)
    assert not (tmp_path / "out").exists()
    out = transfer("--same-people", target=f"{data}/study-a::run=2")
    assert json.loads((out / "metrics.json").read_text())["same_people"]
    assert "same people" in (out / "report.html").read_text()


def test_existing_output_is_preserved_on_error(transfer, braintl, data):
    out = transfer()
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert "--overwrite" in transfer(status=2)
    assert "No source label" in transfer("--overwrite", "--class", "cat", "--class", "dog", status=2)
    arguments = ["--model", out / "model", "--target", data / "study-c", "--out", out, "--overwrite"]
    assert "would be lost" in braintl("predict", *arguments, status=2)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "best"], "one of auto"),
        (["--sampling", "block"], "trial, window, volume"),
        (["--high-pass", "0.008"], "not hertz"),
        (["--labelled", "01"], "--protocol few-shot"),
        (["--source", "nowhere"], "nowhere"),
    ],
)
def test_invalid_options_exit_2_with_remedy(transfer, options, message):
    assert message in transfer(*options, status=2)


def test_class_rules_map_different_target_labels(transfer, data, tmp_path):
    german = {"face": "Gesicht", "house": "Haus", "tool": "Werkzeug", "word": "Wort"}
    target = copy_with_events(data / "study-c", tmp_path / "lab", lambda events: events.replace(german))
    assert "Gesicht" in transfer(target=target, status=2)
    out = transfer("--class", "face=face,gesicht", "--class", "house=house,haus", target=target)
    assert json.loads((out / "metrics.json").read_text())["balanced_accuracy"] > 0.7


def test_a_model_from_python_decodes_a_table(braintl, tmp_path):
    samples = simulate_samples(SimulationDesign(studies=2, subjects=3, regions=8))
    source, target = (samples.take((samples.table.dataset == name).to_numpy()) for name in ("study-a", "study-b"))
    decoder = TransferDecoder().fit(source.X, source.table.label, source.domains)
    decoder.save(tmp_path / "model")
    target.table[["subject", "session"]].join(target.X.iloc[:, ::-1]).to_csv(tmp_path / "lab.csv", index=False)
    braintl("predict", "--model", tmp_path / "model", "--target", tmp_path / "lab.csv", "--out", tmp_path / "out")
    assert list(read_tsv(tmp_path / "out/predictions.tsv").predicted) == list(decoder.predict(target.X, target.domains))


def test_zero_signal_images_are_at_chance(braintl, tmp_path):
    braintl("simulate", tmp_path / "null", "--signal", "0", "--studies", "2", "--regions", "16")
    root = tmp_path / "null"
    braintl(
        "transfer",
        "--source",
        root / "study-a",
        "--target",
        root / "study-b",
        "--atlas",
        root / "atlas.nii.gz",
        "--out",
        tmp_path / "out",
    )
    lower, upper = json.loads((tmp_path / "out/metrics.json").read_text())["interval"]
    assert lower < 0.25 < upper < 0.35


def list_imported_modules(*arguments):
    code = "import atexit, sys; from braintl.cli.main import main; atexit.register(lambda: print(*sys.modules)); main()"
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    return set(process.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("command", [[], ["transfer"], ["train"]])
def test_help_imports_no_heavy_library(command):
    assert not {"numpy", "pandas", "torch"} & list_imported_modules(*command, "--help")


def test_transfer_and_predict_import_no_network_library(data, tmp_path):
    studies = ["--target", data / "study-c", "--atlas", data / "atlas.nii.gz"]
    modules = list_imported_modules(
        "transfer", "--source", data / "study-a", *studies, *FAST_AUDIT, "--out", tmp_path / "a"
    )
    modules |= list_imported_modules("predict", "--model", tmp_path / "a", *studies, "--out", tmp_path / "b")
    assert "sklearn" in modules and not {"torch", "lightning_fabric"} & modules


def test_a_model_from_extracted_tables_decodes_images_with_their_smoothing(braintl, data, tmp_path):
    atlas = ["--atlas", data / "atlas.nii.gz"]
    for name in "ac":
        braintl("extract", data / f"study-{name}", *atlas, "--smoothing", "15", "--out", tmp_path / name)
    braintl("transfer", "--source", tmp_path / "a", "--target", tmp_path / "c", "--out", tmp_path / "out", *FAST_AUDIT)
    predict = ["predict", "--model", tmp_path / "out", "--target", data / "study-c", "--out", tmp_path / "again"]
    assert "--atlas" in braintl(*predict, status=2)
    braintl(*predict, *atlas)
    first, repeated = (read_tsv(tmp_path / out / "predictions.tsv") for out in ("out", "again"))
    np.testing.assert_allclose(repeated.p_face, first.p_face, atol=1e-6)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_predictions_of_every_method_are_independent_of_target_labels(data, tmp_path, sampling):
    def load_study(study):
        return load(f"{study}::sub=1-3", data / "atlas.nii.gz", Preprocessing(sampling))

    transforms = {"shuffled": shuffle_labels, "deleted": lambda events: events.drop(columns="trial_type")}
    source, target = load_study(data / "study-a"), load_study(data / "study-c")
    others = [
        load_study(copy_with_events(data / "study-c", tmp_path / name, transform))
        for name, transform in transforms.items()
    ]
    for method in list_methods(is_time_locked=False):
        fitted = TransferDecoder(method, k=5, epochs=2).fit(source.X, source.table.label, source.domains)
        expected = fitted.predict_proba(target.X, target.domains)
        for other in others:
            np.testing.assert_array_equal(fitted.predict_proba(other.X, other.domains), expected)
