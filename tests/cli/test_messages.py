"""Messages name flags on the command line and parameters in Python. Recorded settings are flags."""

import ast
import re
from dataclasses import fields
from inspect import isfunction
from pathlib import Path

import pytest
from typer.main import get_command

import braintl as package
from braintl import workflows
from braintl.audit.searchlight import SearchlightOptions
from braintl.cli.main import app, build_flag_formatter
from braintl.data.sampling import Preprocessing
from braintl.datasets.simulation import SimulationDesign
from braintl.diagnostics import Diagnostic, Option, use_option_formatter
from braintl.errors import InputError
from braintl.evaluation.protocols import Protocol
from braintl.networks.clips import ClipOptions
from braintl.networks.settings import TrainingOptions
from braintl.workflows import settings

COMMANDS = dict(get_command(app).commands)
FLAGS = {
    name: {flag for parameter in command.params for flag in [*parameter.opts, *parameter.secondary_opts]}
    for name, command in COMMANDS.items()
}
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def iterate_library_nodes():
    """Yield each syntax node outside `braintl.cli` with its file, except docstrings."""
    root = Path(package.__file__).parent
    for path in root.rglob("*.py"):
        if path.parent.name != "cli" and path.name != "_modidx.py":
            nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            yield from ((path.relative_to(root), node) for node in nodes if node not in docstrings)


def test_only_the_cli_spells_flags():
    known_flags = set().union(*FLAGS.values())
    spelled = [
        (str(path), node.lineno, flag)
        for path, node in iterate_library_nodes()
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for flag in FLAG_PATTERN.findall(node.value)
        if flag in known_flags
    ]
    assert spelled == []


def test_every_option_reference_is_a_parameter_and_renders_only_available_flags():
    nodes = [node for _, node in iterate_library_nodes()]
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    parameters |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Option"]
    names = {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}
    assert {"same_people", "classes"} <= names <= parameters
    options = [Option(name, value) for name in names for value in (None, True, False, "x")]
    diagnostics = [Diagnostic("test", t"{option}", (t"Set {option}.",)) for option in options]
    assert not FLAG_PATTERN.findall(" ".join(map(str, diagnostics)))
    for name, command in COMMANDS.items():
        with use_option_formatter(build_flag_formatter(command)):
            assert set(FLAG_PATTERN.findall(" ".join(map(str, diagnostics)))) <= FLAGS[name]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("messages") / "data"
    workflows.simulate(root, SimulationDesign(studies=2, subjects=2, sessions=1, trials=12, regions=8))
    arguments = root / "study-a", root / "study-b", root / "results"
    workflows.transfer(*arguments, atlas=root / "atlas.nii.gz", classes=["face", "house"], noise_draws=3)
    for path in (root / "study-b").rglob("*_events.tsv"):
        path.write_text(re.sub("face|house", "cat", path.read_text()))
    return root


def test_remedy_is_omitted_for_a_command_without_its_flag(braintl, data, tmp_path):
    target = ["--target", data / "study-b", "--out", tmp_path / "out"]
    output = braintl("predict", "--model", data / "results", *target, status=2)
    assert "cat" in output and "--" not in output and "classes=" not in output
    source = ["--source", data / "study-a", "--atlas", data / "atlas.nii.gz", "--class", "face", "--class", "house"]
    assert "--class NAME=SOURCE_LABEL,TARGET_LABEL" in braintl("transfer", *source, *target, status=2)


def test_fine_tuning_error_names_its_own_flag(braintl, data, tmp_path):
    pytest.importorskip("lightning_fabric")
    studies = ["--source", data / "study-a", "--target", data / "study-b", "--atlas", data / "atlas.nii.gz"]
    output = braintl("train", *studies, "--fine-tune", "77", "--frames", 1, "--out", tmp_path / "out", status=2)
    assert FLAG_PATTERN.findall(output) == ["--fine-tune"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "study-a"}, "same_people=True"),
        ({"atlas": None}, "atlas"),
        ({"noise_draws": 1}, "noise_draws is 1"),
        ({"out": "results"}, "overwrite=True"),
        ({"protocol": Protocol("few-shot", ("77",))}, "labelled"),
        ({"protocol": Protocol("calibrated"), "preprocessing": Preprocessing(keep_mean=True)}, "keep_mean=True"),
    ],
)
def test_python_errors_name_parameters(data, monkeypatch, options, expected):
    monkeypatch.chdir(data)
    defaults = {"sources": "study-a", "target": "study-b", "out": "out", "atlas": "atlas.nii.gz"}
    with pytest.raises(InputError, match=expected) as error:
        workflows.transfer(**defaults | options)
    assert not FLAG_PATTERN.findall(str(error.value))


def test_every_command_is_a_workflow_function():
    assert set(workflows.__all__) == {*COMMANDS, "export_weights"}
    assert all(isfunction(getattr(workflows, name)) for name in COMMANDS)


@pytest.mark.parametrize(
    ("record", "schema", "command"),
    [
        (Preprocessing, settings.PREPROCESSING_SCHEMA, "transfer"),
        (Preprocessing, settings.PREPROCESSING_SCHEMA, "compare"),
        (TrainingOptions, settings.TRAINING_SCHEMA, "train"),
        (ClipOptions, settings.CLIP_SCHEMA, "train"),
        (SearchlightOptions, settings.SEARCHLIGHT_SCHEMA, "searchlight"),
        (SimulationDesign, settings.SIMULATION_SCHEMA, "simulate"),
    ],
)
def test_schemas_map_every_field_to_a_flag_with_its_default(record, schema, command):
    # `outcome_column` is set by the workflows' own `outcome` parameter.
    assert set(schema.values()) == {field.name for field in fields(record)} - {"outcome_column"}
    defaults = {parameter.opts[0]: parameter.default for parameter in COMMANDS[command].params}
    for key, value in settings.serialise_record(record(), schema).items():
        assert defaults["--" + key.replace("_", "-")] == (None if value == () else value)
