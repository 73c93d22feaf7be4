"""The contract of every comparison method behind TransferDecoder."""

import json
import pickle
import subprocess
import sys
import warnings
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from braintl.classifiers import RbfSvm
from braintl.data.load import load
from braintl.data.study import Samples, combine
from braintl.decoder import TransferDecoder
from braintl.errors import InputError
from braintl.evaluation.patterns import compute_decoder_patterns
from braintl.evaluation.protocols import Protocol, collect_protocol_warnings, compute_learning_curve, fit_decoder
from braintl.method_registry import list_methods

NAMES = ["mida", "sider", *list_methods(requires_torch=True), *list_methods(is_time_locked=True)]
DECODERS = {name: TransferDecoder(name, k=5, epochs=15) for name in NAMES}
DECODERS |= {f"{name}-rbf": TransferDecoder(name, k=5, kernel="rbf") for name in ("mida", "sider")}
DECODERS |= {
    "sider-hinge": TransferDecoder("sider", loss="hinge"),
    "sider-lda": TransferDecoder("sider", classifier="lda"),
}
parametrize_methods = pytest.mark.parametrize("name", DECODERS)
parametrize_time_locked = pytest.mark.parametrize("name", list_methods(is_time_locked=True))
REGIONS = [f"region{code}" for code in range(1, 17)]


def simulate_study(name, people, order=0, signal=1.0, seed=0, timepoint_count=12):
    """Time-locked: two runs for each person, in an order that everyone shares."""
    rng, patterns = np.random.default_rng([seed, ord(name)]), np.random.default_rng(0).normal(size=(3, 16))
    orders = np.random.default_rng(order).permuted(np.tile(np.arange(timepoint_count) % 3, (2, 1)), axis=1)
    subject, run, timepoint = np.indices((len(people), 2, timepoint_count)).reshape(3, -1)
    y = orders[run, timepoint]
    X = signal * patterns[y] + rng.normal(size=(len(y), 16)) + 0.3 * rng.normal(size=(len(people), 16))[subject]
    table = {"dataset": name, "subject": subject.astype(str), "session": run.astype(str), "onset": 10.0 * timepoint}
    table |= {"person": np.take(list(people), subject), "label": np.take(["face", "house", "tool"], y)}
    return Samples(pd.DataFrame(X, columns=REGIONS), pd.DataFrame(table))


SOURCE, TARGET = (
    combine([simulate_study("a", "pqrs"), simulate_study("b", "rstu", 1, timepoint_count=15)]),
    simulate_study("c", "puvw", 2),
)


def predict_probabilities(fitted, target=TARGET):
    return fitted.predict_proba(target.X, target.domains)


def shuffle_samples(samples, seed):
    order = np.random.default_rng(seed).permutation(len(samples.X))
    table = samples.table.iloc[order].assign(subject=lambda rows: (9 - rows.subject.astype(int)).astype(str))
    return Samples(samples.X.iloc[order], table), order


@parametrize_methods
def test_transfers_across_stimulus_orders_and_ignores_row_order(name):
    fitted = fit_decoder(DECODERS[name], SOURCE)
    assert Protocol().compute_accuracy(fitted, TARGET) > 0.85
    target, order = shuffle_samples(TARGET, 1)
    repeated = fit_decoder(DECODERS[name], shuffle_samples(SOURCE, 0)[0])
    assert_allclose(predict_probabilities(repeated, target), predict_probabilities(fitted)[order], atol=1e-6)


@pytest.mark.filterwarnings("ignore:No domains were given")
@pytest.mark.parametrize("name", ["mida", "sider"])
def test_passes_sklearn_estimator_checks(name):
    exempt = {"check_methods_subset_invariance": "it adapts to the batch"}
    check_estimator(TransferDecoder(name), expected_failed_checks=exempt, on_skip=None)


