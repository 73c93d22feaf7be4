"""Time braintl's region signals beside nilearn's, on simulated images the size of fMRIPrep's 2 mm output.

    python benchmarks/reading.py [--scratch DIRECTORY] [--repeats N] [--out FILE]

Prints a table and writes results/reading.json. Needs Linux, 8 GB of scratch disk and 8 GB of memory.
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import shutil
import struct
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor
from scipy.spatial import KDTree
lazy from nilearn.maskers import MultiNiftiLabelsMasker, NiftiLabelsMasker

lazy from braintl.atlas.extract import region_signals
lazy from braintl.data.load import load
lazy from braintl.utilities.parallel import ExecutionOptions

SHAPE, AFFINE = (97, 115, 97), nib.affines.from_matvec(2 * np.eye(3), [-96.5, -132.5, -78.5])
SHORT_VOLUME_COUNT, LONG_VOLUME_COUNT, STUDY_RUN_COUNT, UNIQUE_VOLUME_COUNT = 40, 180, 4, 10
CORE_COUNT = len(os.sched_getaffinity(0))


def build_brain_mask(shape: tuple[int, ...], affine: np.ndarray) -> np.ndarray:
    "Return the mask of an ellipsoid of 1.5 litres, the volume that AAL labels."
    axes = [
        affine[axis, axis] * index + affine[axis, 3] for axis, index in enumerate(np.ogrid[tuple(map(slice, shape))])
    ]
    return (axes[0] / 66) ** 2 + ((axes[1] + 17) / 84) ** 2 + ((axes[2] - 12) / 65) ** 2 < 1


def write_atlas(path: Path) -> None:
    "Write 116 compact regions on AAL's 1 mm grid."
    shape, affine = (181, 217, 181), nib.affines.from_matvec(np.eye(3), [-90, -125, -71])
    voxels = np.argwhere(brain := build_brain_mask(shape, affine))
    codes = np.zeros(shape, np.uint8)
    codes[brain] = 1 + KDTree(np.random.default_rng(0).choice(voxels, 116, replace=False)).query(voxels)[1]
    nib.save(nib.Nifti1Image(codes, affine), path)


def compress_blocks(data: bytes) -> bytes:
    "Return independent deflate blocks, which can be repeated within one gzip stream."
    compressor = zlib.compressobj(6, wbits=-15)
    return compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH)


class ImageWriter:
    "Writes images of repeated noise volumes. The deflate window is 32 kB, so repetition does not speed up reading."

    def __init__(self, dtype: str) -> None:
        noise = np.random.default_rng(1).normal(0, 20, (*SHAPE, UNIQUE_VOLUME_COUNT))
        values = np.abs(
            1000 * build_brain_mask(SHAPE, AFFINE)[..., None] + noise
        )  # no voxel is 0: the image is not masked
        self.dtype, self.slope = dtype, 0.25 if dtype == "int16" else 1
        self.raw = (values / self.slope).astype(dtype).tobytes(order="F")
        self.compressed = compress_blocks(self.raw)

    def write(self, path: Path, volume_count: int) -> Path:
        header = nib.Nifti1Header()
        header.set_data_shape((*SHAPE, volume_count))
        header.set_data_dtype(self.dtype)
        header.set_sform(AFFINE, "mni")
        header.set_zooms((2, 2, 2, 2))
        header.set_slope_inter(self.slope, 0)
        header.set_data_offset(352)
        header_bytes, repeats = header.binaryblock + bytes(4), volume_count // UNIQUE_VOLUME_COUNT
        chunks = [header_bytes, *[self.raw] * repeats]
        if path.suffix == ".gz":
            checksum = 0
            for chunk in chunks:
                checksum = igzip.isal_zlib.crc32(chunk, checksum)
            trailer = b"\x03\x00" + struct.pack("<II", checksum, sum(map(len, chunks)) % 2**32)  # an empty last block
            chunks = [b"\x1f\x8b\x08" + bytes(7), compress_blocks(header_bytes), *[self.compressed] * repeats, trailer]
        with path.open("wb") as file:
            file.writelines(chunks)
            os.fsync(file.fileno())  # otherwise write-back would run during the timing
        return path


def write_study(directory: Path, image: Path) -> None:
    "Write an fMRIPrep-style tree with a copy of `image` for each subject."
    directory.mkdir()
    (directory / "dataset_description.json").write_text('{"Name": "Simulated", "BIDSVersion": "1.9.0"}')
    (directory / "task-go_bold.json").write_text('{"RepetitionTime": 2}')
    events = pd.DataFrame({"onset": np.arange(10, 330, 10), "duration": 1, "trial_type": ["go", "stop"] * 16})
    for subject in range(1, STUDY_RUN_COUNT + 1):
        (func_directory := directory / f"sub-{subject}/func").mkdir(parents=True)
        events.to_csv(func_directory / f"sub-{subject}_task-go_events.tsv", sep="\t", index=False)
        shutil.copy(image, func_directory / f"sub-{subject}_task-go_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz")
    os.sync()


def extract_with_nilearn(image: Path, atlas: Path) -> np.ndarray:
    return NiftiLabelsMasker(atlas, standardize=None, reports=False).fit_transform(image)


def extract_with_braintl(image: Path, atlas: Path) -> np.ndarray:
    return region_signals(image, atlas).to_numpy()


def decompress_image(image: Path, atlas: Path) -> None:
    buffer = bytearray(4 << 20)
    with igzip.open(image, "rb") as file:
        while file.readinto(buffer):
            pass


def extract_study_with_nilearn(study: Path, atlas: Path) -> None:
    masker = MultiNiftiLabelsMasker(atlas, standardize=None, reports=False, n_jobs=CORE_COUNT)
    assert len(masker.fit_transform(sorted(study.rglob("*_bold.nii.gz")))) == STUDY_RUN_COUNT
    get_reusable_executor().shutdown(kill_workers=True)


def extract_study_with_joblib(study: Path, atlas: Path) -> None:
    masker = NiftiLabelsMasker(atlas, standardize=None, reports=False)
    Parallel(CORE_COUNT)(delayed(masker.fit_transform)(image) for image in study.rglob("*_bold.nii.gz"))
    get_reusable_executor().shutdown(kill_workers=True)


def load_study_with_braintl(study: Path, atlas: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        samples = load(study, atlas, execution=ExecutionOptions(jobs=CORE_COUNT, cache=Path(cache)))
    assert samples.X.shape == (32 * STUDY_RUN_COUNT, 116)


PRELOADED_MODULES = {
    extract_with_nilearn: "nilearn.maskers",
    extract_study_with_nilearn: "nilearn.maskers",
    extract_study_with_joblib: "nilearn.maskers",
    extract_with_braintl: "braintl.atlas.extract",
    load_study_with_braintl: "braintl.data.load",
    decompress_image: "isal",
}


@dataclass
class Timing:
    seconds: float
    peak_mb: float
    result: Any


def time_job(job: Any, input_path: Path, atlas: Path) -> Timing:
    import_module(PRELOADED_MODULES[job])
    start = time.perf_counter()
    result = job(input_path, atlas)
    seconds = time.perf_counter() - start
    # Unlike getrusage, VmHWM excludes the parent's memory.
    peak_kib = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    return Timing(round(seconds, 3), round(peak_kib * 1024 / 1e6), result)


def time_jobs(jobs: list[Any], input_path: Path, atlas: Path, repeats: int) -> list[Timing]:
    "Return each job's fastest timing. Jobs alternate, each in a new process, so that the atlas is never cached."
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = [[pool.submit(time_job, job, input_path, atlas).result() for job in jobs] for _ in range(repeats)]
    return [min(timings, key=lambda timing: timing.seconds) for timings in zip(*rounds, strict=True)]


def compare_file(image: Path, atlas: Path, repeats: int, include_nilearn: bool = True) -> dict[str, Any]:
    jobs = {"braintl": extract_with_braintl, "inflate": decompress_image, "nilearn": extract_with_nilearn}
    job_names = [
        name
        for name, is_enabled in zip(jobs, (True, image.suffix == ".gz", include_nilearn), strict=True)
        if is_enabled
    ]
    timings = dict(zip(job_names, time_jobs([jobs[name] for name in job_names], image, atlas, repeats), strict=True))
    row = {f"{name}_s": timing.seconds for name, timing in timings.items()}
    row |= {f"{name}_mb": timing.peak_mb for name, timing in timings.items() if name != "inflate"}
    if include_nilearn:
        row["difference"] = float(np.abs(timings["braintl"].result / timings["nilearn"].result - 1).max())
    return {"file_mb": round(image.stat().st_size / 1e6), **row}


def run_benchmark(scratch_directory: Path, repeats: int) -> list[dict[str, Any]]:
    write_atlas(atlas := scratch_directory / "atlas.nii.gz")
    writers = {dtype: ImageWriter(dtype) for dtype in ("float32", "int16")}
    cases = [
        (dtype, suffix, volume_count)
        for dtype in writers
        for suffix in (".nii.gz", ".nii")
        for volume_count in (LONG_VOLUME_COUNT, SHORT_VOLUME_COUNT)
    ]
    rows = []
    for dtype, suffix, volume_count in [*cases, ("float32", ".nii.gz", 10 * LONG_VOLUME_COUNT)]:
        image = writers[dtype].write(scratch_directory / f"bold{suffix}", volume_count)
        fits_in_memory = volume_count <= LONG_VOLUME_COUNT  # nilearn would hold the longest run in memory twice over
        row = compare_file(image, atlas, repeats if fits_in_memory else 1, include_nilearn=fits_in_memory)
        rows.append({"case": f"{dtype} {suffix}", "runs": 1, "volumes": volume_count, **row})
        print(rows[-1], flush=True)
        image.unlink()
    write_study(
        scratch_directory / "study", writers["float32"].write(scratch_directory / "bold.nii.gz", LONG_VOLUME_COUNT)
    )
    braintl_timing, *nilearn_timings = time_jobs(
        [load_study_with_braintl, extract_study_with_nilearn, extract_study_with_joblib],
        scratch_directory / "study",
        atlas,
        1,
    )
    study = {"runs": STUDY_RUN_COUNT, "volumes": LONG_VOLUME_COUNT, "braintl_s": braintl_timing.seconds}
    for case, timing in zip(("MultiNiftiLabelsMasker", "NiftiLabelsMasker in joblib"), nilearn_timings, strict=True):
        rows.append({"case": case, **study, "nilearn_s": timing.seconds})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scratch", type=Path, help="directory for the temporary images")
    parser.add_argument("--repeats", type=int, default=2, help="timings of each single run; the minimum is reported")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "reading.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch_directory:
        rows = run_benchmark(Path(scratch_directory), options.repeats)
    load_average = round(os.getloadavg()[1], 1)  # well above 1 means that other work disturbed the timings
    table = pd.DataFrame(rows).eval("speed_up = nilearn_s / braintl_s").eval("over_inflate = braintl_s / inflate_s")
    print(table.to_string(index=False, na_rep="", float_format="{:.4g}".format))
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    setup = {
        "processor": processor[0],
        "cores": CORE_COUNT,
        "load_average": load_average,
        "repeats": options.repeats,
        "python": platform.python_version(),
        **{name: version(name) for name in ("nilearn", "nibabel", "isal", "numpy", "scipy")},
    }
    options.out.write_text(json.dumps({"setup": setup, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
