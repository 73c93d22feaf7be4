"""Every command applies the same preprocessing rules, refusals and audit."""

import json
import shutil
from importlib.util import find_spec

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from braintl.data.confounds import MOTION_COLUMNS
from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder
from braintl.workflows import simulate, transfer

REQUIRES_TORCH = pytest.mark.skipif(not find_spec("lightning_fabric"), reason="needs braintl[deep]")
COMMANDS = ["transfer", "predict", "compare", pytest.param("train", marks=REQUIRES_TORCH)]
FAST_OPTIONS = {
    "transfer": ["--noise-draws", 3],
    "compare": ["--methods", "auto", "--repeats", 0, "--jobs", 1],
    "train": ["--epochs", 1, "--frames", 1, "--patch", 4, "--depth", 1, "--no-saliency"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two simulated studies, their atlas, and the results of a transfer from study-a to study-b."""
    root = tmp_path_factory.mktemp("safeguards") / "data"
    simulate(root, SimulationDesign(studies=2, subjects=3, trials=12, regions=10, signal=3))
    transfer(root / "study-a", root / "study-b", root / "results", atlas=root / "atlas.nii.gz", noise_draws=3)
    return root


@pytest.fixture
def run_command(braintl, data, tmp_path):
    """Runs a command on a source and a target. Returns its metrics, or its output if `status` is not 0."""

    def run(command, *options, source=data / "study-a", target=data / "study-b", out="out", status=0):
        atlas = ["--atlas", data / "atlas.nii.gz"]
        studies = {"predict": ["--model", data / "results", "--target", target], "compare": [source, target, *atlas]}
        studies["extract"] = [source, *atlas]
        arguments = studies.get(command, ["--source", source, "--target", target, *atlas])
        arguments += [*FAST_OPTIONS.get(command, []), *options, "--out", tmp_path / out]
        output = braintl(command, *arguments, status=status)
        return output if status or command == "extract" else json.loads((tmp_path / out / "metrics.json").read_text())

    return run


def read_probabilities(out):
    return pd.read_table(out / "predictions.tsv").filter(regex="^p_")


def copy_with_events(study, destination, transform):
    shutil.copytree(study, destination)
    for path in destination.rglob("*_events.tsv"):
        transform(pd.read_table(path)).to_csv(path, sep="\t", index=False)
    return destination


def move_labels(column):
    return lambda events: events.assign(**{column: events["trial_type"], "trial_type": "stimulus"})


@pytest.mark.parametrize("command", COMMANDS)
def test_label_columns_give_the_same_scores(run_command, data, tmp_path, command):
    source = copy_with_events(data / "study-a", tmp_path / "study-a", move_labels("stim_type"))
    target_column = "stim_type" if command == "compare" else "condition"
    target = copy_with_events(data / "study-b", tmp_path / "study-b", move_labels(target_column))
    options = {"predict": ["--label-column", "condition"], "compare": ["--label-column", "stim_type"]}.get(
        command, ["--label-column", "stim_type", "--target-label-column", "condition"]
    )
    actual, expected = run_command(command, *options, source=source, target=target), run_command(command, out="default")
    assert (actual["headline"], actual["classes"]) == (expected["headline"], expected["classes"])


def test_extract_and_predict_keep_the_label_column(run_command, braintl, data, tmp_path):
    source, target = (
        copy_with_events(data / name, tmp_path / name, move_labels("stim_type")) for name in ("study-a", "study-b")
    )
    expected = json.loads((data / "results/metrics.json").read_text())["headline"]
    run_command("extract", "--label-column", "stim_type", source=source, out="tables")
    assert run_command("transfer", source=tmp_path / "tables", out="from-tables")["headline"] == expected
    run_command("transfer", "--label-column", "stim_type", source=source, target=target)
    assert expected in braintl("predict", "--model", tmp_path / "out", "--target", target, "--out", tmp_path / "again")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("role", ["source", "target"])
def test_constant_images_are_refused(run_command, data, tmp_path, command, role):
    constant = shutil.copytree(data / "study-b", tmp_path / "constant")
    for path in constant.rglob("*_bold.nii.gz"):
        image = nib.load(path)
        nib.Nifti1Image(np.full(image.shape, 100, np.float32), image.affine, image.header).to_filename(path)
    role = "target" if command == "predict" else role
    expected = "has no signal" if command == "train" else "constant is constant"
    assert expected in run_command(command, **{role: constant}, status=2)


@pytest.mark.parametrize("command", COMMANDS[:3])
def test_constant_table_is_refused(run_command, data, tmp_path, command):
    regions = pd.read_table(data / "atlas.tsv")["name"]
    table = pd.DataFrame({"subject": np.repeat([1, 2, 3], 8), "label": ["face", "house", "tool", "word"] * 6})
    table.assign(**dict(zip(regions, np.linspace(0.1, 0.9, len(regions)), strict=True))).to_csv(
        tmp_path / "lab.csv", index=False
    )
    assert "lab is constant" in run_command(command, target=tmp_path / "lab.csv", status=2)


@pytest.mark.parametrize("command", ["extract", *COMMANDS])
def test_unusable_cache_or_output_is_refused_before_reading(run_command, tmp_path, command):
    missing = {"source": tmp_path / "missing-study", "target": tmp_path / "missing-target", "status": 2}
    (tmp_path / "file").touch()
    outputs = [
        run_command(command, "--cache", tmp_path / "out/cache", **missing),
        run_command(command, "--cache", tmp_path / "file/cache", **missing),
        run_command(command, out="file/out", **missing),
    ]
    assert all(str(tmp_path) in output and "missing-" not in output for output in outputs), outputs
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_predict_audits_a_decoder(run_command, data, tmp_path):
    metrics = run_command("predict")
    audit = metrics["audit"]
    assert (audit["verdict"], audit["label_blind"], audit["source_permutation"]) == ("significant", True, None)
    assert audit["overlap"] == {"people": [], "data": []} and abs(audit["noise"]["mean"] - 0.25) < 0.05
    assert "shuffled source labels" in metrics["cautions"][0] and "not tested" in metrics["cautions"][0]
    assert '<p class="passed">Audit: significant' in (tmp_path / "out/report.html").read_text()

    rng = np.random.default_rng(0)
    shuffled = copy_with_events(
        data / "study-b", tmp_path / "lab", lambda events: events.assign(trial_type=rng.permutation(events.trial_type))
    )
    assert run_command("predict", target=shuffled, out="shuffled")["audit"]["verdict"] == "not significant"
    assert '<p class="warning">Audit: not significant' in (tmp_path / "shuffled/report.html").read_text()
    audit = run_command("predict", "--same-people", target=data / "study-a", out="training-data")["audit"]
    assert (audit["verdict"], audit["overlap"]["data"]) == ("invalid", ["01", "02", "03"])


def test_predict_audit_detects_a_label_leak(run_command, monkeypatch):
    monkeypatch.setattr("braintl.data.study.Samples.domains", property(lambda samples: samples.table))
    monkeypatch.setattr(TransferDecoder, "predict", lambda self, X, domains: domains["label"].to_numpy())
    assert run_command("predict")["audit"]["verdict"] == "invalid"


def test_audit_states_that_overlap_is_untested_for_a_model_from_arrays(braintl, tmp_path):
    samples = simulate_samples(SimulationDesign(studies=1, subjects=3, regions=8))
    TransferDecoder().fit(samples.X, samples.table["label"], domains=samples.domains).save(tmp_path / "model")
    samples.table[["subject", "session", "label"]].join(samples.X).to_csv(tmp_path / "lab.csv", index=False)
    output = braintl(
        "predict", "--model", tmp_path / "model", "--target", tmp_path / "lab.csv", "--out", tmp_path / "a"
    )
    assert "Nor was overlap" in output


@REQUIRES_TORCH
def test_train_and_predict_audit_a_network(run_command, braintl, data, tmp_path):
    audit = run_command("train")["audit"]
    assert (audit["label_blind"], audit["overlap"], audit["noise"]) == (True, {"people": [], "data": []}, None)
    assert "shuffled source labels and noise were not tested" in audit["summary"]
    braintl("predict", "--model", tmp_path / "out", "--target", data / "study-b", "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again/metrics.json").read_text())["audit"] == audit
    assert run_command("train", "--same-people", target=data / "study-a", out="same")["audit"]["verdict"] == "invalid"


def add_motion(study, destination, seed):
    """Copy `study` as fMRIPrep output with random motion confounds."""
    shutil.copytree(study, destination)
    rng = np.random.default_rng(seed)
    for path in destination.rglob("*_bold.nii.gz"):
        stem = str(path).removesuffix("_bold.nii.gz")
        motion = pd.DataFrame(rng.normal(0, 0.1, (nib.load(path).shape[3], 6)), columns=MOTION_COLUMNS)
        motion.to_csv(f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False)
        path.rename(f"{stem}_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz")
    return destination


@pytest.mark.parametrize("strategy", ["none", "motion24"])
def test_model_inherits_the_settings_of_extracted_sources(run_command, braintl, data, tmp_path, strategy):
    source, target = (add_motion(data / f"study-{name}", tmp_path / name, seed) for seed, name in enumerate("ab"))
    options = ["--confounds", strategy, "--smoothing", 12]
    run_command("transfer", *options, source=source, target=target, out="images")
    run_command("extract", *options, source=source, out="tables")
    metrics = run_command("transfer", source=tmp_path / "tables", target=target)
    assert (metrics["preprocessing"]["confounds"], metrics["preprocessing"]["smoothing"]) == (strategy, 12)
    braintl("predict", "--model", tmp_path / "out", "--target", target, "--out", tmp_path / "again")
    for name in ("out", "again"):
        np.testing.assert_allclose(
            read_probabilities(tmp_path / name), read_probabilities(tmp_path / "images"), atol=1e-5
        )

    without_confounds = ["--model", tmp_path / "out", "--target", data / "study-b", "--out", tmp_path / "other"]
    braintl("predict", *without_confounds, status=2 if strategy == "motion24" else 0)
    braintl("predict", *without_confounds, "--confounds", "none", "--overwrite")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"keep_mean": None, "high_pass": None}),
        (["--method", "raw", "--high-pass", 60], {"keep_mean": True, "high_pass": 60}),
        (["--protocol", "calibrated"], {"keep_mean": False}),
        (["--protocol", "few-shot", "--labelled", "01", "--remove-mean"], {"keep_mean": False}),
    ],
)
def test_model_stores_the_reported_preprocessing(run_command, tmp_path, options, expected):
    reported = run_command("transfer", *options)["preprocessing"]
    assert expected.items() <= reported.items()
    stored = TransferDecoder.load(tmp_path / "out/model").provenance_.preprocessing
    assert vars(stored) == reported | {"outcome_column": None}


def test_calibrated_protocol_refuses_keep_mean(run_command):
    assert "Omit --keep-mean" in run_command("transfer", "--protocol", "calibrated", "--keep-mean", status=2)