@parametrize_methods
def test_save_calibrate_and_predict_do_not_mutate(name, tmp_path):
    fitted, run = fit_decoder(DECODERS[name], SOURCE), TARGET.take(np.arange(96) < 12)
    pickled, models = pickle.dumps(fitted), [fitted]
    if name in ("sstl", "srm", "mddl"):
        with pytest.raises(InputError, match="cannot calibrate on one run"):
            fitted.calibrate(run.X, run.domains)
    else:
        models.append(frozen := fitted.calibrate(run.X, run.domains))
        assert_allclose(
            [frozen.predict_proba(TARGET.X[i : i + 1])[0] for i in (12, 13)], predict_probabilities(frozen)[12:14]
        )
        assert frozen.score(TARGET.X[12:24], TARGET.table.label[12:24]) > 0.8
    for model in models:
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.save(tmp_path / "model")
        assert_allclose(
            predict_probabilities(TransferDecoder.load(tmp_path / "model")), predict_probabilities(model), atol=1e-12
        )
        assert bool(caught) == (model is fitted or name not in ("sider", "sider-hinge", "sider-lda"))
    assert pickle.dumps(fitted) == pickled


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mida", "all the sources' samples"),
        ("conditional-vae", "subject's mean"),
        ("mdms", "person's map"),
        ("srm", None),
    ],
)
def test_kept_samples_names_stored_participant_data(name, expected):
    warning = fit_decoder(TransferDecoder(name, 3, "lda", epochs=1), SOURCE).kept_samples()
    assert expected in warning if expected else warning is None


@parametrize_methods
def test_missing_regions_runs_and_labels(name):
    def corrupt_samples(samples):
        samples = samples.take(~((samples.table.subject == "1") & (samples.table.session == "1")).to_numpy())
        samples.X.loc[samples.table.subject == "0", "region2"] = np.nan
        samples.X["region3"] = 7.0
        samples.table.loc[samples.table.onset == 20, "label"] = None
        return samples

    assert (
        Protocol().compute_accuracy(fit_decoder(DECODERS[name], corrupt_samples(SOURCE)), corrupt_samples(TARGET)) > 0.8
    )


@parametrize_time_locked
def test_noise_in_source_stimulus_order_scores_at_chance(name):
    def compute_accuracy(seed):  # the same dataset name too: nothing may join the two timelines
        source, target = (
            simulate_study("a", people, signal=0, seed=2 * seed + i) for i, people in enumerate(["pqrs", "pqvw"])
        )
        return Protocol().compute_accuracy(fit_decoder(DECODERS[name], source), target)

    assert np.mean([compute_accuracy(seed) for seed in range(10)]) == pytest.approx(1 / 3, abs=0.07)


@parametrize_time_locked
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda table: table.drop(columns="onset"), "no onset"),
        (lambda table: table.assign(onset=table.onset + 4 * (table.subject == "2")), "4.0 s from the median"),
        (lambda table: table.assign(onset=table.onset.clip(lower=10)), "two samples with one onset"),
        (lambda table: table.assign(dataset=table.dataset + table.subject), "two subjects or more"),
        (lambda table: table.assign(session=table.session.where(table.index > 0, "1")), "11 samples in one subject"),
    ],
)
def test_source_or_target_that_is_not_time_locked_raises(name, change, reason):
    with pytest.raises(InputError, match=f"time-locked by design, but .*{reason}"):
        fit_decoder(DECODERS[name], replace(SOURCE, table=change(SOURCE.table)))
    with pytest.raises(InputError, match=reason):
        predict_probabilities(fit_decoder(DECODERS[name], SOURCE), replace(TARGET, table=change(TARGET.table)))


