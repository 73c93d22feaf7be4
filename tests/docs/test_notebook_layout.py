"""Every notebook is exported, tested and listed on the site, and the book can be read in order."""

import ast
import re
from collections import Counter

import pytest
import yaml
from nbdev.config import nbpath2html
from nbdev.doclinks import nbglob
from pages import NOTEBOOK_DIRECTORY, NOTEBOOKS, ROOT, format_page_id, read_sources

MAX_VISIBLE_CELL_LINES = 40  # not counting blank lines
BOOK_PAGES = [notebook for notebook in NOTEBOOKS if notebook.is_relative_to(NOTEBOOK_DIRECTORY / "book")]
NOTEBOOK_BY_MODULE = {
    f"braintl.{match[1]}": notebook
    for notebook in NOTEBOOKS
    for source in read_sources(notebook, "code")
    if (match := re.match(r"#\| default_exp (\S+)", source))
}


def find_imported_modules(source):
    """Yield each module that `source` imports. `from a import b` yields both `a` and `a.b`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def split_class(source):
    """Return `[source]`, or the source of each member if the cell is one class, which cannot span cells."""
    match ast.parse(source).body:
        case [ast.ClassDef(body=members)]:
            return [ast.get_source_segment(source, member) for member in members]
        case _:
            return [source]


def expand_sidebar(contents):
    """Return the notebooks that Quarto's sidebar `contents` lists, in order."""
    if isinstance(contents, str):
        return sorted(path for path in NOTEBOOK_DIRECTORY.glob(contents) if path in NOTEBOOKS)
    if isinstance(contents, dict):
        return expand_sidebar(contents["contents"])
    return [notebook for entry in contents for notebook in expand_sidebar(entry)]


def test_nbdev_finds_every_notebook():
    assert len(BOOK_PAGES) > 40
    assert sorted(nbglob(NOTEBOOK_DIRECTORY, as_path=True)) == NOTEBOOKS


def test_every_module_is_exported_from_a_notebook():
    paths = [path for path in (ROOT / "braintl").rglob("*.py") if path.stat().st_size and path.name != "_modidx.py"]
    assert {".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths} == NOTEBOOK_BY_MODULE.keys()


def test_sidebar_lists_every_notebook_once_with_the_book_in_order():
    listed_pages = expand_sidebar(yaml.safe_load((ROOT / "_quarto.yml").read_text())["website"]["sidebar"])
    assert sorted(listed_pages) == NOTEBOOKS
    assert [page for page in listed_pages if page in BOOK_PAGES] == BOOK_PAGES


def test_page_urls_are_unique_without_numeric_prefixes():
    assert [url for url, count in Counter(map(nbpath2html, NOTEBOOKS)).items() if count > 1] == []


@pytest.mark.parametrize("page", BOOK_PAGES, ids=format_page_id)
def test_book_page_imports_no_later_page(page):
    later_pages = BOOK_PAGES[BOOK_PAGES.index(page) + 1 :]
    modules = {module for source in read_sources(page, "code") for module in find_imported_modules(source)}
    assert sorted(module for module in modules if NOTEBOOK_BY_MODULE.get(module) in later_pages) == []


@pytest.mark.parametrize("page", BOOK_PAGES, ids=format_page_id)
def test_visible_book_cells_are_short(page):
    """The site omits `hide` cells and the source of `echo: false` cells, and collapses `export` cells."""
    sources = read_sources(page, "code")
    visible_sources = [source for source in sources if not re.search(r"(?m)^#\| (hide|exporti?|echo: false)$", source)]
    blocks = [re.findall(r"(?m)^(?!#\|).*\S", block) for source in visible_sources for block in split_class(source)]
    assert [(lines[0], len(lines)) for lines in blocks if len(lines) > MAX_VISIBLE_CELL_LINES] == []
