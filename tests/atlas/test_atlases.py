"""Atlases, their name files, and the spaces that they fit."""

import dataclasses
import pickle
from unittest.mock import patch

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from nibabel.cifti2 import BrainModelAxis, LabelAxis
from nilearn.image import math_img
from nilearn.maskers import NiftiLabelsMasker
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from braintl.atlas.extract import region_signals, validate_image
from braintl.atlas.labels import Atlas, load_atlas
from braintl.errors import InputError
from braintl.utilities.tables import read_header

MNI_ATLASES = ["aal", "schaefer100", "mist122"]


def save_labels(path, codes, dtype=np.int16):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.reshape(codes, (-1, 1, 1)).astype(dtype), np.eye(4)), path)
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "index\tname\tcolor\n30\tc\t#fff\n0\tBackground\t#000\n2\ta\t#f00\n7\tb\t#0f0\n"),
        ("a.tsv", "index\tlabel\tnetwork\n2\ta\tx\n7\tb\tx\n30\tc\ty\n"),
        ("a.csv", "\ufeffMy atlas;;\r\n;Index;Name\r\n0;2;a\r\n1;7;b\r\n;;\r\n2;30;c\r\n"),
        ("a.csv", "ROI Label,ROI Name,R,A,S\n2,a,7,0,0\n7,b,30,0,0\n30,c,2,0,0\n"),
        ("a.csv", "label,name\n2.0,a\n7.0,b\n30.0,c\n"),
        ("a.csv", "2,a\n7,b\n30,c\n"),
        ("a.txt", "#No. Label Name: R G B A\n\n0   Unknown 0 0 0 0\n2\ta  1 2 3 0\n7 b\t1 2 3 0\n30  c 1 2 3 0\n"),
        ("a.txt", "2\ta\t120\t18\t131\t0\n7\tb\t120\t18\t132\t0\n30\tc\t120\t18\t133\t0\n"),
        ("a.txt", "FAG\ta\t2\nFAD\tb\t7\nF1G\tc\t30\n"),
        ("a.nii.txt", "1 a 2\r\n2 b 7\r\n3 c 30\r\n\r\n"),
        ("a.txt", "".join(f"{code} { {2: 'a', 7: 'b', 30: 'c'}.get(code, 'other') } 0 0 0 0\n" for code in range(99))),
    ],
)
def test_name_file_formats_are_equivalent(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    atlas = load_atlas(save_labels(tmp_path / "a.nii.gz", [30, 0, 2, 7]))
    assert atlas.names == ("a", "b", "c")
    assert_array_equal(atlas.regions.ravel(), [3, 0, 1, 2])


def test_names_with_spaces_and_numbers(tmp_path):
    path = save_labels(tmp_path / "a.nii", [1, 2])
    for names in (("Area 4", "Area 6"), ("Left insula", "Right frontal pole")):
        (tmp_path / "other.txt").write_text(f"1 {names[0]}\n2 {names[1]}\n")
        assert load_atlas(f"{path}::names={tmp_path / 'other.txt'}").names == names


def test_a_named_region_with_no_voxel_keeps_its_column(tmp_path):
    (tmp_path / "a.tsv").write_text("index\tname\n1\ta\n2\tgone\n3\tc\n")
    path = save_labels(tmp_path / "a.nii", [1, 3])
    signals = region_signals(path, path)
    assert_array_equal(signals, [[1, np.nan, 3]])
    assert signals.attrs["coverage"] == {"a": 1, "gone": 0, "c": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("index\tname\n0\ta\n1\tb\n", r"none for \[2\]"),
        ("index\tname\n1\ta\n1\tb\n2\tc\n", "a label code twice"),
        ("name\tcolor\na\tred\nb\tblue\n", "needs a column `index`"),
        ("Background\na\nb\n", "3 names for 2 label codes"),
        ("x\ty\na\tb\n", "not a list of regions"),
    ],
)
def test_mismatched_name_files_are_rejected(tmp_path, text, cause):
    (tmp_path / "a.tsv").write_text(text)
    with pytest.raises(InputError, match=rf"a\.tsv.*{cause}"):
        load_atlas(save_labels(tmp_path / "a.nii", [1, 2]))


