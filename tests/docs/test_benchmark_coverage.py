"""The benchmarks cover the functions and commands in the guides. Nothing is timed here."""

import ast
from dataclasses import is_dataclass
from importlib import import_module

import pytest
from pages import ROOT, find_code_blocks
from typer.main import get_command

from benchmarks.commands import COMMANDS, FIXED_SIZE_COMMANDS
from braintl.cli.main import app
lazy from benchmarks._calls import CALLS


def find_guide_imports():
    for page in [ROOT / "nbs/index.ipynb", *ROOT.glob("nbs/guides/*.ipynb")]:
        for code in (code for language, code in find_code_blocks(page) if language == "python"):
            for node in ast.walk(ast.parse(code)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("braintl"):
                    yield from (getattr(import_module(node.module), alias.name) for alias in node.names)


def test_every_function_and_class_in_the_guides_is_timed():
    pytest.importorskip("torch")

    timed_names = {(call.function.__module__, call.function.__qualname__.split(".")[0]) for call in CALLS.values()}
    # Dataclasses and exceptions have no run time to measure.
    callables = [
        definition for definition in find_guide_imports() if callable(definition) and not is_dataclass(definition)
    ]
    names = {
        (definition.__module__, definition.__name__)
        for definition in callables
        if definition.__module__ != "braintl.errors"
    }
    assert ("braintl.data.load", "load") in names
    assert names - timed_names == set()


def test_every_command_is_timed():
    assert set(get_command(app).commands) <= {
        arguments.split()[0] for arguments in (COMMANDS | FIXED_SIZE_COMMANDS).values()
    }
