"""Links resolve, the map covers the whole thesis, and each result is saved in the section that the map links to."""

import json
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from pages import NOTEBOOK_DIRECTORY, NOTEBOOKS, format_page_id, read_cells, read_sources

MAP = NOTEBOOK_DIRECTORY / "book/00_map.ipynb"
EXPERIMENTS = [page for page in NOTEBOOKS if page.parent.name.endswith("_experiments")]

# The last number of each kind in chapters 2, 3 and 4 of the thesis
LAST_NUMBERS = {"Equation": (0, 9, 25), "Table": (1, 8, 4), "Figure": (1, 14, 16)}
SECTIONS = """
    2.1 2.2 2.3 2.4 2.5 3.1 3.1.1 3.1.2 3.1.3 3.1.4 3.1.5 3.1.5.1 3.1.5.2 3.1.6 3.2 3.2.1 3.2.2 3.3 3.3.1 3.3.2 3.3.3
    3.3.3.1 3.3.3.2 3.3.4 3.3.4.1 3.3.4.2 3.3.5 3.4 4.1 4.1.1 4.1.2 4.1.3 4.1.4 4.2 4.3 4.3.1 4.3.2 4.3.3 4.3.4 4.3.4.1
    4.3.4.2 4.4 4.4.1 4.4.2 4.4.3 4.4.4 4.4.4.1 4.4.4.2 4.4.5 4.4.5.1 4.5
"""


def remove_code_blocks(markdown):
    return re.sub(r"(?ms)^```.*?^```", "", markdown)


def read_prose(page):
    return remove_code_blocks("\n\n".join(read_sources(page, "markdown")))


def find_links(text):
    return re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"(?s)`[^`]*`|\$\$.*?\$\$", "", text))


def compute_anchors(text):
    """Return Pandoc's identifiers of the headings. The title becomes front matter, and has none."""
    name_counts, anchors = Counter(), set()
    for heading in re.findall(r"(?m)^##+ (.*)", text):
        words = re.sub(r"[^\w\s.-]", "", re.sub(r"\]\([^)]*\)", "", heading).lower()).split()
        name = re.sub(r"^[\W\d_]+", "", "-".join(words))
        anchors.add(f"{name}-{name_counts[name]}" if name_counts[name] else name)
        name_counts[name] += 1
    return anchors


def find_broken_links(page):
    def is_resolvable(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or unquote(link.fragment) in compute_anchors(read_prose(target)))

    # Generated tables hold links too.
    generated = [
        "".join(output.get("data", {}).get("text/markdown", "")) for output in collect_outputs(read_cells(page))
    ]
    links = find_links("\n".join([read_prose(page), *map(remove_code_blocks, generated)]))
    return [link for link in links if not urlsplit(link).scheme and not is_resolvable(urlsplit(link))]


def parse_map_rows(kind):
    """Return (number, last column) for each thesis number of `kind` in the map's first column."""
    rows = []
    for numbers, location in re.findall(rf"(?m)^\| {kind}s? (\d[^|]*) \|.*\| ([^|]+) \|$", read_prose(MAP)):
        for number_range in numbers.split(", "):
            if span := re.fullmatch(r"(\d)\.(\d+) to \1\.(\d+)", number_range):
                rows += [(f"{span[1]}.{n}", location) for n in range(int(span[2]), int(span[3]) + 1)]
            else:
                rows.append((number_range, location))
    return rows


@pytest.mark.parametrize("page", NOTEBOOKS, ids=format_page_id)
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_missing_page_or_heading_is_detected(tmp_path):
    valid_links = [
        "page.ipynb",
        "#the-targets-table-4.4",
        "page.ipynb#the-targets-table-4.4-1",
        "https://example.org/x",
    ]
    broken_links = ["missing.ipynb", "#title", "page.ipynb#comment"]
    text = "# Title\n" + "## The target's `table` (4.4)\n" * 2 + "```sh\n## comment\n```\n"
    cell = {"cell_type": "markdown", "source": [text, *(f"[`a`\nb]({link}) " for link in valid_links + broken_links)]}
    (tmp_path / "page.ipynb").write_text(json.dumps({"cells": [cell]}))
    assert find_broken_links(tmp_path / "page.ipynb") == broken_links


