"""Voxels in a mask, probabilistic atlases, and volumes in lists of maps."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine, from_matvec
from nibabel.cifti2 import BrainModelAxis, ScalarAxis
from nilearn.maskers import NiftiMapsMasker, NiftiMasker
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from braintl.atlas.extract import region_signals
from braintl.atlas.features import load_feature_space
from braintl.atlas.weight_maps import write_weight_image
from braintl.data.load import load
from braintl.errors import InputError
from braintl.utilities.model_file import read_model, write_model

AFFINE = from_matvec(np.diag([-2.0, 2, 2]), [10, -8, -6])


def make_mask(shape=(8, 9, 7), affine=AFFINE):
    return nib.Nifti1Image((np.random.default_rng(0).random(shape) < 0.5).astype(np.uint8), affine)


def make_run(shape=(8, 9, 7, 5), affine=AFFINE):
    return nib.Nifti1Image(np.random.default_rng(1).normal(100, 10, shape).astype(np.float32), affine)


def make_maps():
    rng = np.random.default_rng(2)
    return nib.Nifti1Image(rng.random((8, 9, 7, 4)) * (rng.random((8, 9, 7, 4)) < 0.5), AFFINE)


@pytest.mark.parametrize("smoothing", [None, 5])
def test_voxel_signals_match_nilearn(smoothing):
    expected = NiftiMasker(make_mask(), smoothing_fwhm=smoothing, standardize=None).fit_transform(make_run())
    actual = region_signals(make_run(), load_feature_space(mask=make_mask()), smoothing=smoothing)
    assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_resampling_recovers_a_linear_gradient(seed):
    rng, gradient = np.random.default_rng(seed), np.array([1.0, -2, 0.5])
    voxel_size = rng.uniform(0.8, 4)
    matrix = Rotation.random(rng=rng).as_matrix() * voxel_size
    shape = (int(50 / voxel_size),) * 3
    affine = from_matvec(matrix, -matrix @ np.divide(shape, 2))
    image = nib.Nifti1Image(200 + apply_affine(affine, np.indices(shape).transpose(1, 2, 3, 0)) @ gradient, affine)
    expected = 200 + apply_affine(AFFINE, np.argwhere(make_mask().dataobj)) @ gradient
    tolerance = 0.01 if voxel_size >= 2 else 0.5  # a box cuts finer voxels unevenly
    assert_allclose(region_signals(image, load_feature_space(mask=make_mask())).iloc[0], expected, atol=tolerance)


def test_missing_voxels_do_not_dilute_their_neighbours():
    values = np.full((8, 9, 7, 2), 5.0)
    values[:3], values[:, :2, :, 1] = 0, np.nan
    image = nib.Nifti1Image(values, AFFINE @ from_matvec(np.eye(3), [0.3, 0.3, 0]))
    voxels = load_feature_space(mask=make_mask())
    volumes = voxels.to_image(region_signals(image, voxels, smoothing=4).to_numpy().T).get_fdata()
    assert_allclose(volumes[4:, 3:][voxels.regions[4:, 3:] > 0], 5, rtol=1e-5)
    assert np.isnan(volumes[:3][voxels.regions[:3] > 0]).all()
    assert np.isnan(volumes[4:, 1][voxels.regions[4:, 1] > 0]).all(axis=0).tolist() == [False, True]
    assert_allclose(volumes[3, 3:][voxels.regions[3, 3:] > 0], 5, rtol=1e-5)


def test_grayordinates_are_matched_by_position():
    left = BrainModelAxis.from_surface(np.arange(3), 4, "cortex_left")
    thalamus = BrainModelAxis.from_mask(np.ones((1, 1, 2)), "thalamus_left", AFFINE)
    mask = nib.Cifti2Image(np.array([[1.0, 0, 1, 0, 1]]), (ScalarAxis(["mask"]), left + thalamus))
    image = nib.Cifti2Image(np.arange(1.0, 9).reshape(2, 4), (ScalarAxis(["a", "b"]), thalamus + left[1:]))
    signals = region_signals(image, load_feature_space(mask=mask))
    assert list(signals) == ["cortex_left_0", "cortex_left_2", "x10_y-8_z-4"]
    assert_array_equal(signals, [[np.nan, 4, 2], [np.nan, 8, 6]])


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"atlas": make_mask()}, "mask-as-atlas"),
        ({"atlas": make_maps(), "mask": make_mask()}, "atlas-and-mask"),
        ({"mask": nib.Nifti1Image(np.zeros((3, 3, 3)), AFFINE)}, "empty-mask"),
        ({"mask": make_run()}, "invalid-mask"),
        ({"mask": make_run((8, 9, 7))}, "invalid-mask"),
        ({"atlas": make_run()}, "invalid-atlas"),
    ],
)
def test_invalid_feature_space_is_rejected(arguments, code):
    with pytest.raises(InputError) as error:
        load_feature_space(**arguments)
    assert [diagnostic.code for diagnostic in error.value.diagnostics] == [code]


def test_mask_in_another_space_is_rejected(tmp_path):
    make_mask().to_filename(path := tmp_path / "space-T1w_mask.nii")
    with pytest.raises(InputError, match="MNI152NLin6Asym space, but the mask is in native space"):
        region_signals(make_run(), load_feature_space(mask=path), space="MNI152NLin6Asym")
    assert len(region_signals(make_run(), load_feature_space(mask=f"{path}::space=any"), space="MNI152NLin6Asym")) == 5
    with pytest.raises(InputError, match="the mask do not overlap"):
        region_signals(make_run(affine=from_matvec(np.eye(3), [500, 0, 0])), load_feature_space(mask=make_mask()))


@pytest.mark.parametrize("smoothing", [None, 5])
@pytest.mark.parametrize("affine", [AFFINE, from_matvec(np.diag([1.7, 1.7, 1.7]), [-3.5, -7.5, -5.5])])
def test_probabilistic_signals_match_nilearn(affine, smoothing):
    run = make_run(affine=affine)
    expected = NiftiMapsMasker(make_maps(), smoothing_fwhm=smoothing, standardize=None).fit_transform(run)
    assert_allclose(region_signals(run, make_maps(), smoothing=smoothing), expected, rtol=1e-5)


def test_real_probabilistic_signals_match_nilearn(real):
    atlas_path, image = real / "atlases/modl64.nii.gz", nib.load(real / "rejection/maps/sub-01_heat.nii.gz")
    is_valid = np.nan_to_num(image.get_fdata()) != 0
    masker = NiftiMapsMasker(atlas_path, mask_img=nib.Nifti1Image(np.uint8(is_valid), image.affine), standardize=None)
    expected = masker.fit_transform(image).ravel()
    assert_allclose(region_signals(image, atlas_path).iloc[0], expected, atol=1e-4 * np.abs(expected).max())


def test_probabilistic_atlas_is_stored_with_its_names(tmp_path):
    make_maps().to_filename(tmp_path / "maps.nii.gz")
    (tmp_path / "maps.csv").write_text("Component,Difumo_names\n1,insula\n2,cuneus\n3,pons\n4,vermis\n")
    atlas = load_feature_space(tmp_path / "maps.nii.gz")
    write_model(tmp_path / "model", atlas)
    assert atlas.names == ("insula", "cuneus", "pons", "vermis")
    assert read_model(tmp_path / "model") == atlas
    assert region_signals(make_run(), read_model(tmp_path / "model")).equals(region_signals(make_run(), atlas))


def test_weight_image_of_a_probabilistic_atlas_gives_the_same_responses(tmp_path):
    atlas = load_feature_space(make_maps())
    weights = pd.DataFrame({"response": [1.0, -2, 0, 3]}, atlas.columns)
    write_weight_image(tmp_path / "weights.nii", atlas, weights)
    actual = np.tensordot(nib.load(tmp_path / "weights.nii").get_fdata()[..., 0], make_run().get_fdata(), 3)
    assert_allclose(actual, region_signals(make_run(), atlas) @ weights["response"], rtol=1e-5)


def write_volume_list(directory, volumes):
    make_run().to_filename(directory / "series.nii.gz")
    table = pd.DataFrame({"path": "series.nii.gz", "volume": volumes, "subject": "01", "label": "heat"})
    table.to_csv(directory / "trials.tsv", sep="\t", index=False)
    return directory / "trials.tsv"


def test_volumes_are_read_in_the_order_of_the_list(tmp_path):
    samples = load(write_volume_list(tmp_path, [4, 0, 2]), mask=make_mask())
    assert_array_equal(samples.X, make_run().get_fdata()[make_mask().get_fdata() > 0].T[[4, 0, 2]])


@pytest.mark.parametrize(
    ("volumes", "message"),
    [
        ([0, 5], "lists volume 5"),
        ([0, -1], "is -1"),
        ([0.5], "is 0.5"),
        ([1, 1], "more than once"),
        ([0, None], "has 5"),
    ],
)
def test_invalid_volume_is_rejected(tmp_path, volumes, message):
    with pytest.raises(InputError, match=message):
        load(write_volume_list(tmp_path, volumes), mask=make_mask())
