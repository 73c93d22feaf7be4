"""Region signals agree with nilearn however an image is stored, and damaged images are named."""

import gzip
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import from_matvec
from nibabel.cifti2 import BrainModelAxis, LabelAxis, SeriesAxis
from nilearn.image import resample_img
from nilearn.maskers import NiftiLabelsMasker
from numpy.testing import assert_allclose, assert_array_equal

from braintl.atlas import images
from braintl.atlas.extract import are_zeros_values, region_signals, resample_labels, validate_image
from braintl.atlas.images import inspect_image
from braintl.atlas.labels import load_atlas
from braintl.errors import InputError

rng = np.random.default_rng(0)
AFFINE = from_matvec(np.diag([2.0, 3, 2.5]), [-8, -12, -9])
CODES = rng.choice([0, 3, 40, 2001], (9, 10, 8)).astype(np.int16)
ATLAS = nib.Nifti1Image(CODES, AFFINE)
VALUES = rng.normal(1000, 50, (9, 10, 8, 7)).astype(np.float32)
RUN = nib.Nifti1Image(VALUES, AFFINE)


@pytest.fixture(autouse=True, scope="module")
def use_small_blocks():
    """Make even these small images take several blocks, the last one partly filled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "_BUFFER_BYTES", 9000)
        yield


def compute_nilearn_signals(image, atlas=ATLAS, **options):
    return NiftiLabelsMasker(atlas, standardize=None, **options).fit_transform(image)


def compute_means(values):
    return np.column_stack([np.nanmean(values[code == CODES], axis=0, dtype=float) for code in (3, 40, 2001)])


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<i2", ">i2", "<f8", "<u1"])
def test_storage_formats_are_equivalent(tmp_path, suffix, image_class, dtype):
    header = image_class.header_class(endianness=dtype[0])
    header.set_data_dtype(dtype)
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"moves the voxels further into the file"))
    nib.save(image_class(VALUES, AFFINE, header), path := tmp_path / f"bold{suffix}")
    stored = nib.load(path)
    assert stored.get_data_dtype() == dtype
    assert (stored.dataobj.slope != 1) == ("f" not in dtype)
    for source in (path, str(path), stored):
        assert_allclose(region_signals(source, ATLAS), compute_means(stored.get_fdata()), rtol=1e-10)


@pytest.mark.parametrize("name", ["map.img", "map.mgz", "map.nii.bz2"])
def test_other_formats(tmp_path, name):
    nib.save(RUN.slicer[..., 0], tmp_path / name)
    assert_allclose(region_signals(tmp_path / name, ATLAS), compute_means(VALUES[..., :1]))


def test_multi_member_gzip(tmp_path):
    content = RUN.to_bytes()
    (path := tmp_path / "bold.nii.gz").write_bytes(gzip.compress(content[:5000]) + gzip.compress(content[5000:]))
    assert inspect_image(path).volume_count == 7
    assert_allclose(region_signals(path, ATLAS), compute_means(VALUES))


def test_orientation_and_singleton_axes_are_ignored():
    orientation = [[2, -1], [0, 1], [1, -1]]
    for atlas in (ATLAS.as_reoriented(orientation), nib.Nifti1Image(CODES[..., None], AFFINE)):
        for run in (RUN, RUN.as_reoriented(orientation), nib.Nifti1Image(VALUES[:, :, :, None], AFFINE)):
            signals = region_signals(run, atlas)
            assert_allclose(signals, compute_means(VALUES))
            assert signals.attrs["coverage"] == {"3": 1, "40": 1, "2001": 1}


@given(st.sampled_from([0.5, 1, 1.5, 2]), st.sampled_from([0, 0.5, 1, 1.25, -3]), st.sampled_from([0, 0.3]))
def test_resampling_matches_nilearn(zoom, shift, angle):
    target = AFFINE @ from_matvec(zoom * nib.eulerangles.euler2mat(angle), [shift] * 3)
    expected = resample_img(ATLAS, target, (7, 8, 9), interpolation="nearest")
    assert_array_equal(resample_labels(CODES, AFFINE, target, (7, 8, 9)), expected.dataobj)


@pytest.mark.parametrize("smoothing", [None, 2, 8, 30])
def test_mask_and_smoothing_match_nilearn(smoothing):
    mask_values = np.zeros((20, 31, 22), np.uint8)
    mask_values[3:15, 5:] = 1
    mask = nib.Nifti1Image(mask_values, from_matvec(np.eye(3), AFFINE[:3, 3]))
    signals = region_signals(RUN, ATLAS, mask=mask, smoothing=smoothing)
    assert_allclose(signals, compute_nilearn_signals(RUN, mask_img=mask, smoothing_fwhm=smoothing), rtol=1e-5)
    fractions = [(CODES[2:8, 2:] == code).sum() / (code == CODES).sum() for code in (3, 40, 2001)]
    assert_allclose(list(signals.attrs["coverage"].values()), fractions, atol=1e-6)


@pytest.mark.parametrize("smoothing", [None, 4])
def test_a_masked_out_region_keeps_its_column(smoothing):
    mask = nib.Nifti1Image((CODES != 40).astype(np.uint8), AFFINE)
    signals = region_signals(RUN, ATLAS, mask=mask, smoothing=smoothing)
    assert signals["40"].isna().all()
    assert_allclose(signals[["3", "2001"]], region_signals(RUN, ATLAS, smoothing=smoothing)[["3", "2001"]])
    assert signals.attrs["coverage"] == {"3": 1, "40": 0, "2001": 1}


def test_nan_and_infinite_voxels_are_excluded():
    incomplete = np.where(np.random.default_rng(1).random(VALUES.shape) < 0.2, np.nan, VALUES)
    for fill_value in (np.nan, np.inf):
        signals = region_signals(nib.Nifti1Image(np.nan_to_num(incomplete, nan=fill_value), AFFINE), ATLAS)
        assert_allclose(signals, compute_means(incomplete))
        assert_allclose(list(signals.attrs["coverage"].values()), 0.8, atol=0.04)
    flat = nib.Nifti1Image(incomplete * 0 + 5, AFFINE)
    assert_allclose(region_signals(flat, ATLAS, smoothing=6), 5)


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (RUN, {"smoothing": -1}, "from 0 to 30"),
        (RUN, {"smoothing": np.nan}, "from 0 to 30"),
        (RUN, {"mask": RUN}, "cannot be a brain mask"),
        (RUN, {"mask": ATLAS}, "several values"),
        (RUN, {"mask": nib.Nifti1Image(CODES * 0, AFFINE)}, "leaves nothing"),
        (nib.Nifti1Image(VALUES * np.nan, AFFINE), {}, "NaN in every region"),
        (nib.Nifti1Image(VALUES.astype(np.complex64), AFFINE), {}, "Expected real numbers"),
        (nib.Nifti1Image(VALUES[:, :, 0, 0], AFFINE), {}, "Expected one volume"),
        (nib.Nifti1Image(np.ones((9, 10, 8, 2, 3)), AFFINE), {}, "Expected one volume"),
    ],
)
def test_invalid_arguments_are_rejected(image, options, cause):
    with pytest.raises(InputError, match=cause):
        region_signals(image, ATLAS, **options)


@pytest.mark.parametrize(
    ("step", "unit", "tr"),
    [
        (2, "sec", 2),
        (0.72, "unknown", 0.72),
        (2000, "msec", 2),
        (2e6, "usec", 2),
        (1, "sec", 1),
        (1, "unknown", None),
        (0, "sec", None),
        (2000, "sec", None),
        (2, "msec", None),
        (2, "hz", None),
    ],
)
def test_header_tr(tmp_path, step, unit, tr):
    image = nib.Nifti1Image(VALUES, AFFINE)
    image.header.set_zooms((2, 3, 2.5, step))
    image.header.set_xyzt_units("mm", unit)
    nib.save(image, tmp_path / "bold.nii")
    assert inspect_image(tmp_path / "bold.nii").tr == tr


def make_file_with_shape(*shape):
    content = RUN.to_bytes()
    return content[:42] + np.array(shape, "<i2").tobytes() + content[50:]


@pytest.mark.parametrize("read", [inspect_image, lambda path: region_signals(path, ATLAS)])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bold.nii", RUN.to_bytes()[:-1], "truncated"),
        ("bold.nii.gz", gzip.compress(RUN.to_bytes())[:-3000], "truncated"),
        ("bold.nii.gz", gzip.compress(RUN.to_bytes())[:-3], "truncated"),
        ("bold.nii.gz", gzip.compress(RUN.to_bytes())[:100], "damaged"),
        ("bold.nii.gz", gzip.compress(RUN.to_bytes()[:-4]), "truncated"),
        ("bold.nii.gz", gzip.compress(make_file_with_shape(30000, 30000, 30000, 30000)), "claims a size of 30000"),
        ("bold.nii.gz", gzip.compress(make_file_with_shape(500, 500, 500, 9000)), "cannot hold"),
        ("bold.nii", make_file_with_shape(9, -10, 8, 7), "claims a size"),
        ("bold.nii", make_file_with_shape(9, 10, 8, 0), "claims a size"),
        ("bold.nii.gz", b"", "not a NIfTI"),
        ("bold.nii.gz", b"<html>404</html>", "not a NIfTI"),
        ("bold.nii.gz", b"/annex/objects/MD5E-s1--0a.nii.gz\n", "datalad get"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_files_are_rejected(tmp_path, read, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_a_changed_byte_fails_the_checksum(tmp_path):
    compressed = bytearray(gzip.compress(RUN.to_bytes(), compresslevel=0))
    compressed[-500] ^= 1
    (tmp_path / "bold.nii.gz").write_bytes(compressed)
    with pytest.raises(InputError, match="damaged"):
        region_signals(tmp_path / "bold.nii.gz", ATLAS)


def test_a_fetched_datalad_link_is_read(tmp_path):
    nib.save(RUN, tmp_path / "content.nii.gz")
    (tmp_path / "bold.nii.gz").symlink_to((tmp_path / "content.nii.gz").rename(tmp_path / "MD5E-s1--0a"))
    assert_allclose(region_signals(tmp_path / "bold.nii.gz", ATLAS), compute_means(VALUES))


def test_long_run_is_streamed(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((40, 40, 40, 200), np.float32), AFFINE), path := tmp_path / "bold.nii.gz")
    tracemalloc.start()
    signals = region_signals(path, ATLAS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert signals.shape == (200, 3)
    assert peak < 0.1 * 40**3 * 200 * 4


def test_threads_do_not_mix_images(tmp_path):
    for shift in range(8):
        nib.save(nib.Nifti1Image(VALUES + 128 * shift, AFFINE), tmp_path / f"{shift}.nii.gz")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(region_signals, sorted(tmp_path.iterdir()), [load_atlas(ATLAS)] * 8)
    for shift, signals in enumerate(results):
        assert_allclose(signals, compute_means(VALUES) + 128 * shift, rtol=1e-6)


def make_grayordinates(vertices, mesh=600, size=2):
    voxels = BrainModelAxis.from_mask(np.ones((2, 2, 2)), "thalamus_left", np.diag([size, size, size, 1.0]))
    left, right = (BrainModelAxis.from_surface(vertices, mesh, f"cortex_{side}") for side in ("left", "right"))
    return left + right + voxels


@pytest.fixture
def dlabel(tmp_path):
    names = {0: "???", 4: "L_front", 5: "L_back", 9: "R_all", 30: "thalamus"}
    codes = np.repeat([4, 5, 9, 30], [300, 300, 600, 8]).astype(np.float32)
    table = LabelAxis(["parcels"], [{code: (name, (0, 0, 0, 1)) for code, name in names.items()}])
    nib.save(
        nib.Cifti2Image(codes[None], (table, make_grayordinates(np.arange(600)))), path := tmp_path / "a.dlabel.nii"
    )
    return path


def write_dtseries(path, axis, dtype=np.float32):
    values = np.random.default_rng(2).normal(100, 10, (5, len(axis)))
    nib.Cifti2Image(values, (SeriesAxis(0, 0.72, 5), axis)).to_filename(path, dtype=dtype)
    return nib.load(path).get_fdata()


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_cifti_without_the_medial_wall(tmp_path, dlabel, dtype):
    values = write_dtseries(path := tmp_path / "run.dtseries.nii", make_grayordinates(np.arange(150, 600)), dtype)
    info, signals = validate_image(path, dlabel, "fsLR"), region_signals(path, dlabel)
    assert (info.volume_count, info.tr) == (5, 0.72)
    assert_allclose(signals.T, [block.mean(axis=1) for block in np.split(values, [150, 450, 900], axis=1)])
    assert signals.attrs["coverage"] == {"L_front": 0.5, "L_back": 1, "R_all": 0.75, "thalamus": 1}


def test_extraction_inverts_to_image(tmp_path, dlabel):
    for atlas, name in ((load_atlas(dlabel), "maps.dscalar.nii"), (load_atlas(ATLAS), "maps.nii.gz")):
        values = np.arange(2.0 * len(atlas.names)).reshape(-1, 2)
        values[1, 0] = np.nan
        nib.save(atlas.to_image(values), tmp_path / name)
        signals = region_signals(tmp_path / name, atlas)
        assert_array_equal(signals.T, values)
        assert_array_equal(atlas.to_image(signals.T[::-1]).dataobj, atlas.to_image(values).dataobj)


def test_mismatched_cifti_files_are_rejected(tmp_path, dlabel):
    path = tmp_path / "run.dtseries.nii"
    for axis, cause in (
        (make_grayordinates([0], mesh=900), "mesh of 900"),
        (make_grayordinates([0], size=1.6), "voxels of"),
    ):
        write_dtseries(path, axis)
        with pytest.raises(InputError, match=rf"dtseries\.nii has (a )?{cause}"):
            validate_image(path, dlabel)
    for image, atlas, cause in ((path, ATLAS, "dlabel"), (RUN, dlabel, "a volume atlas"), (path, path, "not labels")):
        with pytest.raises(InputError, match=cause):
            validate_image(image, atlas)
    with pytest.raises(InputError, match="only to volumes"):
        region_signals(path, dlabel, smoothing=4)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="truncated"):
        inspect_image(path)


def test_cifti_with_zero_pixdim_gives_the_same_signals(tmp_path, dlabel):
    values = np.random.default_rng(0).normal(size=(5, 1208)).astype("float32")
    path = tmp_path / "run.dtseries.nii"
    nib.save(nib.Cifti2Image(values, (SeriesAxis(0, 2, 5), make_grayordinates(np.arange(600)))), path)
    expected = region_signals(path, dlabel)
    for file in (path, dlabel):
        content = bytearray(file.read_bytes())
        content[104:168] = bytes(64)  # the eight doubles of a NIfTI-2 header's pixdim
        file.write_bytes(content)
    assert region_signals(path, dlabel).equals(expected)


def test_real_glasser_atlas_gives_360_regions(real):
    series = real / "cifti/Conte69.MyelinAndCorrThickness.32k_fs_LR.dtseries.nii"
    signals = region_signals(series, real / "cifti/glasser.dlabel.nii")
    assert signals.shape == (2, 360) and signals.notna().all(axis=None)
    assert signals["L_V1_ROI"][0] > signals["L_46_ROI"][0]  # primary visual cortex has more myelin


OUTSIDE = np.broadcast_to(np.arange(8) < 3, CODES.shape)  # slices outside the field of view


@pytest.mark.parametrize("smoothing", [None, 6])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("volume_count", [1, 7])
@pytest.mark.parametrize("baseline", [0, 1000])
def test_zero_filled_voxels_equal_nan_voxels(tmp_path, baseline, volume_count, dtype, smoothing):
    values = VALUES[..., :volume_count] - 1000 + baseline
    zero_filled, nan_filled = (
        nib.Nifti1Image(np.where(OUTSIDE[..., None], fill, values), AFFINE) for fill in (0, np.nan)
    )
    zero_filled.to_filename(tmp_path / "bold.nii", dtype=dtype)
    signals = region_signals(tmp_path / "bold.nii", ATLAS, smoothing=smoothing)
    assert_allclose(signals, region_signals(nan_filled, ATLAS, smoothing=smoothing), atol=0.01)
    expected = [1 - OUTSIDE[code == CODES].mean() for code in (3, 40, 2001)]
    assert_allclose(list(signals.attrs["coverage"].values()), expected, atol=1e-6)


def test_zero_filled_region_is_missing_despite_smoothing():
    signals = region_signals(nib.Nifti1Image(VALUES * (CODES != 40)[..., None], AFFINE), ATLAS, smoothing=6)
    assert signals["40"].isna().all() and signals.attrs["coverage"] == {"3": 1, "40": 0, "2001": 1}


Z_SCORES = (VALUES - 1000) / 50


@pytest.mark.parametrize(
    "values",
    [
        Z_SCORES[..., :1] * (np.abs(Z_SCORES[..., :1]) > 1.64),
        (2 * Z_SCORES[..., :1]).round(),
        np.abs(5 * Z_SCORES).round(),
    ],
    ids=["thresholded map", "rounded map", "integer series"],
)
def test_measured_zeros_are_values(values):
    signals = region_signals(nib.Nifti1Image(values, AFFINE), ATLAS)
    assert_allclose(signals, compute_means(values))
    assert signals.attrs["coverage"] == {"3": 1, "40": 1, "2001": 1}


def test_zero_filled_grayordinates_are_missing(tmp_path, dlabel):
    values = np.random.default_rng(0).normal(100, 10, (5, 1208)) * (np.arange(1208) >= 150)
    nib.save(nib.Cifti2Image(values, (SeriesAxis(0, 2, 5), make_grayordinates(np.arange(600)))), tmp_path / "a.nii")
    signals = region_signals(tmp_path / "a.nii", dlabel)
    assert_allclose(signals["L_front"], values[:, 150:300].mean(axis=1))
    assert signals.attrs["coverage"] == {"L_front": 0.5, "L_back": 1, "R_all": 1, "thalamus": 1}


def test_real_maps_are_distinguished_from_their_thresholded_versions(real):
    for path in sorted((real / "rejection/maps").glob("*_heat.nii.gz"))[:10]:
        values = nib.load(path).get_fdata().ravel()
        assert not are_zeros_values(values)
        for threshold in np.quantile(np.abs(values[values != 0]), [0.5, 0.9, 0.99]):
            assert are_zeros_values(values * (np.abs(values) > threshold))
