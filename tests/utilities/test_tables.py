"""Tables as people save them give the clean file's values, or a message that names the cause."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from braintl.data.columns import read_mixed_table, split_columns
from braintl.data.load import load
from braintl.errors import InputError
from braintl.utilities import tables
from braintl.utilities.outputs import write_table
from braintl.utilities.tables import parse_numeric_columns, read_header, read_numbers, read_table

EVENTS = "onset\tsubject\ttrial_type\n0.5\t01\tNone\n12.125\t02\tstop now\n1204\t10\tn/a\n"
SERIES = "insula\tcuneus\tvermis\n1204.25\t-0.5\tn/a\n1.125\t2e-3\t4\n998\t0\t5\n"


def map_lines(transform):
    return lambda text: "".join(transform(number, line) + "\n" for number, line in enumerate(text.splitlines()))


def convert_to_decimal_commas(text):
    return text.replace("\t", ";").replace(".", ",")


FORMS = {
    "clean": str,
    "commas": lambda text: text.replace("\t", ","),
    "commas and spaces": lambda text: text.replace("\t", ", "),
    "semicolons": lambda text: text.replace("\t", ";"),
    "decimal commas": convert_to_decimal_commas,
    "tabs and decimal commas": lambda text: text.replace(".", ","),
    "quoted decimal commas": map_lines(lambda _, line: '"' + line.replace(".", ",").replace("\t", '","') + '"'),
    "decimal commas in one column": map_lines(lambda _, line: line.replace(".", ",", 1)),
    "mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "sep line": lambda text: "\ufeffsep=;\r\n" + convert_to_decimal_commas(text),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "empty rows at the end": lambda text: convert_to_decimal_commas(text) + ";;\n;;\n",
    "no last newline": str.rstrip,
    "empty columns": map_lines(lambda _, line: line + "\t\t"),
    "tabs after the data only": map_lines(lambda number, line: line + "\t" * bool(number)),
    "title": lambda text: "Pilot study, exported 2024\n\n" + text,
    "padded title": lambda text: "Pilot study;;\n;;\n" + convert_to_decimal_commas(text),
    "index": map_lines(lambda number, line: f"{number or ''}\t{line}"),
    "index saved twice": map_lines(lambda number, line: f"{number or ''}\t{number or 'Unnamed: 0'}\t{line}"),
    "stray spaces": lambda text: text.replace("\t", " \t\xa0"),
    "empty for missing": lambda text: text.replace("n/a", ""),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="table.tsv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_events(write_file, form):
    path = write_file(FORMS[form](EVENTS.replace("onset", "Onset").replace("trial_type", "Trial Type")))
    expected_columns = ["onset", "duration", "subject", "trial_type"]
    table = read_table(path, expected_columns)
    assert read_header(path, expected_columns) == list(table) == ["onset", "subject", "trial_type"]
    assert parse_numeric_columns(table, ["onset"], path)["onset"].tolist() == [0.5, 12.125, 1204]
    assert table["trial_type"].fillna("missing").tolist() == ["None", "stop now", "missing"]
    mixed = read_numbers(path, text_columns=["subject", "trial_type"])
    assert table["subject"].tolist() == mixed["subject"].tolist() == ["01", "02", "10"]
    assert mixed["Onset"].tolist() == [0.5, 12.125, 1204]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_series(write_file, form):
    table = read_numbers(write_file(FORMS[form](SERIES)))
    assert list(table) == ["insula", "cuneus", "vermis"]
    assert_array_equal(table, [[1204.25, -0.5, np.nan], [1.125, 0.002, 4], [998, 0, 5]])


def test_gzip_is_decompressed(write_file):
    compressed = gzip.compress(SERIES.encode())
    pd.testing.assert_frame_equal(read_numbers(write_file(compressed, "a.tsv.gz")), read_numbers(write_file(SERIES)))
    with pytest.raises(InputError, match=r"a\.tsv\.gz is truncated"):
        read_numbers(write_file(compressed[:-9], "a.tsv.gz"))


def test_null_like_labels_are_not_missing(write_file):
    names = ["None", "null", "na", "NULL", "True", "1e3", "007"]
    assert read_table(write_file("label\n" + "\n".join(names)))["label"].tolist() == names


def test_codes_can_be_column_names(write_file):
    assert read_numbers(write_file("1\t2001\n0.5\t2\n")).to_dict("list") == {"1": [0.5], "2001": [2]}


def test_a_missing_volume_keeps_its_row(write_file):
    for text in ("a,b\n1,2\nn/a,n/a\n3,4\n", ",a,b\n0,1,2\n1,,\n2,3,4\n"):
        assert_array_equal(read_numbers(write_file(text)), [[1, 2], [np.nan, np.nan], [3, 4]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\ufeff\r\n;;\r\n", "is empty"),
        ("a\tb\n", "no rows"),
        ("Unnamed: 0\n1\n", "expected column names"),
        ("0.5\t1\n2\t3\n", "expected column names"),
        ("a\tb\n1\t2\n3\n4\t5\n", "line 3: expected 2 cells"),
        ("a\tb\n1\t2\n3\t4\t5\n6\t7\n", "line 3: expected 2 cells"),
        ("a,b,c\n1,5,2,5,3,5\n4,5,6,5,7,5\n", "line 2"),
        ("a\tb\ta\n1\t2\t3\n", "named 'a'"),
        ("a\t\tb\tc\n1\t2\t3\t4\n", "column with no name"),
        ('a\tb\n1\t"2\n3\t4\n', "row 1 .* is not a finite number"),
        ("a\tb\n1\tinf\n", "'inf' is not a finite number"),
        ("a\tb\n1\tTrue\n", "'True' is not a finite number"),
        ("a\tb\n1\t1_0\n", "'1_0' is not a finite number"),
        ("a\tb\n1,234\t2\n", "could be 1234 or a decimal"),
        ("a;b\n1.234;2\n", "could be 1234 or a decimal"),
        ("a;b\n0,5;2\n1.234;2\n", "row 2 .* could be 1234"),
        ("a;b\n0,5;2\n1.5;2\n", "one decimal mark"),
        ("a;b\n1;2\n;\n3;4\n", "line 3: the row has only empty cells"),
        ("région\tb\n1\t2\n".encode("cp1252"), "not UTF-8"),
        (SERIES.encode("utf-16"), "not UTF-8"),
        (SERIES.encode("utf-16-le"), "not UTF-8"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not UTF-8"),
        ("/annex/objects/MD5E-s100--0a.tsv\n", "never fetched"),
    ],
)
def test_errors_name_the_file_and_the_cause(write_file, content, cause):
    with pytest.raises(InputError, match=rf"table\.tsv.*{cause}"):
        read_numbers(write_file(content))


def test_size_limit_counts_inflated_text(write_file, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 1000)
    for path in (write_file("a\n" * 600), write_file(gzip.compress(b"a\n" * 600), "a.tsv.gz")):
        with pytest.raises(InputError, match="exceeds the limit"):
            read_table(path)


def test_rows_stay_aligned_across_blocks(write_file):
    header = "\t".join(["subject", *(f"r{n}" for n in range(999))])
    text = header + "\n" + "".join(f"{row:04}" + f"\t{row}" * 999 + "\n" for row in range(1005))
    table = read_numbers(write_file(text), text_columns=["subject"])
    assert table["subject"].tolist() == [f"{row:04}" for row in table.index]
    assert_array_equal(table["r998"], np.arange(1005))
    with pytest.raises(InputError, match="row 1005 below the header, column 'r998'"):
        read_numbers(write_file(text.rstrip() + "x"), text_columns=["subject"])


LABELS = st.text('=+-@ab1 \t\n",;é', min_size=1, max_size=6).filter(
    lambda text: text == text.strip() and not {*"\t\n"} <= {*text}
)


@given(st.lists(st.tuples(LABELS, st.floats(-1e30, 1e30, allow_subnormal=False)), min_size=1, max_size=5))
def test_write_table_round_trips(tmp_path_factory, rows):
    path, written = tmp_path_factory.mktemp("table") / "t.tsv", pd.DataFrame(rows, columns=["label", "-x"])
    write_table(written, path)
    table = read_numbers(path, text_columns=["label"])
    assert table["label"].tolist() == written["label"].tolist()
    assert_allclose(table["-x"], written["-x"], rtol=1e-12)


def test_real_tables_agree_with_pandas(real):
    paths = [*(real / "pain").rglob("*run-01_timeseries.tsv"), *(real / "bids-metadata").rglob("*confounds*.tsv")]
    assert len(paths) > 2
    for path in paths:
        pd.testing.assert_frame_equal(read_numbers(path), pd.read_csv(path, sep="\t", dtype=float))


STIMULI = ['"Hello', "my", 'friend"', '"Yes," he said', '"', '5" disk', "it's", '""x']


@given(st.lists(st.sampled_from(STIMULI), min_size=2, max_size=12), st.integers(0, 2), st.sampled_from("\t,;"))
def test_unescaped_quotes_never_merge_rows(tmp_path_factory, words, word_index, separator):
    words = [word.replace(separator, "") for word in words]
    rows = [["onset", "trial_type"], *([str(index), "go"] for index in range(len(words)))]
    for row, word in zip(rows, ["word", *words], strict=True):
        row.insert(word_index, word)
    path = tmp_path_factory.mktemp("table") / "events.tsv"
    path.write_text("".join(separator.join(row) + "\n" for row in rows))
    table = read_table(path, ["onset"])
    assert table["word"].tolist() == words
    assert table["onset"].tolist() == [str(index) for index in range(len(words))]


def test_quotes_in_two_tsv_columns_do_not_merge_cells(write_file):
    table = read_table(write_file('first\tonset\tlast\n"Hello\t1\tfriend"\n"a\tb"\t2\t"c"\n'))
    assert table.to_numpy().tolist() == [['"Hello', "1", 'friend"'], ["a\tb", "2", "c"]]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("columns", [["remark", "onset"], ["onset", "remark"]])
def test_standard_quoting_is_read_as_pandas_writes_it(write_file, separator, quoting, columns):
    remarks = ['say "go"', "a,b;c\td", "two\nlines", '"open', "three\n\nlines", 'close"']
    table = pd.DataFrame({"remark": remarks, "onset": np.arange(6.0)})[columns]
    path = write_file(table.to_csv(sep=separator, quoting=quoting, index=False))
    assert read_numbers(path, ["remark"]).to_dict("list") == table.to_dict("list")


def test_r_export_with_row_numbers_and_na(write_file):
    table = read_numbers(write_file('"label"\t"NA"\n"1"\t"go"\t0.5\n"2"\tNA\tNA\n'), ["label"])
    assert table.fillna(-1).to_dict("list") == {"label": ["go", -1], "NA": [0.5, -1]}


@pytest.mark.parametrize("spelling", ["n/a", "NA", "NaN", "nan", "#N/A", ""])
def test_missing_value_spellings_are_equivalent(write_file, spelling):
    path = write_file(f"subject\tlabel\tx\n01\tgo\t1\n{spelling}\t{spelling}\t{spelling}\n02\t{spelling}\t2\n")
    for table in (read_table(path), read_numbers(path, ["subject", "label"])):
        assert table.iloc[-1].isna().tolist() == [False, True, False]
        assert len(table.dropna(how="all")) == 2


def test_na_is_a_name_among_initials_and_regions(write_file):
    path = write_file("subject\tlabel\nJD\tGO\nNA\tNA\n")
    assert read_table(path).fillna("missing").to_numpy().tolist() == [["JD", "GO"], ["NA", "missing"]]
    assert read_table(path, literal_na=True)["label"].tolist() == ["GO", "NA"]


def test_unnamed_column_is_read_and_is_no_signal(write_file):
    path = write_file("Unnamed: 0\tinsula\tUnnamed: 1\tcuneus\n0\t0.5\t7.5\t1.5\n1\t0.25\t8.5\t2.5\n")
    assert read_numbers(path).to_dict("list") == {"insula": [0.5, 0.25], "Unnamed: 1": [7.5, 8.5], "cuneus": [1.5, 2.5]}
    assert [list(table) for table in split_columns(path)] == [["Unnamed: 1"], ["insula", "cuneus"]]


def test_text_column_that_starts_late_is_found(write_file):
    text, numbers = read_mixed_table(write_file("a\tremark\tb\n" + "1\t\t2\n" * 9 + "3\tmoved\t4\n"))
    assert (text["remark"].iloc[-1], numbers.iloc[-1].to_dict()) == ("moved", {"a": 3, "b": 4})


def write_workbook(path, sheets, hidden=()):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows, 1):
                sheet.write_row(index, 1, row)
            if name in hidden:
                sheet.hide()
    return path


def test_workbook_gives_the_same_table_as_text(tmp_path):
    rows = [["Pilot study"], ["Subject", "label", 7, "insula"], ["01", '"go', 1.234, None], [2, "a\tb\nc", 1e-20, 3]]
    sheets = {"Notes": [["Exported in May"]], "Data": rows, "Draft": rows}
    table = read_numbers(write_workbook(tmp_path / "a.xlsx", sheets, hidden=["Draft"]), ["subject", "label"])
    expected = {"subject": ["01", "2"], "label": ['"go', "a\tb\nc"], "7": [1.234, 1e-20], "insula": [-1, 3]}
    assert table.fillna(-1).to_dict("list") == expected
    samples = load(write_workbook(tmp_path / "b.xlsx", {"Data": [["subject", "insula"], ["01", 0.5], ["02", 1.5]]}))
    assert (samples.table["subject"].tolist(), samples.X["insula"].tolist()) == (["01", "02"], [0.5, 1.5])


def test_invalid_workbooks_are_rejected(tmp_path, write_file):
    rows = [["a", "b"], [1, 2]]
    for path, cause in [
        (write_workbook(tmp_path / "two.xlsx", {"Day 1": rows, "Day 2": rows}), "each of the sheets.*Day 1.*Day 2"),
        (write_workbook(tmp_path / "empty.xlsx", {"Sheet": []}), "is empty"),
        (write_file("a,b\n1,2\n", "text.xlsx"), "not a readable workbook"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_numbers(path)


def test_wide_table_never_uses_the_per_cell_parser(write_file, monkeypatch):
    expected = np.random.default_rng(0).normal(size=(8, 3000)).round(4)
    table = pd.DataFrame(expected).add_prefix("voxel_").assign(subject="01", hand="left")
    monkeypatch.setattr(tables, "_parse_number", None)
    assert_allclose(load(write_file(table.to_csv(index=False))).X, expected)


def test_grouped_digits_are_not_mistaken_for_text(write_file):
    _, numbers = read_mixed_table(write_file("a;b\n1\xa0204,25;0,5\n2\u202f000,5;1,5\n"))
    assert numbers.to_dict("list") == {"a": [1204.25, 2000.5], "b": [0.5, 1.5]}
