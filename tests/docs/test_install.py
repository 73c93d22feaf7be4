"""Installs the last commit into new environments outside the checkout, and runs the docs' commands that need a clone.

These take minutes: run them with `make test-install`.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial
from html import unescape
from urllib.parse import unquote, urlsplit

import pytest
from pages import CLONE_ONLY_PROGRAMS, PAGES_WITH_CODE_BLOCKS, ROOT, find_code_blocks, parse_commands

pytestmark = pytest.mark.skipif(not os.environ.get("BRAINTL_TEST_INSTALL"), reason="run by make test-install")

SCRIPTS = [
    code
    for page in sorted(PAGES_WITH_CODE_BLOCKS, key=lambda page: len(page.parts))
    for language, code in find_code_blocks(page)
    if language != "python"
]
CLONE_COMMANDS = dict.fromkeys(
    tuple(arguments) for code in SCRIPTS for arguments in parse_commands(code) if arguments[0] in CLONE_ONLY_PROGRAMS
)
# The whole book and all benchmarks take hours, so each runs on a subset.
SUBSET_ARGUMENTS = {
    ("make", "book"): ["BOOK=nbs/reference/atlas/spaces.ipynb"],
    ("make", "bench"): ["BENCH=benchmarks/scoreboard.py", "BOOK=nbs/book/11_experiments/02_real_data.ipynb"],
}


def run_command(*arguments, cwd, expected_status=0):
    "Run a command without this checkout's make variables and tools, and return its output."
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    environment["PATH"] = os.pathsep.join(
        directory for directory in os.get_exec_path() if directory != str(ROOT / ".venv/bin")
    )
    process = subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process.stdout + process.stderr


@pytest.mark.parametrize("deep", [False, True], ids=["plain", "deep"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_last_commit_installs_and_decodes(origin, deep, tmp_path):
    run = partial(run_command, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "env")
    pip, braintl, url = tmp_path / "env/bin/pip", tmp_path / "env/bin/braintl", f"git+file://localhost{ROOT}"
    if origin == "wheel":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")  # the wheel is built from the source archive
        url = next(tmp_path.glob("dist/*.whl")).as_uri()
    run(pip, "install", f"braintl[deep] @ {url}" if deep else url)

    run(braintl, "demo", "--out", "demo")
    assert json.loads((tmp_path / "demo/metrics.json").read_text())["interval"][0] > 0.4
    run(braintl, "predict", "--model", "demo/model", "--target", "demo/data/study-c", "--out", "predictions")
    train = ["train", "--source", "demo/data/study-a", "--atlas", "demo/data/atlas.nii.gz", "--epochs", "1"]
    output = run(braintl, *train, "--out", "net", expected_status=0 if deep else 2)
    assert (tmp_path / "net/model").exists() if deep else "[deep]" in output


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    run_command("git", "clone", ROOT, directory, cwd=directory)
    return directory


def find_broken_links(site):
    "Return the links and images whose file or anchor is missing from the directory `site`."
    pages = {path: path.read_text(encoding="utf-8") for path in site.rglob("*.html")}
    broken = []
    for path, text in pages.items():
        for link in re.findall(r'<(?:a|img|link|script)\b[^>]*? (?:href|src)="([^"]*)"', text):
            url = urlsplit(unquote(unescape(link)))
            target = (
                (site if url.path.startswith("/") else path.parent) / (url.path.lstrip("/") or path.name)
            ).resolve()
            if not url.scheme and not (
                f'id="{url.fragment}"' in pages.get(target, "") if url.fragment else target.exists()
            ):
                broken.append(f"{path.relative_to(site)}: {link}")
    return broken


@pytest.mark.parametrize("arguments", CLONE_COMMANDS, ids=" ".join)
def test_documented_command_runs_in_clone(arguments, clone, tmp_path, request):
    """The cases share the clone. The README's commands run first, before anything is installed."""
    run, command = partial(run_command, cwd=clone), " ".join(arguments)
    if command in ("make test", "make test-install"):  # they would run this suite inside itself
        assert f"- run: {command}\n" in (ROOT / ".github/workflows/test.yml").read_text()
        return
    if command == "make bench":
        request.getfixturevalue("real")
    if arguments[0] == "pip":
        run(sys.executable, "-m", "venv", tmp_path / "env")
        run(tmp_path / "env/bin/pip", *arguments[1:])
        assert "transfer" in run_command(tmp_path / "env/bin/braintl", "--help", cwd=tmp_path)
        return

    output = run(
        *arguments, *SUBSET_ARGUMENTS.get(arguments, []), *[f"PYTHON={sys.executable}"] * (arguments[0] == "make")
    )
    changed_files = run("git", "diff", "--name-only").split()
    run("git", "checkout", ".")
    if command == "make bench":
        assert "benchmarks/results/scoreboard.json" in changed_files
    else:
        assert not changed_files, "generated files differ from the committed ones"
    if command == "make demo":
        assert (clone / "demo-results/report.html").exists()
    if command == "make docs":
        assert not re.findall(r".*(?:WARN|Warning:).*", output)
        pages = list(clone.glob("_docs/**/*.html"))
        assert len(pages) == len(list(clone.glob("nbs/**/*.ipynb")))
        assert not [page.name for page in pages if 'src="http' in page.read_text(encoding="utf-8")]
        assert not find_broken_links((clone / "_docs").resolve())