@pytest.mark.parametrize("kind", [*LAST_NUMBERS, "Section"])
def test_each_numbered_item_of_chapters_2_to_4_has_one_row(kind):
    expected = [
        f"{chapter}.{n + 1}"
        for chapter, last_number in enumerate(LAST_NUMBERS.get(kind, ()), 2)
        for n in range(last_number)
    ]
    rows = [(number, location) for number, location in parse_map_rows(kind) if number[0] in "234"]
    assert sorted(number for number, _ in rows) == sorted(expected or SECTIONS.split())
    assert [number for number, location in rows if not find_links(location) and not location.startswith("none: ")] == []


def test_mapped_definitions_are_on_the_linked_page():
    linked_names = re.findall(r"\[<code>(\w+)</code>\]\(([\w./]+\.ipynb)", read_prose(MAP))
    assert len(linked_names) > 10
    assert [
        name
        for name, page in linked_names
        if not re.search(rf"(def|class) {name}\b", "".join(read_sources(MAP.parent / page, "code")))
    ] == []


def test_references_match_citations():
    text, references = read_prose(MAP).split("## References")
    text = " ".join(" ".join([text, *(read_prose(page) for page in NOTEBOOKS if page != MAP)]).split())
    authors = r"([A-Z][\w-]+)(?: et al\.| and [A-Z][\w-]+)?(?:'s)?"
    cited = set(re.findall(authors + r" \(?((?:19|20)\d\d)[);,]", text))
    assert cited == set(re.findall(r"(?m)^- ([\w-]+),.*? \((\d{4})\)", references))


def collect_outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", [])]


def get_output_text(output):
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def read_section(link):
    """Return the cells from the heading that `link` names to the next heading of any level."""
    url, cells, is_in_section = urlsplit(link), [], False
    for cell in read_cells(MAP.parent / url.path):
        for text in re.split(r"(?m)^(?=##+ )", "".join(cell["source"])) if cell["cell_type"] == "markdown" else [""]:
            if text.startswith("##"):
                is_in_section = url.fragment in compute_anchors(text)
            if is_in_section:
                cells.append(cell | {"source": text})
    return cells


REPEATED_RESULTS = re.findall(r"(?m)^\| (\w+)[^|]*\|.*\[(?:repeated|measured), ([\w ]+)\]\(([^)]+)\)", read_prose(MAP))


def test_every_result_of_the_thesis_is_repeated():
    assert REPEATED_RESULTS and EXPERIMENTS  # pytest would skip tests with an empty parameter list
    results = {
        "Table": ["3.4", "3.5", "3.6", "3.7", "3.8", "4.2", "4.3", "4.4"],
        "Figure": [f"3.{n}" for n in range(8, 15)] + [f"4.{n}" for n in range(5, 17)],
    }
    for kind, numbers in results.items():
        rows = dict(parse_map_rows(kind))
        assert [number for number in numbers if not rows[number].startswith(("[repeated, ", "[measured, "))] == []


@pytest.mark.parametrize(("kind", "data_origin", "link"), REPEATED_RESULTS)
def test_repeated_result_is_saved_under_its_heading_and_names_its_data(kind, data_origin, link):
    cells = read_section(link)
    mime_bundles = [output.get("data", {}) for output in collect_outputs(cells)]
    assert any(("text/html" if kind.startswith("Table") else "image/png") in bundle for bundle in mime_bundles)
    words = " ".join(
        [*(cell["source"] for cell in cells), *(get_output_text(output) for output in collect_outputs(cells))]
    ).lower()
    assert [
        word for word in ("real", "simulated") if word in data_origin and word not in re.findall(r"\w+", words)
    ] == []


@pytest.mark.parametrize("page", EXPERIMENTS, ids=format_page_id)
def test_saved_outputs_were_computed_with_real_data(page):
    assert not re.findall(
        "Skipped:.*|Simulated data: study-.*", " ".join(map(get_output_text, collect_outputs(read_cells(page))))
    )