@pytest.mark.parametrize(
    ("values", "cause"),
    [([0, 0.3, 1], "probabilistic"), ([1, 1.5, 2], "interpolated"), ([0, 0], "no regions"), ([-1, 1], "from 0 up")],
)
def test_non_label_images_are_rejected(tmp_path, values, cause):
    with pytest.raises(InputError, match=rf"a\.nii.*{cause}"):
        load_atlas(save_labels(tmp_path / "a.nii", values, np.float32))


def test_run_is_rejected_as_a_probabilistic_atlas():
    with pytest.raises(InputError, match="not a probabilistic atlas: volumes 1 and 2"):
        load_atlas(nib.Nifti1Image(np.ones((2, 2, 2, 3), np.uint8), np.eye(4)))


def test_labels_stored_as_floats_or_scaled_integers(tmp_path):
    image = nib.Nifti1Image(np.array([[[0, 3, 116, 57.0]]]), np.eye(4))
    image.to_filename(tmp_path / "scaled.nii", dtype=np.int16)
    assert nib.load(tmp_path / "scaled.nii").dataobj.slope != 1
    floats = save_labels(tmp_path / "floats.nii", [np.nan, 3, 116, 57], np.float32)
    assert load_atlas(tmp_path / "scaled.nii").names == load_atlas(floats).names == ("3", "57", "116")


def test_scattered_labels_are_not_mistaken_for_interpolation():
    codes = np.random.default_rng(0).integers(0, 40, (30, 30, 30), dtype=np.int16)
    assert len(load_atlas(nib.Nifti1Image(codes, np.eye(4))).names) == 39


@pytest.mark.parametrize(
    ("atlas", "cause"),
    [("schaefer150", "is not an atlas"), ("gone.nii.gz", "does not exist"), ("aal::labels=x", "expected ::names=")],
)
def test_invalid_atlas_arguments_are_rejected(atlas, cause):
    with pytest.raises(InputError, match=cause):
        load_atlas(atlas)


def test_published_atlases_load_from_nilearn_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NILEARN_DATA", str(tmp_path))
    aal = save_labels(tmp_path / "aal_SPM12/aal/atlas/AAL.nii", [2002, 0, 2001])
    label = "<label><index>{}</index><name>Precentral_{}</name></label>"
    aal.with_suffix(".xml").write_text(
        f"<atlas><data>{label.format(2001, 'L')}{label.format(2002, 'R')}</data></atlas>"
    )
    stem = tmp_path / "schaefer_2018/Schaefer2018_200Parcels_17Networks_order"
    save_labels(stem.with_name(stem.name + "_FSLMNI152_1mm.nii.gz"), [0, 1, 2])
    stem.with_suffix(".txt").write_text("1\tLH_Vis_1\t120\t18\t131\t0\n2\tRH_Vis_1\t120\t18\t132\t0\n")
    with patch("requests.Session.send", side_effect=ConnectionError), patch("time.sleep"):
        assert (load_atlas("AAL").names, load_atlas("aal").space) == (("Precentral_L", "Precentral_R"), "MNI")
        assert load_atlas("schaefer200x17").names == ("LH_Vis_1", "RH_Vis_1")
        with pytest.raises(InputError, match="Offline, pass a label image"):
            load_atlas("schaefer100")


def test_digest_depends_on_content(tmp_path):
    atlas = load_atlas(save_labels(tmp_path / "a.nii", [1, 2]))
    assert atlas == Atlas(**dataclasses.asdict(atlas)) == pickle.loads(pickle.dumps(atlas))
    changes = {"names": ("x", "y"), "regions": atlas.regions[::-1], "affine": 2 * atlas.affine, "space": "MNI"}
    assert all(dataclasses.replace(atlas, **{key: value}).digest != atlas.digest for key, value in changes.items())


def make_constant_image(shape, matrix, origin, coordinate_system):
    image = nib.Nifti1Image(np.ones(shape, np.uint8), from_matvec(matrix, origin))
    image.set_sform(image.affine, coordinate_system)
    return image


