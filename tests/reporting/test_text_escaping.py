"""Names of classes, subjects, regions and studies are escaped in every page, figure, table and terminal."""

import base64
import csv
import io
import json
import os
import re
import shlex
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest

from braintl.cli.options import print_lines
from braintl.datasets.simulation import CLASSES, SimulationDesign
from braintl.workflows import simulate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a missing glyph, or a layout that collapses

LONG_NAME = "前頭前野 " + "W" * 90
LABELS = ["<script>x</script>", "=1+1", "_$a$ [/x] \x1b[2J", f"{LONG_NAME} 1"]
SUBJECTS = ["=1+1", "$脳$ [red]", "<script>"]
REGIONS = [*LABELS, f"{LONG_NAME} 2", '@say "hi", a;b', "a\tb", "region"]
STUDIES = ["=<b>$a$ [red]", "_مصدر أول"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("names") / "my data $HOME"
    simulate(directory, SimulationDesign(studies=2, subjects=3, sessions=1, trials=24, regions=len(REGIONS), signal=3))
    names = pd.DataFrame({"index": range(1, len(REGIONS) + 1), "name": REGIONS})
    names.to_csv(directory / "atlas.tsv", sep="\t", index=False)
    for path in directory.rglob("*_events.tsv"):
        pd.read_table(path).replace(dict(zip(CLASSES, LABELS, strict=True))).to_csv(path, sep="\t", index=False)
    for path in sorted(directory.rglob("sub-*"), reverse=True):  # files before their directories
        path.rename(path.with_name(f"sub-{SUBJECTS[int(path.name[4:6]) - 1]}{path.name[6:]}"))
    for study, name in zip(sorted(directory.glob("study-*")), STUDIES, strict=True):
        study.rename(directory / name)
    return *(directory / name for name in STUDIES), ["--atlas", directory / "atlas.nii.gz"]


def escape_names(names):
    return [name.replace("\x1b", "\\x1b") for name in names]


class ReportParser(HTMLParser):
    """A report's text, and the labels in each of its figures."""

    def __init__(self, out):
        super().__init__()
        self.text, self.figures = "", {}
        self.feed((out / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "b")
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(dict(attributes)["src"].split(",")[1]))
            self.figures[dict(attributes)["alt"]] = {text.text for text in svg.findall(".//{*}text")}

    def handle_data(self, text):
        self.text += text


def read_cells(path):
    """Return each column's cells as a spreadsheet shows them, after asserting that none is a formula."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t", strict=True))
    assert not [cell for row in rows for cell in row if re.match(r"\s*([=+@]|-\D)", cell)]
    return {name: {cell.removeprefix("'") for cell in column} for name, *column in zip(*rows, strict=True)}


def check_report(out, output):
    """Check the invariants of any results directory, and return its parsed report."""
    page, metrics = ReportParser(out), json.loads((out / "metrics.json").read_text(encoding="utf-8"))
    assert metrics["classes"] == sorted(LABELS) and str(out) in shlex.split(metrics["command"])
    assert all(name in page.text for name in [*escape_names(LABELS), STUDIES[1]])
    assert "\x1b" not in output + page.text and STUDIES[1] in output
    assert all(map(read_cells, out.glob("*.tsv")))
    return page


def check_predictions(out, output):
    page, predictions = check_report(out, output), read_cells(out / "predictions.tsv")
    assert all(name in output for name in escape_names(LABELS))
    assert (predictions["label"], predictions["subject"]) == (set(LABELS), set(SUBJECTS))
    assert predictions["dataset"] == {STUDIES[1]} and {f"p_{name}" for name in LABELS} < set(predictions)
    assert set(SUBJECTS) < page.figures["Subjects"] and set(escape_names(LABELS[:3])) < page.figures["Confusion matrix"]
    return page


def test_names_are_escaped_in_extract_transfer_and_predict(braintl, data, tmp_path):
    source, target, atlas = data
    for study in (source, target):
        assert f"Extracting {study.name}" in braintl("extract", study, *atlas, "--out", tmp_path / study.name)
    assert all(map(read_cells, tmp_path.rglob("*.tsv")))

    out, predict_out = tmp_path / "<out> 脳", tmp_path / "again"
    studies = ["--source", tmp_path / source.name, "--target", tmp_path / target.name]
    page = check_predictions(out, braintl("transfer", *studies, "--noise-draws", 3, "--out", out))
    assert set(STUDIES) < page.figures["Alignment"]
    assert {label[-2:] for label in page.figures["Patterns"] if "…" in label} == {" 1", " 2"}
    assert read_cells(out / "patterns.tsv")["region"] == set(REGIONS)

    check_predictions(predict_out, braintl("predict", "--model", out, "--target", target, *atlas, "--out", predict_out))
    assert read_cells(predict_out / "predictions.tsv")["predicted"] == read_cells(out / "predictions.tsv")["predicted"]


def test_names_are_escaped_in_compare(braintl, data, tmp_path):
    *studies, atlas = data
    fast_options = ["--methods", "raw,standardised", "--repeats", 1, "--jobs", 1]
    page = check_report(
        tmp_path / "out", braintl("compare", *studies, *atlas, *fast_options, "--out", tmp_path / "out")
    )
    assert set(STUDIES) < page.figures["Gains with one source"] and set(STUDIES) < page.figures["Each case"]
    subjects = read_cells(tmp_path / "out/subjects.tsv")
    assert (subjects["sources"], subjects["target"], subjects["subject"]) == (set(STUDIES), set(STUDIES), set(SUBJECTS))


def test_names_are_escaped_in_train_and_predict(braintl, data, tmp_path):
    pytest.importorskip("lightning_fabric")
    (source, target, atlas), out, predict_out = data, tmp_path / "out", tmp_path / "again"
    small_network = ["--epochs", 1, "--frames", 1, "--patch", 4, "--width", 4, "--depth", 1]
    page = check_predictions(
        out, braintl("train", "--source", source, "--target", target, *atlas, *small_network, "--out", out)
    )
    assert "=1+1" in page.figures["Saliency"] and read_cells(out / "split.tsv")["subject"] == set(SUBJECTS)
    assert read_cells(out / "saliency-smoothgrad.tsv")["region"] == set(REGIONS)
    check_predictions(predict_out, braintl("predict", "--model", out, "--target", target, "--out", predict_out))


def test_control_characters_are_escaped_in_errors(braintl, data, tmp_path):
    *studies, atlas = data
    output = braintl("compare", *studies, *atlas, "--class", "cat", "--out", tmp_path / "out", status=2)
    assert all(name in output for name in escape_names(LABELS))


def test_non_utf8_directory_name(braintl, data, tmp_path):
    source, target, atlas = data
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    target = shutil.copytree(target, directory / directory.name)
    braintl("transfer", "--source", source, "--target", target, *atlas, "--noise-draws", 3, "--out", directory / "out")
    assert "caf\\udce9" in ReportParser(directory / "out").text


def test_unencodable_characters_are_escaped_on_terminal(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1", write_through=True))
    print_lines("é 脳")
    assert terminal.buffer.getvalue() == b"\xe9 \\u8133\n"
