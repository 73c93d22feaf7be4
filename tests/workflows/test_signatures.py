"""Weight maps give the responses of a direct computation, and exported maps those of their decoder."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.cifti2 import BrainModelAxis, ScalarAxis
from nilearn.image import resample_to_img
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from studies import write_file

from braintl import TransferDecoder, TransferRegressor
from braintl.atlas.features import load_feature_space
from braintl.data.load import load
from braintl.datasets.simulation import SimulationDesign, write_studies
from braintl.errors import InputError
from braintl.workflows import export_weights

AFFINE, SHAPE = np.array([[-4.0, 0, 0, 20], [0, 4, 0, -40], [0, 0, 4, 0], [0, 0, 0, 1]]), (8, 8, 8)
PATTERN = np.random.default_rng(0).normal(0.2, 0.2, SHAPE)
REGIONS = np.arange(1, 9, dtype="i2").reshape(2, 2, 2).repeat([3, 5], 0).repeat(4, 1).repeat(4, 2)
GRAYORDINATES = BrainModelAxis.from_surface(np.arange(512), 600, "CortexLeft")


def make_volume(values, affine=AFFINE, space="mni"):
    image = nib.Nifti1Image(values.astype("f4"), affine)
    image.set_sform(affine, space)
    return image


def make_dscalar(values):
    maps = values.reshape(512, -1).T.astype("f4")
    return nib.Cifti2Image(maps, (ScalarAxis([f"map{index}" for index in range(len(maps))]), GRAYORDINATES))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One study three times: as volumes, as volumes on a finer grid with missing slices, and as CIFTI."""
    root, rng = tmp_path_factory.mktemp("signatures"), np.random.default_rng(1)
    table = pd.DataFrame({"subject": np.arange(72) // 9, "volume": np.arange(72) % 9})
    table = table.assign(label=["pain", "touch", "warm"] * 24, rating=np.tile([2, 0, 1], 24) + rng.uniform(size=72))
    for subject, rows in table.groupby("subject"):
        volumes = rng.normal(3, 1, (*SHAPE, 9)) + 0.5 * PATTERN[..., None] * rows["rating"].to_numpy()
        write_file(root / f"volume{subject}.nii", make_volume(volumes))
        write_file(root / f"cifti{subject}.dscalar.nii", make_dscalar(volumes))
        finer = volumes.repeat(2, axis=2) * (np.arange(16) > subject % 3)[:, None]
        write_file(root / f"finer{subject}.nii", make_volume(finer, AFFINE @ np.diag([1, 1, 0.45, 1])))
    for name, suffix in [("volume", ".nii"), ("finer", ".nii"), ("cifti", ".dscalar.nii")]:
        write_file(root / f"{name}.tsv", table.assign(path=name + table["subject"].astype(str) + suffix))
    images = {"weights": PATTERN, "regions": REGIONS, "mask": np.ones(SHAPE)}
    for name, values in images.items():
        write_file(root / f"{name}.nii.gz", make_volume(values))
        write_file(root / f"{name}.dscalar.nii", make_dscalar(values))
    return root


@pytest.fixture
def predict(braintl, tmp_path):
    def run_predict(model, target, *options, status=0):
        out = tmp_path / "out"
        arguments = "--model", model, "--target", target, *options, "--out", out, "--overwrite", "--jobs", 1, "-q"
        output = braintl("predict", *arguments, status=status)
        if status:
            return output
        return pd.read_csv(out / "predictions.tsv", sep="\t"), json.loads((out / "metrics.json").read_text())

    return run_predict


def compute_direct_responses(weights, list_path):
    """Return the responses after nilearn interpolates each image to the grid of `weights`."""
    options = {"interpolation": "linear", "force_resample": True, "copy_header": True}
    images = (list_path.parent / path for path in pd.read_csv(list_path, sep="\t")["path"].unique())
    resampled = (resample_to_img(image, weights, **options).get_fdata() for image in images)
    return np.concatenate([np.tensordot(weights.get_fdata(), values, 3) for values in resampled])


@pytest.mark.parametrize(("model", "target"), [("weights.nii.gz", "volume"), ("weights.dscalar.nii", "cifti")])
def test_responses_and_scores_equal_a_direct_computation(predict, data, model, target):
    table, metrics = predict(data / model, data / f"{target}.tsv", "--positive", "pain", "--negative", "warm")
    assert_allclose(table["response"], compute_direct_responses(make_volume(PATTERN), data / "volume.tsv"), rtol=1e-5)
    scored = table[table["original_label"] != "touch"]
    assert metrics["auc"] == pytest.approx(roc_auc_score(scored["label"] == "pain", scored["response"]))
    assert metrics["forced_choice"]["value"] == 1 and metrics["forced_choice"]["interval"][0] == pytest.approx(
        0.025**0.125
    )
    assert metrics["audit"]["verdict"] == "significant" and metrics["balanced_accuracy"] is None


def test_finer_rotated_map_equals_nilearn_on_its_grid(predict, data, tmp_path):
    affine = np.array([[0, 1.5, 0, -6], [1.3, 0, 0, -38], [0, 0, -1.7, 27], [0, 0, 0, 1]])
    weights = make_volume(np.random.default_rng(2).normal(size=(18, 16, 15)), affine)
    table, metrics = predict(write_file(tmp_path / "fine.nii", weights), data / "volume.tsv", "--outcome", "rating")
    assert_allclose(table["response"], compute_direct_responses(weights, data / "volume.tsv"), atol=0.05)
    correlations = table.groupby("subject")[["response", "outcome"]].corr().to_numpy()[::2, 1]
    assert metrics["correlation"] == pytest.approx(correlations.mean())


def test_target_labels_do_not_choose_the_positive_class(predict, data):
    arguments = data / "weights.nii.gz", data / "volume.tsv"
    table, metrics = predict(*arguments)
    assert metrics["auc"] is None and metrics["audit"] is None and "--positive" in " ".join(metrics["cautions"])
    reversed_table, metrics = predict(*arguments, "--positive", "touch")
    assert metrics["auc"] < 0.1 and metrics["audit"]["verdict"] == "not significant"
    assert table["response"].equals(reversed_table["response"])


@pytest.mark.parametrize(
    ("estimator", "features", "target"),
    [
        (TransferDecoder(), {"atlas": "regions.nii.gz"}, "finer"),
        (TransferDecoder(), {"mask": "mask.nii.gz"}, "finer"),
        (TransferDecoder(), {"mask": "mask.dscalar.nii"}, "cifti"),
        (TransferDecoder("standardised", classifier="lda"), {"mask": "mask.nii.gz"}, "volume"),
        (TransferRegressor(), {"mask": "mask.nii.gz"}, "finer"),
    ],
    ids=str,
)
def test_exported_map_reproduces_the_decision_function(predict, data, tmp_path, estimator, features, target):
    features = {name: data / path for name, path in features.items()}
    source_name, suffix = ("cifti", "dscalar.nii") if target == "cifti" else ("volume", "nii.gz")
    source, test = (load(data / f"{name}.tsv", load_feature_space(**features)) for name in (source_name, target))
    is_classifier = isinstance(estimator, TransferDecoder)
    y = source.table["label"] if is_classifier else np.tile([2.0, 0, 1], 24)
    frozen = estimator.fit(source.X, y, source.domains).calibrate(source.X[:9])
    export_weights(frozen, path := tmp_path / f"exported.{suffix}", **features)
    expected = frozen.decision_function(test.X)[:, 2] if is_classifier else frozen.predict(test.X)
    table, metrics = predict(f"{path}::map={'warm' if is_classifier else 1}", data / f"{target}.tsv")
    assert_allclose(table["response"], expected, atol=1e-3 * expected.std())
    assert metrics.get("positive") == ("warm" if is_classifier else None)
    if target == "volume":  # another program needs only the image and the intercept
        intercept = json.loads((tmp_path / "exported.json").read_text())["Braintl"]["Intercepts"][2]
        direct = compute_direct_responses(nib.load(path).slicer[..., 2], data / "volume.tsv")
        assert_allclose(direct + intercept, expected, atol=1e-3 * expected.std())


@pytest.mark.parametrize(("features", "options"), [("--atlas", ()), ("--mask", ("--outcome", "rating"))])
def test_transfer_writes_maps_that_predict_applies(braintl, predict, data, tmp_path, features, options):
    name, path, suffix = (
        ("cifti", "mask.dscalar.nii", "dscalar.nii") if options else ("volume", "regions.nii.gz", "nii.gz")
    )
    source, target = (f"{data}/{name}.tsv::sub={subjects}" for subjects in ("0-5", "6-7"))
    options += features, data / path, "--correction", "fdr", "--noise-draws", 3, "--jobs", 1, "-q"
    braintl("transfer", "--source", source, "--target", target, *options, "--out", tmp_path / "fitted")
    for kind in ("patterns", "patterns_t", "patterns_thresholded", "weights_t"):
        values = nib.load(tmp_path / f"fitted/{kind}.{suffix}").get_fdata()
        assert values.shape == ((1, 512) if name == "cifti" else (*SHAPE, 3))
        assert "thresholded" in kind or values.reshape(512, -1)[:, 0].mean() > 0  # pain, or the rating
    _, metrics = predict(f"{tmp_path}/fitted/weights.{suffix}::map=1", target)
    assert metrics["correlation" if name == "cifti" else "auc"] > 0.8


def test_unfrozen_or_nonlinear_decoder_is_not_exported(data, tmp_path):
    samples = load(data / "volume.tsv", data / "regions.nii.gz")
    for method, expected in [("auto", "calibrate"), ("raw", "linear")]:
        decoder = TransferDecoder(method).fit(samples.X, samples.table["label"], samples.domains)
        with pytest.raises(InputError, match=expected):
            export_weights(decoder, tmp_path / "weights.nii.gz", atlas=data / "regions.nii.gz")


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (make_volume(np.zeros(SHAPE)), [], "is an empty weight map"),
        (make_volume(np.full(SHAPE, np.nan)), [], "is an empty weight map"),
        (make_volume(np.full(SHAPE, np.inf)), [], "infinite weights"),
        (make_volume(np.ones((*SHAPE, 2))), [], "::map="),
        (make_volume(PATTERN, AFFINE * [1.1, 1, 1, 1], "scanner"), [], "is a volume in native space"),
        (make_volume(PATTERN, AFFINE + np.eye(4, k=3) * 500), [], "do not overlap"),
        (make_volume(PATTERN, AFFINE + np.eye(4, k=3) * 24), [], "mostly outside the target's data"),
        (make_dscalar(PATTERN), [], "is a CIFTI file"),
        (make_volume(PATTERN), ["--positive", "cold"], "its labels are: pain, touch, warm"),
        (make_volume(PATTERN), ["--negative", "warm"], "needs --positive"),
        (make_volume(PATTERN), ["--outcome", "label"], "must be numeric"),
        (make_volume(PATTERN), ["--outcome", "age"], "age"),
    ],
)
def test_invalid_map_or_option_is_refused(predict, data, tmp_path, image, options, expected):
    path = write_file(tmp_path / ("map.dscalar.nii" if isinstance(image, nib.Cifti2Image) else "map.nii"), image)
    assert expected in " ".join(predict(path, data / "volume.tsv", *options, status=2).split())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two simulated studies, their atlas under reversed names, and a mirrored atlas under new names."""
    root = tmp_path_factory.mktemp("runs")
    design = SimulationDesign(studies=2, subjects=3, sessions=1, trials=16, regions=12, signal=3)
    write_studies(root, design)
    image = nib.load(root / "atlas.nii.gz")
    for name, labels, names in [
        ("renamed", image.get_fdata(), design.region_names[::-1]),
        ("mirrored", image.get_fdata()[::-1], [f"area{code}" for code in range(12)]),
    ]:
        write_file(root / f"{name}.nii.gz", nib.Nifti1Image(labels.astype("i2"), image.affine, image.header))
        write_file(root / f"{name}.tsv", pd.DataFrame({"index": range(1, 13), "name": names}))
    return root


def test_regions_match_by_position_only_for_the_same_geometry(braintl, predict, runs, tmp_path):
    options = "--noise-draws", 3, "--jobs", 1, "-q", "--method", "raw", "--classifier", "lda", "--remove-mean"
    options += "--class", "face", "--class", "house"
    for study, atlas in [("a", "atlas"), ("b", "renamed"), ("b", "mirrored")]:
        braintl(
            "extract", runs / f"study-{study}", "--atlas", runs / f"{atlas}.nii.gz", "--out", tmp_path / atlas, "-q"
        )
    sides = "--source", runs / "study-a", "--target", runs / "study-b", "--atlas", runs / "atlas.nii.gz"
    braintl("transfer", *sides, *options, "--out", tmp_path / "images")
    sides = "--source", tmp_path / "atlas", "--target", tmp_path / "renamed"
    braintl("transfer", *sides, *options, "--out", tmp_path / "tables")
    expected, actual = (pd.read_csv(tmp_path / name / "predictions.tsv", sep="\t") for name in ("images", "tables"))
    assert_allclose(actual["p_face"], expected["p_face"], atol=1e-5)
    for model, target in [
        ("images", [tmp_path / "renamed"]),
        ("tables", [runs / "study-b", "--atlas", runs / "renamed.nii.gz"]),
    ]:
        actual, metrics = predict(tmp_path / model, *target)
        assert_allclose(actual["p_face"], expected["p_face"], atol=1e-5)
        assert "matched by position" in " ".join(metrics["notes"])
    assert "0 of the 12 regions" in predict(tmp_path / "images", tmp_path / "mirrored", status=2)

    # The method raw is frozen, so the weights that transfer wrote give its probabilities, on images and on tables.
    weights = tmp_path / "images/weights.nii.gz"
    for target in [[runs / "study-b"], [tmp_path / "renamed", "--atlas", runs / "atlas.nii.gz"]]:
        actual, _ = predict(weights, *target)
        assert_allclose(1 / (1 + np.exp(actual["response"])), expected["p_face"], atol=1e-4)
        assert actual["predicted"].equals(expected["predicted"])
    assert "--same-people" in predict(weights, runs / "study-a", status=2)


def test_published_signature_agrees_with_nilearn(predict, real):
    path, trials = real / "signatures/pdm.nii.gz", pd.read_csv(real / "pain-trials/trials.tsv", sep="\t")
    table, metrics = predict(path, real / "pain-trials/trials.tsv", "--positive", "heat")
    images = [real / "pain-trials" / name for name in trials["path"].unique()]
    weights = resample_to_img(path, images[0], force_resample=True, copy_header=True).get_fdata()
    expected = np.concatenate([np.tensordot(weights, nib.load(image).get_fdata(), 3) for image in images])
    assert np.corrcoef(table["response"], expected)[0, 1] > 0.99
    assert metrics["auc"] == pytest.approx(roc_auc_score(trials["label"] == "heat", expected), abs=0.01)
    first_subject = resample_to_img(images[0], path, "linear", force_resample=True, copy_header=True).get_fdata()
    exact = np.tensordot(nib.load(path).get_fdata(), first_subject, 3)
    assert_allclose(table["response"][: len(exact)], exact, atol=0.01 * exact.std())
    assert metrics["forced_choice"]["value"] == 0.95 and metrics["audit"]["verdict"] == "significant"