def test_mdms_needs_shared_people():
    with pytest.raises(InputError, match="some sources share none"):
        fit_decoder(DECODERS["mdms"], combine([simulate_study("a", "pq"), simulate_study("b", "rs")]))
    fitted, unshared_target = fit_decoder(DECODERS["mdms"], SOURCE), simulate_study("c", "xy")
    with pytest.raises(InputError, match="same_people=True"):
        predict_probabilities(fitted, unshared_target)
    with pytest.raises(InputError, match="only on a person who is in the sources"):
        fitted.calibrate(unshared_target.X[:12], unshared_target.domains[:12])


def test_learning_curve_is_nan_where_fit_raises():
    curve = compute_learning_curve(DECODERS["srm"], SOURCE, *Protocol("few-shot", ("0", "1")).split(TARGET))
    assert list(curve.sources_and_target.isna()) == [False, True, False]


def test_mddl_takes_its_neighbours_from_an_atlas_by_name(tmp_path):
    nib.Nifti1Image(np.arange(1, 17, dtype=np.int16).reshape(4, 2, 2), np.eye(4)).to_filename(tmp_path / "atlas.nii")
    pd.DataFrame({"index": range(1, 17), "name": REGIONS}).to_csv(tmp_path / "atlas.tsv", sep="\t", index=False)
    decoder = TransferDecoder("mddl", 5, "lda", neighbours=tmp_path / "atlas.nii")
    fitted, reverse = fit_decoder(decoder, SOURCE), fit_decoder(decoder, replace(SOURCE, X=SOURCE.X.iloc[:, ::-1]))
    assert_allclose(predict_probabilities(reverse), predict_probabilities(fitted), atol=1e-5)
    assert not np.allclose(fitted.aligner_.maps, fit_decoder(DECODERS["mddl"], SOURCE).aligner_.maps, atol=1e-3)
    fitted.save(tmp_path / "model")
    with pytest.raises(InputError, match="regions are not the data's"):
        fit_decoder(decoder, replace(SOURCE, X=SOURCE.X.add_prefix("other")))


@pytest.mark.parametrize("name", ["mida", "sider", "srm", "mddl"])
def test_linear_methods_have_patterns(name):
    planted = np.random.default_rng(0).normal(size=(3, 16))
    patterns = compute_decoder_patterns(fit_decoder(TransferDecoder(name, 5, "lda"), SOURCE), SOURCE.X, SOURCE.domains)
    assert np.corrcoef(patterns.to_numpy().T.ravel(), (planted - planted.mean(axis=0)).ravel())[0, 1] > 0.9


def test_vae_is_seeded_and_preserves_global_rng_state():
    state = torch.get_rng_state()
    first, second, other = (fit_decoder(TransferDecoder("beta-vae", epochs=3, seed=seed), SOURCE) for seed in (1, 1, 2))
    assert_array_equal(first.aligner_.losses, second.aligner_.losses)
    assert len(first.aligner_.losses) == 3 and not np.allclose(first.aligner_.losses, other.aligner_.losses)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:No domains were given")
def test_vae_predicts_without_torch_and_fit_names_the_dependency(tmp_path):
    fitted = TransferDecoder("conditional-vae", 3, epochs=3).fit(SOURCE.X.to_numpy(), SOURCE.table.label)
    with pytest.warns(UserWarning, match="holds participants' samples"):
        fitted.save(tmp_path / "model")
    script = """if True:
        import sys
        import numpy as np
        from braintl.decoder import TransferDecoder
        decoder = TransferDecoder.load("model")
        print(decoder.predict_proba(np.eye(16)).tolist())
        assert "torch" not in sys.modules
        sys.path[:] = [path for path in sys.path if "site-packages" not in path]
        decoder.fit(np.eye(16), np.arange(16) % 2)
    """
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert_allclose(json.loads(process.stdout), fitted.predict_proba(np.eye(16)))
    assert "InputError: Training a VAE needs PyTorch" in process.stderr


