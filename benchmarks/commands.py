"""Time each command, with its peak memory, on small simulated studies and on ones ten times the usual size.

    python benchmarks/commands.py

Each is a new process with an empty cache, so its time includes start-up. Writes results/commands.json. Needs Linux.
"""

import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BRAINTL = str(Path(sys.executable).with_name("braintl"))
SIZES = {"8 subjects": 8, "200 subjects": 200}  # a lab's study has about 20
ATLAS = "--atlas data/atlas.nii.gz"
COMMANDS = {
    "simulate": "simulate data --subjects {subjects}",
    "extract": f"extract data/study-a {ATLAS} --out tables",
    "transfer": f"transfer --source data/study-a --source data/study-b --target data/study-c {ATLAS} --out results",
    "predict": "predict --model results/model --target data/study-c --out predictions",
    "compare": f"compare data/study-a data/study-b {ATLAS} --methods auto,hpca --k 20 --repeats 2 --out comparison",
    "searchlight": "searchlight data/study-a --mask data/mask.nii.gz --radius 10 --permutations 99 --out maps",
    "train, one epoch": f"train --source data/study-a {ATLAS} --epochs 1 --out network",
}
FIXED_SIZE_COMMANDS = {"--help": "--help", "demo": "demo --out demo"}


def measure_command(arguments: str, directory: str) -> dict[str, float]:
    "Return the wall time, and the peak memory of the largest process."
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.perf_counter(), os.environ | {"BRAINTL_CACHE": cache}
        null_device = subprocess.DEVNULL
        process = subprocess.Popen(
            [BRAINTL, *shlex.split(arguments)], cwd=directory, env=environment, stdout=null_device, stderr=null_device
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"braintl {arguments} failed")
        return {"seconds": round(time.perf_counter() - start, 2), "peak_mb": round(usage.ru_maxrss / 1024)}


def write_results(name: str, rows: list[dict[str, Any]]) -> None:
    machine = f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    results = {"machine": machine, "load_average": round(os.getloadavg()[1], 1), "rows": rows}
    Path(__file__).with_name("results").joinpath(f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    rows = []  # this process imports nothing large, because a child's peak starts at its parent's
    for size, subject_count in SIZES.items():
        with tempfile.TemporaryDirectory() as directory:
            for name, arguments in COMMANDS.items():
                rows.append(
                    {"what": f"braintl {name}", "size": size}
                    | measure_command(arguments.format(subjects=subject_count), directory)
                )
    fixed_size_commands = dict(FIXED_SIZE_COMMANDS)
    if data_directory := os.environ.get("BRAINTL_DATA"):
        hcp = shlex.quote(str(Path(data_directory, "hcp-wm").resolve()))
        fixed_size_commands["transfer, real hcp-wm"] = f"transfer --source {hcp}/LR --target {hcp}/RL --out hcp"
    with tempfile.TemporaryDirectory() as directory:
        rows += [
            {"what": f"braintl {name}", "size": "fixed"} | measure_command(arguments, directory)
            for name, arguments in fixed_size_commands.items()
        ]
    print(*rows, sep="\n")
    write_results("commands", rows)


if __name__ == "__main__":
    main()
