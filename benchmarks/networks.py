"""Time braintl's networks beside a plain float32 PyTorch CNN, at the published size and a batch of 3.

    python benchmarks/networks.py [--device cpu|cuda] [--scratch DIRECTORY] [--steps N] [--out FILE]

Prints a table and writes results/networks.json, or results/networks-cuda.json, beside this script. The clips are noise.
Needs Linux. On a CPU it needs 2 GB of scratch disk and 6 GB of memory; with CUDA, 14 GB of scratch disk, 32 GB of
memory and 16 GB on the GPU.
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.spatial import KDTree
from torch import nn
from torch.utils.data import DataLoader

from braintl.atlas.labels import Atlas
from braintl.networks.clips import ClipSpecification
from braintl.networks.engine import Stopwatch, select_device, start_fabric, use_deterministic_kernels
from braintl.networks.loading import ClipLoader, ResidentClipLoader
from braintl.networks.network import Network
from braintl.networks.settings import Architecture, TrainingOptions
from braintl.networks.training import Trainer, run_epoch
from braintl.networks.voxel_grid import VoxelGrid

SHAPE, FRAME_COUNT, CLIP_LENGTH, CLASS_COUNT, BATCH_SIZE = (75, 93, 81), 27, 30, 7, 3
CLIP_COUNTS = {"cpu": 24, "cuda": 240}  # in an epoch; an eighth of them validate
WORKER_COUNTS = {"cpu": 0, "cuda": 12}  # of PyTorch's DataLoader


def build_clip_spec() -> ClipSpecification:
    "Return 116 compact regions in the ellipsoid that fills the published box. It has more voxels than AAL."
    mask = sum(np.linspace(-1, 1, size)[index] ** 2 for size, index in zip(SHAPE, np.indices(SHAPE), strict=True)) <= 1
    voxels, regions = np.argwhere(mask), np.zeros(SHAPE, np.uint8)
    regions[mask] = 1 + KDTree(np.random.default_rng(0).choice(voxels, 116, replace=False)).query(voxels)[1]
    atlas = Atlas(tuple(map(str, range(116))), regions, np.diag([2.0, 2, 2, 1]))
    return ClipSpecification(VoxelGrid(atlas, 5), FRAME_COUNT, 0.72)


def write_clips(directory: Path, clip_count: int, mask: np.ndarray) -> pd.DataFrame:
    "Write float16 noise clips whose frames are shaped like `mask`, and return their table."
    directory.mkdir()
    noise = (np.random.default_rng(0).standard_normal((CLIP_LENGTH, *mask.shape), np.float32) * mask).astype(np.float16)
    paths = [str(directory / f"{index}.npy") for index in range(clip_count)]
    for index, path in enumerate(paths):
        np.save(path, np.roll(noise, index, axis=0))
    table = pd.DataFrame({"clip_path": paths, "frame_indices": [tuple(range(CLIP_LENGTH))] * clip_count})
    return table.assign(dataset="noise", subject=table.index, session="1", class_index=table.index % CLASS_COUNT)


def evict_page_cache(clips: pd.DataFrame) -> None:
    "Make the next epoch read the disk, as it does in a study larger than memory."
    for path in clips["clip_path"]:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class WindowDataset(torch.utils.data.Dataset):
    "Reads the window that a key `(path, start)` identifies."

    def __getitem__(self, key):
        path, start = key
        return torch.from_numpy(np.load(path, mmap_mode="c")[start : start + FRAME_COUNT])


class ProcessClipLoader(ClipLoader):
    "PyTorch's DataLoader with persistent worker processes, pinned memory and asynchronous copies."

    def __init__(self, table, clip_spec, device):
        super().__init__(table, clip_spec, device)
        self.keys, worker_count = [], WORKER_COUNTS[device]
        options = {"num_workers": worker_count, "pin_memory": device == "cuda", "persistent_workers": worker_count > 0}
        self.data_loader = DataLoader(WindowDataset(), batch_sampler=self.keys, **options)

    def _load_frames(self, batches, frame_indices):
        paths = self.table["clip_path"].tolist()
        self.keys[:] = [[(paths[row], frame_indices[row, 0]) for row in batch] for batch in batches]
        return (self._copy_to_device(frames)[0] for frames in self.data_loader)


LOADERS = {"resident": ResidentClipLoader, "threads": ClipLoader, "DataLoader": ProcessClipLoader}


def time_call(function, device: str) -> tuple[float, float, object]:
    "Return the wall and CPU seconds of `function`, including the work that it queues on `device`, and its result."
    synchronise = getattr(torch, device).synchronize
    synchronise()
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = function()
    synchronise()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start, result


def measure(module, run_step, run_one_epoch, clips: pd.DataFrame, device: str, step_count: int) -> dict:
    """Return median times and peak memory. `run_one_epoch(epoch)` returns the seconds that it waited for data.

    On a CPU, one epoch reads the disk. With CUDA, five epochs follow two of warm-up, and read the page cache.
    """
    is_cuda = device == "cuda"
    if is_cuda:  # before the steps, so that it includes every start-up cost
        first_epoch_seconds = time_call(lambda: run_one_epoch(1), device)[0]
        run_one_epoch(2)
    queue_length = 20 if is_cuda else 1  # a GPU overlaps launches with execution only if several steps are queued
    timings = [time_call(lambda: [run_step() for _ in range(queue_length)], device)[:2] for _ in range(step_count + 1)]
    step_seconds, cpu_seconds = np.median(timings[1:], axis=0) / queue_length
    if not is_cuda:
        evict_page_cache(clips)
    epochs = [time_call(lambda epoch=epoch: run_one_epoch(epoch), device) for epoch in range(3, 8 if is_cuda else 4)]
    epoch_seconds, _, wait_seconds = sorted(epochs)[len(epochs) // 2]
    row = {"parameters": sum(parameter.numel() for parameter in module.parameters()), "step_s": step_seconds}
    row |= {"epoch_s": epoch_seconds, "waiting": wait_seconds / epoch_seconds}
    if is_cuda:
        return row | {"first_epoch_s": first_epoch_seconds, "peak_gb": torch.cuda.max_memory_allocated() / 1e9}
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return row | {"cpu_s": cpu_seconds, "threads": torch.get_num_threads(), "peak_gb": peak_bytes / 1e9}


def build_conv_norm(in_channels, out_channels, size, stride=1):
    return nn.Sequential(nn.Conv3d(in_channels, out_channels, size, stride, size // 2), nn.BatchNorm3d(out_channels))


class PlainBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride=1):
        super().__init__()
        self.residual = nn.Sequential(
            build_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            build_conv_norm(out_channels, out_channels, 3),
        )
        preserves_shape = (in_channels, stride) == (out_channels, 1)
        self.shortcut = nn.Identity() if preserves_shape else build_conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, x):
        return torch.relu(self.residual(x) + self.shortcut(x))


def measure_plain_cnn(loader_name: str, clips: pd.DataFrame, device: str, step_count: int) -> dict:
    "Time the CNN of Wang et al. with PyTorch's default layers and settings, on dense volumes."
    layers = [build_conv_norm(FRAME_COUNT, 3, 1), nn.ReLU(), build_conv_norm(3, 24, 3, 2), nn.ReLU()]
    for in_channels, out_channels, stride in [(24, 32, 1), (32, 64, 2), (64, 64, 2), (64, 128, 2)]:
        layers += [PlainBlock(in_channels, out_channels, stride), PlainBlock(out_channels, out_channels)]
    layers += [nn.Conv3d(128, 64, (5, 6, 6)), nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout()]
    module = nn.Sequential(*layers, nn.Linear(64, CLASS_COUNT)).to(device)
    optimiser, y = torch.optim.Adam(module.parameters(), 1e-4), torch.arange(BATCH_SIZE, device=device)
    keys, train_count = [(path, 0) for path in clips["clip_path"]], len(clips) * 7 // 8
    worker_count = WORKER_COUNTS[device] if loader_name == "DataLoader" else 0
    options = {"num_workers": worker_count, "pin_memory": device == "cuda", "persistent_workers": worker_count > 0}
    batches = DataLoader(WindowDataset(), BATCH_SIZE, sampler=keys, **options)
    if loader_name == "resident":
        batches = [x.to(device) for x in batches]

    def run_step(x):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimiser.step()

    def run_plain_epoch(epoch):
        stopwatch = Stopwatch(torch.device(device))
        for index, x in enumerate(stopwatch.time_iteration(x.to(device, non_blocking=True) for x in batches)):
            if index * BATCH_SIZE == train_count:
                module.eval()
            if module.training:
                run_step(x.float())
            else:
                with torch.no_grad():
                    nn.functional.cross_entropy(module(x.float()), y)
        module.train()
        return stopwatch.get_seconds()

    x = torch.randn(BATCH_SIZE, FRAME_COUNT, *SHAPE, device=device)
    row = {"network": "plain CNN", "loader": loader_name, "precision": "float32"}
    return row | measure(module, lambda: run_step(x), run_plain_epoch, clips, device, step_count)


def measure_network(net: str, loader_name: str, clips: pd.DataFrame, device: str, step_count: int) -> dict:
    "Time the step and the epoch that `braintl train` runs."
    clip_spec, train_count = build_clip_spec(), len(clips) * 7 // 8
    module = Network(clip_spec, Architecture(net), tuple(map(str, range(CLASS_COUNT)))).build_module()
    fabric = start_fabric(net, device, "auto", FRAME_COUNT * len(clip_spec.grid.voxel_indices))
    trainer = Trainer(module, TrainingOptions(batch=BATCH_SIZE), fabric)
    loaders = [LOADERS[loader_name](table, clip_spec, device) for table in (clips[:train_count], clips[train_count:])]
    [x] = ClipLoader(clips, clip_spec, device).load_batches([np.arange(BATCH_SIZE)])
    y, sample_weights = torch.arange(BATCH_SIZE, device=device), torch.ones(BATCH_SIZE, device=device)

    @use_deterministic_kernels()
    def run_step():
        if not module.training:
            module.train()
        trainer.run_step(x, y, sample_weights, 1 / BATCH_SIZE)

    row = {"network": net, "loader": loader_name, "precision": "bfloat16" if trainer.is_mixed_precision else "float32"}
    return row | measure(
        module, run_step, lambda epoch: run_epoch(trainer, epoch, *loaders)["waiting"], clips, device, step_count
    )


def run_in_subprocess(function, *arguments):
    "Return `function(*arguments)` from a new process, which has its own peak memory."
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=CLIP_COUNTS, default="cpu")
    parser.add_argument("--scratch", type=Path, help="the parent of the temporary directory for the clips")
    parser.add_argument("--steps", type=int, default=5, help="report the median of this many timings of a step")
    parser.add_argument("--out", type=Path, help="the JSON file to write")
    options = parser.parse_args()
    device, is_cuda = select_device(options.device), options.device == "cuda"
    load_average = round(os.getloadavg()[0], 1)  # well above 1 means that other processes disturbed the timings
    grid = build_clip_spec().grid
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        masks = {"dense": grid.atlas.regions > 0, "patches": grid.region_codes > 0}
        dense_clips, clips = (write_clips(Path(scratch, name), CLIP_COUNTS[device], masks[name]) for name in masks)
        os.sync()  # so that write-back does not overlap the timings
        rows = [
            run_in_subprocess(measure_plain_cnn, loader_name, dense_clips, device, options.steps)
            for loader_name in (["DataLoader", "resident"] if is_cuda else ["DataLoader"])
        ]
        rows += [
            run_in_subprocess(measure_network, net, loader_name, clips, device, step_count)
            for net, step_count in [("cnn", options.steps), ("structured-mlp", 4 * options.steps)]
            for loader_name in (LOADERS if is_cuda else ["threads"])
        ]
    for row in rows:
        ratios = {"step_s": "speed_up", "cpu_s": "cpu_speed_up", "epoch_s": "epoch_speed_up"}
        row |= {name: rows[0][key] / row[key] for key, name in ratios.items() if key in row}
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    setup = {"processor": processor[0], "cores": os.cpu_count(), "load_average": load_average}
    setup |= {"gpu": torch.cuda.get_device_name()} if is_cuda else {}
    setup |= {"clips_in_epoch": len(clips), "python": platform.python_version(), "torch": torch.__version__}
    output_path = options.out or Path(__file__).parent / "results" / f"networks{'-cuda' * is_cuda}.json"
    output_path.write_text(json.dumps({"setup": setup, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