def test_synchronisation_sorts_truncates_and_warns():
    protocol, rng = Protocol("synchronised"), np.random.default_rng(0)
    unbalanced = [samples.take(rng.random(len(samples.X)) > 0.1) for samples in (SOURCE, TARGET)]
    source, target = protocol.arrange_samples(*unbalanced)
    combined = combine([source, target])
    assert combined.table.groupby(["dataset", "subject", "session"]).label.agg(tuple).nunique() == 1
    expected = target.table.merge(TARGET.table.reset_index())["index"]
    assert_array_equal(target.X, TARGET.X.loc[expected])
    protocol_warnings, metrics = collect_protocol_warnings(protocol, DECODERS["srm"], source, target)
    assert metrics["used_target_labels"] and metrics["noise_balanced_accuracy"] > 0.9
    assert "used the target's labels" in str(protocol_warnings[0])
    assert collect_protocol_warnings(Protocol(), DECODERS["mida"], SOURCE, TARGET) == (
        [],
        {"used_target_labels": False},
    )
    with pytest.raises(InputError, match="c 0 0 has no tool"):
        protocol.arrange_samples(SOURCE, TARGET.take((TARGET.table.label != "tool").to_numpy()))
    with pytest.raises(ValueError, match="go together"):
        Protocol().split(target)


@pytest.mark.parametrize(
    "params", [{"beta": -1}, {"epochs": 0}, {"loss": "log"}, {"invariance": np.nan}, {"seed": 0.5}]
)
def test_invalid_parameter_error_names_the_parameter(params):
    with pytest.raises(InputError, match=f"{next(iter(params))} is"):
        fit_decoder(TransferDecoder("sider", **params), SOURCE)


FAST_AUDIT_FLAGS = ["--permutations", 20, "--noise-draws", 3, "-q"]


def test_real_designs_that_are_not_time_locked_are_refused(real):
    with pytest.raises(InputError, match="time-locked by design"):
        fit_decoder(TransferDecoder("srm"), load(real / "pain/odd"))


def test_mdms_joins_hcps_two_runs_only_with_same_people(real, braintl, tmp_path):
    arguments = [
        "transfer",
        "--method",
        "mdms",
        "--source",
        real / "hcp-wm/LR",
        "--out",
        tmp_path / "out",
        *FAST_AUDIT_FLAGS,
    ]
    assert "found none" in braintl(*arguments, "--target", real / "hcp-wm/RL", status=2)
    target = ["--target", real / "hcp-wm/RL-same-people", "--same-people"]
    assert "share their errors" in braintl(*arguments, *target)
    braintl("predict", "--model", tmp_path / "out/model", *target, "--out", tmp_path / "again", "-q")
    first, repeated = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("out", "again"))
    assert first["balanced_accuracy"] == repeated["balanced_accuracy"] > 0.25


def test_synchronised_protocol_is_reported_in_every_output(real, braintl, tmp_path):
    data = ["--source", real / "hcp-wm/LR", "--target", real / "hcp-wm/RL", "--out", tmp_path / "out"]
    output = braintl("transfer", *data, "--method", "srm", "--protocol", "synchronised", *FAST_AUDIT_FLAGS)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["used_target_labels"] and metrics["noise_balanced_accuracy"] > 0.9
    assert "White noise" in output and "White noise" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("max_precomputed", [0, 130, 7000])
def test_svm_matches_sklearn_for_every_kernel_strategy(monkeypatch, max_precomputed):
    monkeypatch.setattr("braintl.classifiers.MAX_PRECOMPUTED_KERNEL_SAMPLES", max_precomputed)
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat([0, 1, 2], [100, 40, 60]))
    Z = 5 + rng.normal(size=(200, 6)) + np.eye(6)[y]
    reference = SVC(gamma=1 / Z.var(axis=0).sum(), class_weight="balanced").fit(Z, y)
    actual = RbfSvm.fit(Z, y)
    assert len(actual.support) == len(reference.support_)
    assert_allclose(actual.compute_scores(Z + 0.1), reference.decision_function(Z + 0.1), atol=1e-8)