OBLIQUE = 4 * nib.eulerangles.euler2mat(x=0.2)
MNI_ATLAS = load_atlas(make_constant_image((46, 55, 46), 4 * np.eye(3), (-90, -126, -72), "aligned"))


@pytest.mark.parametrize(
    ("grid", "space", "cause"),
    [
        (((49, 58, 49), 4 * np.eye(3), (-96.5, -132.5, -78.5), "aligned"), None, None),
        (((49, 58, 49), 4 * np.eye(3), (-96.5, -132.5, -78.5), "scanner"), "native", None),
        (((40, 48, 20), 4 * np.eye(3), (-78, -110, 0), "aligned"), None, None),
        (((9, 9, 9), OBLIQUE, (0, 0, 0), "mni"), None, None),
        (((9, 9, 9), OBLIQUE, (0, 0, 0), "scanner"), "MNI152NLin6Asym", None),
        (((46, 55, 46), 4 * np.eye(3), (-90, -126, -72), "aligned"), "T1w", "is in T1w space"),
        (((46, 55, 46), 4 * np.eye(3), (-90, -126, -72), "aligned"), "MNIInfant", "is in MNIInfant space"),
        (((48, 48, 30), 4 * np.eye(3), (-96, -100, -40), "aligned"), "native", "is in native space"),
        (((48, 48, 30), 4 * np.eye(3), (-96, -100, -40), "scanner"), None, "scanner coordinates"),
        (((48, 48, 30), OBLIQUE, (-96, -100, -40), "aligned"), None, "tilted"),
        (((48, 48, 30), 4 * np.eye(3), (-94, -94, -58), "aligned"), None, "centred on zero"),
        (((48, 48, 30), 4 * np.eye(3), (-97.93, -68.02, -46.65), "aligned"), None, "arbitrary origin"),
        (((48, 48, 30), 4 * np.eye(3), (0, 0, 0), "aligned"), None, "holds only"),
    ],
)
def test_mni_atlas_rejects_native_grids(grid, space, cause):
    assert MNI_ATLAS.space == "MNI"
    if cause is None:
        assert validate_image(make_constant_image(*grid), MNI_ATLAS, space).volume_count == 1
    else:
        with pytest.raises(InputError, match=f"{cause}.*the atlas is in MNI space"):
            validate_image(make_constant_image(*grid), MNI_ATLAS, space)


def test_a_native_atlas_does_not_fit_standard_images(tmp_path):
    atlas = save_labels(tmp_path / "sub-01_space-T1w_dseg.nii", [1, 2])
    assert_array_equal(region_signals(save_labels(tmp_path / "sub-01_bold.nii", [5, 6]), atlas), [[5, 6]])
    with pytest.raises(InputError, match="the atlas is in native space"):
        region_signals(save_labels(tmp_path / "sub-01_space-MNI152NLin6Asym_bold.nii", [5, 6]), atlas)


@pytest.mark.parametrize("name", MNI_ATLASES)
def test_real_region_names_match_their_hemisphere(real, name):
    atlas = load_atlas(real / f"atlases/{name}.nii.gz")
    x = atlas.affine[0, 0] * np.arange(len(atlas.regions))[:, None, None] + atlas.affine[0, 3]
    centroid_x = region_signals(
        nib.Nifti1Image(x + np.zeros(atlas.regions.shape, np.float32), atlas.affine), atlas
    ).iloc[0]
    left, right = centroid_x.filter(regex="^L_|_L$|_LH_"), centroid_x.filter(regex="^R_|_R$|_RH_")
    assert min(len(left), len(right)) > 15
    misplaced = {*left[left > 0].index, *right[right < 0].index}
    assert misplaced == (
        {"L_FP_l", "R_FP_l", "R_PCsul"} if name == "mist122" else set()
    )  # errors in the published table


def test_mist_names_match_the_pain_study(real):
    headers = [read_header(path) for path in (real / "pain").rglob("*_timeseries.tsv")]
    assert list(load_atlas(real / "atlases/mist122.nii.gz").names) == max(headers, key=len)


