"""`braintl compare`: its tables, its refusals, resuming, and changed_data processes."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.metrics import balanced_accuracy_score

from braintl.comparison import grid as grid_module
from braintl.comparison.cases import find_cases, select_datasets
from braintl.comparison.grid import DEFAULT_METHODS, ComparisonGrid, run_grid, select_left_out_subjects
from braintl.data.study import combine
from braintl.datasets.simulation import SimulationDesign, simulate_samples
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.evaluation.protocols import fit_decoder
from braintl.method_registry import METHODS
from braintl.utilities.outputs import write_table
from braintl.utilities.parallel import ExecutionOptions

SERIAL = ExecutionOptions(jobs=1)
SMALL_GRID = ComparisonGrid(("standardised", "hpca"), ks=(4,), max_sources=1)


@pytest.fixture(scope="module")
def samples():
    return simulate_samples(SimulationDesign(subjects=3, sessions=1, trials=24, regions=12, signal=3))


@pytest.fixture(scope="module")
def expected(samples):
    return run_grid(samples, SMALL_GRID, SERIAL).scores


@pytest.fixture
def table_path(samples, tmp_path):
    write_table(samples.table.drop(columns="person").join(samples.X), tmp_path / "studies.tsv")
    return tmp_path / "studies.tsv"


def test_scores_equal_those_of_a_fit_predict_loop(samples):
    labels = samples.table.label.where(samples.table.label != "word", None)  # some rows have no class
    pair = select_datasets(replace(samples, table=samples.table.assign(label=labels)), "study-a", "study-b")
    comparison = run_grid(pair, ComparisonGrid((*DEFAULT_METHODS, "mida", "sider"), ks=(5,), repeats=2), SERIAL)
    assert len(comparison.scores) == 2 * 9 * 2
    for row in comparison.scores.itertuples():
        subject_keys = pair.table.dataset + "/" + pair.table.subject
        source = pair.take(((pair.table.dataset == row.sources) & (subject_keys != row.left_out)).to_numpy())
        target = select_datasets(pair, row.target)
        predicted = fit_decoder(TransferDecoder(row.method, 5), source).predict(target.X, target.domains)
        is_labelled = target.table.label.notna()
        assert_allclose(
            row.balanced_accuracy, balanced_accuracy_score(target.table.label[is_labelled], predicted[is_labelled])
        )


def test_subject_scores_match_scikit_learn(samples):
    source, target = select_datasets(samples, "study-a"), select_datasets(samples, "study-b")
    scores = run_grid(combine([source, target]), ComparisonGrid(("hpca",), repeats=0, ks=(4,)), SERIAL).subjects
    rows = target.table.assign(
        predicted=fit_decoder(TransferDecoder("hpca", 4), source).predict(target.X, target.domains)
    )
    for subject, subject_rows in rows.groupby("subject"):
        actual = scores[(scores.target == "study-b") & (scores.subject == subject)].balanced_accuracy
        assert_allclose(actual, [balanced_accuracy_score(subject_rows.label, subject_rows.predicted)])


@pytest.mark.parametrize("method", [name for name in METHODS if "k" not in METHODS[name].parameter_names])
def test_methods_without_k_ignore_it(samples, method):
    with_small_k, with_large_k = (
        fit_decoder(TransferDecoder(method, k), samples).predict(samples.X, samples.domains) for k in (1, 9)
    )
    assert_array_equal(with_small_k, with_large_k)


def test_only_subject_of_a_class_is_never_left_out():
    table = pd.DataFrame({"dataset": "d", "subject": list("112233"), "label": list("aaaabb")})
    assert select_left_out_subjects(table, None) == [("d", "1"), ("d", "2")]
    assert select_left_out_subjects(table, 0) == [None] == select_left_out_subjects(table.assign(subject="1"), None)


def test_cases_with_a_copied_study_are_invalid(samples):
    original = select_datasets(samples, "study-a")
    copy = replace(original, table=original.table.assign(dataset="copy", person="other"))
    valid, invalid = find_cases(combine([samples, copy]), 1, same_people=True)
    assert len(valid) == 10 and invalid.reason.str.contains("share data").sum() == 2
    with pytest.raises(InputError, match="No study can be decoded"):
        find_cases(combine([original, copy]))


def test_resume_skips_finished_fits_only_for_identical_data(samples, expected, tmp_path, monkeypatch):
    fit_calls, limit, fit = [], 7, grid_module._fit_and_score

    def fit_until_limit(*arguments):
        if len(fit_calls) == limit:
            raise KeyboardInterrupt
        fit_calls.append(1)
        return fit(*arguments)

    monkeypatch.setattr(grid_module, "_fit_and_score", fit_until_limit)
    with pytest.raises(KeyboardInterrupt):
        run_grid(samples, SMALL_GRID, SERIAL, tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text() + '\n[2, {"study')
    limit = np.inf
    changed_data = run_grid(replace(samples, X=samples.X + 1), SMALL_GRID, SERIAL, tmp_path)
    assert changed_data.resumed_fit_count == 0
    changed_data.remove_checkpoints()
    fit_calls.clear()
    resumed = run_grid(samples, SMALL_GRID, SERIAL, tmp_path)
    resumed.remove_checkpoints()
    assert (resumed.resumed_fit_count, len(fit_calls)) == (7, 18 - 7) and not list(tmp_path.iterdir())
    assert_frame_equal(resumed.scores, expected)


def test_the_command_lists_its_scores_and_refusals(braintl, table_path, tmp_path):
    output_directory = tmp_path / "out"
    output = braintl(
        "compare", table_path, "--methods", "hpca,srm", "--k", "3,6", "--out", output_directory, "--jobs", 1, "-q"
    )
    metrics, scores = (
        json.loads((output_directory / "metrics.json").read_text()),
        pd.read_table(output_directory / "scores.tsv"),
    )
    assert len(scores) == 2 * (6 * 3 + 3 * 6) and metrics["cases"] == 9
    assert "optimistic as the best of 2 settings" in output and "Refused some or all cases: srm" in output
    assert "srm refused 9 of 9 cases" in (output_directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--methods", "srm", "--repeats", 0], "Every method refused"),
        (["--k", "0"], "k is 0"),
        (["--repeats", -1], "--repeats is -1"),
        (["--methods", ","], "at least one method"),
    ],
)
def test_invalid_options_exit_without_output(braintl, table_path, tmp_path, arguments, message):
    assert message in braintl("compare", table_path, "--out", tmp_path / "out", "--jobs", 1, "-q", *arguments, status=2)
    assert not (tmp_path / "out").exists()


def test_single_study_is_rejected(braintl, samples, tmp_path):
    study = select_datasets(samples, "study-a")
    write_table(study.table[["subject", "label"]].join(study.X), tmp_path / "one.tsv")
    assert "2 to 40 studies, not 1" in braintl("compare", tmp_path / "one.tsv", "--out", tmp_path / "out", status=2)


def test_processes_give_the_same_scores(samples, expected):
    assert_frame_equal(run_grid(samples, SMALL_GRID, ExecutionOptions(jobs=2)).scores, expected)


def test_dask_gives_the_same_scores(samples, expected):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        scores = run_grid(samples, SMALL_GRID, ExecutionOptions(scheduler=cluster.scheduler_address))
        assert cluster.workers[0].state.executed_count > 0
    assert_frame_equal(scores.scores, expected)
