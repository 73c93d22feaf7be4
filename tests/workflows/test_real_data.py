"""Minimum scores and expected warnings on real data."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks.scoreboard import compute_task_scores, predict_with_decoder
from braintl.decoder import TransferDecoder


@pytest.fixture
def transfer(braintl, real, tmp_path):
    def run_transfer(source, target, *options):
        braintl("transfer", "--source", real / source, "--target", real / target, "--out", tmp_path / "out", *options)
        return json.loads((tmp_path / "out/metrics.json").read_text())

    return run_transfer


def test_working_memory_transfers_between_block_orders(transfer):
    metrics = transfer("hcp-wm/LR", "hcp-wm/RL")
    assert metrics["balanced_accuracy"] >= 0.65
    assert metrics["baselines"]["order alone"]["balanced_accuracy"] < 0.2


def test_pain_runs_with_its_flat_regions_and_warns_of_its_order(transfer, tmp_path):
    metrics = transfer("pain/odd", "pain/even")
    assert metrics["balanced_accuracy"] > 0.8
    assert any("order alone" in caution for caution in metrics["cautions"])
    assert np.isfinite(pd.read_csv(tmp_path / "out/predictions.tsv", sep="\t").p_heat).all()


def test_rejection_maps(transfer, real):
    metrics = transfer("rejection/source.tsv", "rejection/target.tsv", "--atlas", real / "atlases/schaefer100.nii.gz")
    assert metrics["interval"][0] > 0.4


def test_hcp_people_are_recognised_in_another_directory(braintl, real, tmp_path):
    source, target = real / "hcp-wm/LR", real / "hcp-wm/RL-same-people"
    assert "10 of the people" in braintl(
        "transfer", "--source", source, "--target", target, "--out", tmp_path / "a", status=2
    )
    assert "share people" in braintl("compare", source, target, "--out", tmp_path / "b", status=2)


def test_single_subject_interval_is_over_sessions(transfer, real):
    metrics = transfer(
        "haxby::run=1-8", "haxby::run=9-12", "--atlas", real / "atlases/haxby-25mm.nii.gz", "--same-people"
    )
    assert (metrics["over"], metrics["units"], metrics["samples"], metrics["same_people"]) == ("sessions", 4, 32, True)
    assert {row["dataset"] for row in metrics["labels"]} == {"haxby (run=1-8)", "haxby"}


@pytest.mark.parametrize("method", ["hpca", "shpca"])
def test_thesis_methods_reach_scoreboard_minimum(real, method):
    scores = compute_task_scores(lambda case: predict_with_decoder(TransferDecoder(method), case), real / "tasks")
    assert len(scores) == 10
    assert np.mean([*scores.values()]) >= 0.56
