"""The cache of region signals."""

import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from studies import (
    AFFINE,
    EVENTS,
    LABELS,
    assert_features_close,
    assert_same_samples,
    compute_expected_features,
    make_bold,
    make_signals,
    write_atlas,
    write_file,
    write_raw_study,
)

from braintl.atlas.labels import load_atlas
from braintl.data import cache
from braintl.data.load import load
from braintl.data.sampling import Preprocessing
from braintl.errors import InputError
from braintl.utilities.parallel import ExecutionOptions

RUN = "sub-01/func/sub-01_task-stop_run-01"


@pytest.fixture
def read_images(monkeypatch):
    """Return the list of image names whose voxels are read."""
    names, original = [], cache.region_signals

    def record_read(image, *arguments, **options):
        names.append(image.name)
        return original(image, *arguments, **options)

    monkeypatch.setattr(cache, "region_signals", record_read)
    return names


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAINTL_CACHE", str(tmp_path / "cache"))
    return write_raw_study(tmp_path / "study")


@pytest.fixture
def atlas(tmp_path):
    return write_atlas(tmp_path)


def test_a_second_analysis_reads_no_image(study, atlas, read_images, tmp_path):
    first = load(study, atlas)
    assert_same_samples(load(study, atlas, execution=ExecutionOptions(jobs=1)), first)
    write_file(study / f"{RUN}_events.tsv", EVENTS[:3])
    load(f"{study}::sub=01", atlas, Preprocessing("window", high_pass=100))
    assert len(read_images) == 4
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


def test_each_input_is_in_the_key(study, atlas, read_images):
    run = f"{study}::sub=01::run=1"
    load(run, atlas)
    load(run, atlas, Preprocessing(smoothing=8))
    for mask in (LABELS > 1, LABELS < 3):
        write_file(study / f"{RUN}_desc-brain_mask.nii.gz", nib.Nifti1Image(mask.astype("uint8"), AFFINE))
        load(run, atlas)
    write_file(atlas, nib.Nifti1Image(LABELS[::-1], AFFINE))
    load(run, atlas)
    assert len(read_images) == 5


def test_replaced_image_with_equal_size_and_mtime_is_read_again(study, atlas):
    (study / f"{RUN}_bold.nii.gz").unlink()
    for seed in (5, 6):
        os.utime(write_file(study / f"{RUN}_bold.nii", make_bold(make_signals(seed))), (1e9, 1e9))
        assert_features_close(load(f"{study}::sub=01::run=1", atlas), compute_expected_features(make_signals(seed)))


def test_an_interrupted_job_resumes(study, atlas, read_images, monkeypatch):
    record_read = cache.region_signals

    def interrupt_fourth_read(*arguments, **options):
        if len(read_images) == 3:
            raise KeyboardInterrupt
        return record_read(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "region_signals", interrupt_fourth_read)
        load(study, atlas, execution=ExecutionOptions(jobs=1))
    load(study, atlas)
    assert len(read_images) == len(set(read_images)) == 4


def test_corrupt_entries_are_recomputed(study, atlas, tmp_path):
    image, atlas = study / f"{RUN}_bold.nii.gz", load_atlas(atlas)
    first = cache.load_cached_signals(image, atlas, tmp_path)
    (entry,) = tmp_path.rglob("*.safetensors")
    content_bytes = entry.read_bytes()
    flipped = [
        content_bytes[:offset] + bytes([content_bytes[offset] ^ 0x11]) + content_bytes[offset + 1 :]
        for offset in range(0, len(content_bytes), 7)
    ]
    for content in [b"", content_bytes[: len(content_bytes) // 2], *flipped]:
        entry.write_bytes(content)
        reloaded = cache.load_cached_signals(image, atlas, tmp_path)
        assert reloaded.equals(first)
        assert reloaded.attrs == first.attrs


def test_an_entry_is_never_unpickled(study, atlas, read_images, tmp_path):
    first = load(study, atlas)
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.write_bytes(pickle.dumps({"signals": np.zeros((60, 3)), "coverage": np.ones(3)}))
    assert_same_samples(load(study, atlas), first)
    assert len(read_images) == 8


def test_jobs_share_a_cache(study, atlas, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load(study, atlas), range(4)))
    for result in results:
        assert_same_samples(result, load(study, atlas, execution=ExecutionOptions(cache=tmp_path / "separate")))
    assert [file.suffix for file in (tmp_path / "cache").rglob("*.*")] == [".safetensors"] * 4


def test_unwritable_cache_is_skipped_or_rejected(study, atlas, tmp_path):
    write_file(tmp_path / "cache/signals", "a file where a directory should be")
    assert len(load(study, atlas).X) == 20
    with pytest.raises(InputError, match="BRAINTL_CACHE"):
        load(study, atlas, execution=ExecutionOptions(cache=tmp_path / "cache/signals/below"))


def test_progress_goes_to_standard_error(study, atlas, capsys):
    load(study, atlas)
    assert capsys.readouterr() == ("", "")
    load(study, atlas, execution=ExecutionOptions(progress=True))
    output = capsys.readouterr()
    assert output.out == ""
    assert "4/4" in output.err


@pytest.mark.parametrize("role", ["image", "mask", "atlas"])
@pytest.mark.parametrize(("suffix", "changed_suffix"), [(".img", ".hdr"), (".hdr", ".img")])
def test_key_covers_both_files_of_a_pair(tmp_path, role, suffix, changed_suffix):
    paths = {name: tmp_path / f"{name}{suffix}" for name in ("image", "mask", "atlas")}
    for path in paths.values():
        nib.save(nib.Nifti1Pair(LABELS, AFFINE), path)
    key = cache.compute_cache_key(paths["image"], load_atlas(paths["atlas"]), paths["mask"], None)
    nib.save(nib.Nifti1Pair(LABELS[::-1], AFFINE @ np.diag([2, 2, 2, 1])), tmp_path / "changed.img")
    (tmp_path / f"changed{changed_suffix}").replace(paths[role].with_suffix(changed_suffix))
    assert cache.compute_cache_key(paths["image"], load_atlas(paths["atlas"]), paths["mask"], None) != key


def test_least_recently_used_signals_are_evicted(study, atlas, read_images, tmp_path, monkeypatch):
    images, atlas, directory = sorted(study.rglob("*_bold.nii.gz")), load_atlas(atlas), tmp_path / "cache"
    for image in images[:3]:
        cache.load_cached_signals(image, atlas, directory)
    for entry in (entries := list(directory.rglob("*.safetensors"))):
        os.utime(entry, (1e9, 1e9))
    monkeypatch.setenv("BRAINTL_CACHE_LIMIT_GB", str(2.5 * entries[0].stat().st_size / 1e9))
    for index in (0, 3, 0, 3):
        cache.load_cached_signals(images[index], atlas, directory)
    assert len(read_images) == 4 and len(list(directory.rglob("*.safetensors"))) == 2


def test_limit_of_zero_changes_no_result(study, atlas, tmp_path, monkeypatch):
    monkeypatch.setenv("BRAINTL_CACHE_LIMIT_GB", "0")
    assert len(load(study, atlas).X) == 20 and not list((tmp_path / "cache").rglob("*.safetensors"))
    monkeypatch.setenv("BRAINTL_CACHE_LIMIT_GB", "large")
    with pytest.raises(InputError, match="BRAINTL_CACHE_LIMIT_GB is 'large'"):
        load(study, atlas)