@pytest.mark.parametrize("name", MNI_ATLASES)
def test_real_atlases_fit_standard_maps_and_not_haxby(real, name):
    atlas, image = real / f"atlases/{name}.nii.gz", real / "rejection/maps/sub-01_heat.nii.gz"
    masker = NiftiLabelsMasker(atlas, standardize=None).fit(image)
    nonzero_fractions = masker.transform(math_img("(image != 0) * 1.0", image=image))
    signals = region_signals(image, atlas)
    assert nonzero_fractions.min() < 0.9
    assert_allclose(signals.iloc[0] * nonzero_fractions, masker.transform(image), rtol=1e-5, atol=1e-7)
    assert (list(signals.attrs["coverage"].values()) <= nonzero_fractions + 1e-6).all()
    haxby = min((real / "haxby").rglob("*_bold.nii.gz"))
    with pytest.raises(InputError, match=r"bold\.nii\.gz seems to be in native space"):
        validate_image(haxby, atlas)
    assert validate_image(haxby, f"{atlas}::space=any").tr == 2.5


def test_haxby_fits_its_own_atlas(real):
    atlas, image = real / "atlases/haxby-25mm.nii.gz", min((real / "haxby").rglob("*_bold.nii.gz"))
    expected = NiftiLabelsMasker(atlas, standardize=None).fit_transform(image)
    assert_allclose(region_signals(image, atlas, space="native"), expected, rtol=1e-5)


@pytest.mark.parametrize("name", MNI_ATLASES)
@pytest.mark.parametrize("millimetres", [2, 3, 6])
def test_real_atlases_reject_linear_resampling(real, name, millimetres):
    image = nib.load(real / f"atlases/{name}.nii.gz")
    codes, zoom = np.asarray(image.dataobj).astype(np.uint8), millimetres / image.header.get_zooms()[0]
    shape = [int(size / zoom) for size in codes.shape]
    nearest, linear = (ndimage.affine_transform(codes, [zoom] * 3, 0.5, shape, order=order) for order in (0, 1))
    assert len(load_atlas(nib.Nifti1Image(nearest, np.eye(4))).names) >= 100
    with pytest.raises(InputError, match="interpolated"):
        load_atlas(nib.Nifti1Image(linear, np.eye(4)))


def test_region_named_na_keeps_its_name(tmp_path):
    (tmp_path / "a.tsv").write_text("index\tname\n1\tNA\n2\tinsula\n")
    assert load_atlas(save_labels(tmp_path / "a.nii", [1, 2])).names == ("NA", "insula")


def test_dlabel_map_is_selected_by_name_or_number(tmp_path):
    tables = [{1: (first, (0, 0, 0, 1)), 2: (second, (0, 0, 0, 1))} for first, second in ("ab", "cd")]
    axes = LabelAxis(["coarse", "fine"], tables), BrainModelAxis.from_surface(np.arange(4), 4, "cortex_left")
    nib.save(
        nib.Cifti2Image(np.array([[1, 1, 1, 0], [2, 1, 0, 1]], np.float32), axes), path := tmp_path / "a.dlabel.nii"
    )
    assert load_atlas(f"{path}::map=1").names == ("a",)
    atlas = load_atlas(f"{path}::map=fine")
    assert (atlas, atlas.names, atlas.regions.tolist()) == (load_atlas(f"{path}::map=2"), ("c", "d"), [2, 1, 0, 1])
    for suffix in ("", "::map=0", "::map=3", "::map=other"):
        with pytest.raises(InputError, match="1 = 'coarse'; 2 = 'fine'"):
            load_atlas(f"{path}{suffix}")
    with pytest.raises(InputError, match="Remove ::map="):
        load_atlas(f"{save_labels(tmp_path / 'a.nii', [1, 2])}::map=1")


def test_real_dlabel_maps_match_nibabel(real):
    path = real / "cifti/Conte69.parcellations_VGD11b.32k_fs_LR.dlabel.nii"
    image = nib.load(path)
    for number, (codes, table) in enumerate(zip(image.get_fdata(), image.header.get_axis(0).label, strict=True), 1):
        atlas = load_atlas(f"{path}::map={number}")
        names = np.array(["", *atlas.names])[atlas.regions]
        assert names.tolist() == [table[code][0] if code else "" for code in codes]
