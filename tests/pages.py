"""Reads the notebooks' cells, and the commands and snippets in their prose."""

import json
import re
import shlex
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOK_DIRECTORY = ROOT / "nbs"
NOTEBOOKS = sorted(path for path in NOTEBOOK_DIRECTORY.rglob("*.ipynb") if path.parent.name != ".ipynb_checkpoints")
# These programs install packages or rewrite the project, so test_install.py runs them in a clone.
CLONE_ONLY_PROGRAMS = ("make", "pip", ".venv/bin/jupytext")


def format_page_id(notebook):
    """Return the path of `notebook` relative to nbs/, without its suffix."""
    return notebook.relative_to(NOTEBOOK_DIRECTORY).with_suffix("").as_posix()


@cache
def read_cells(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def read_sources(notebook, cell_type):
    """Return the source of each cell of `cell_type`."""
    return ["".join(cell["source"]) for cell in read_cells(notebook) if cell["cell_type"] == cell_type]


def find_code_blocks(notebook):
    """Return (language, code) for each fenced block in the prose of `notebook`."""
    return re.findall(r"(?ms)^```(sh|bash|python)\n(.*?)^```", "\n".join(read_sources(notebook, "markdown")))


def parse_commands(script):
    """Return the argument list of each command in `script`."""
    lines = script.replace("\\\n", " ").splitlines()
    return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]


PAGES_WITH_CODE_BLOCKS = list(filter(find_code_blocks, NOTEBOOKS))
