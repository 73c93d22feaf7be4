"""Time each public function, with its peak memory, on a small simulated study and on one ten times the usual size.

    python benchmarks/functions.py [--only REGEX] [--subjects N ...]

Each call runs in a fork of this process, with its imports done and an empty cache. Without options, writes
results/functions.json. Needs Linux, and 2 GB of scratch disk.
"""

import argparse
import ctypes
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

# One thread, because a fork does not inherit a working thread pool.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from _calls import GROUPS, Call, Inputs
from commands import write_results

from braintl.errors import InputError

SIZES = (8, 200)  # subjects; a lab's study has about 20
CPU_TIMEOUT_SECONDS = 90  # per call
LAZY_MODULES = (
    "nilearn.interfaces.fmriprep",
    "torch._dynamo",
    "matplotlib.backends.backend_svg",
)  # imported on first use


def read_memory_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def time_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[dict[str, Any], Any]:
    "Return the measurements and the result of one call. Runs in the fork."
    keywords = arguments[-1] if isinstance(arguments[-1], dict) else {}
    signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
    initial_megabytes, start, cpu_start = read_memory_megabytes("RssAnon"), time.perf_counter(), time.process_time()
    try:
        result = function(*arguments[: len(arguments) - bool(keywords)], **keywords)
    except InputError as error:
        return {"note": f"refused: {error}"}, None
    seconds = {
        "seconds": round(time.perf_counter() - start, 3),
        "cpu_seconds": round(time.process_time() - cpu_start, 3),
    }
    peak_megabytes = (
        read_memory_megabytes("VmHWM") - read_memory_megabytes("RssFile") - initial_megabytes
    )  # without the libraries' code
    return seconds | {"peak_mb": max(0, round(peak_megabytes))}, result


def measure_call(call: Call, inputs: Inputs) -> tuple[dict[str, Any], Any]:
    "Run one call in a fork, which has its own peak memory counter."
    arguments, result_path = call.arguments(inputs), inputs.directory / "result.pickle"
    if arguments[0] is None:
        return {"note": "needs a call that gave no result"}, None
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the call could reuse freed memory without raising the peak
    child = multiprocessing.get_context("fork").Process(
        target=lambda: result_path.write_bytes(pickle.dumps(time_call(call.function, arguments)))
    )
    child.start()
    child.join()
    shutil.rmtree(inputs.directory / "cache", ignore_errors=True)
    if child.exitcode == -signal.SIGPROF:
        return {"note": f"stopped after {CPU_TIMEOUT_SECONDS} s"}, None
    if child.exitcode:
        raise SystemExit(f"{call.label} failed")
    return pickle.loads(result_path.read_bytes())


def measure_calls(subject_count: int, label_pattern: str, include_fixed_size: bool) -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        inputs, os.environ["BRAINTL_CACHE"] = Inputs(Path(directory), subject_count, measure_call), f"{directory}/cache"
        for group, calls in GROUPS.items():
            for call in calls:
                if re.search(label_pattern, f"{group} {call.label}") and (
                    include_fixed_size or not call.has_fixed_size
                ):
                    measurements, inputs.results[call.label] = measure_call(call, inputs)
                    size = "fixed" if call.has_fixed_size else f"{subject_count} subjects"
                    rows.append({"group": group, "what": call.label, "size": size} | measurements)
                    print(*rows[-1].values(), sep="\t", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="time only the groups and calls that match")
    parser.add_argument("--subjects", type=int, nargs="+", default=SIZES)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*use of fork")
    for module in LAZY_MODULES:
        import_module(module)
    rows = [
        row
        for subject_count in options.subjects
        for row in measure_calls(subject_count, options.only, subject_count == options.subjects[0])
    ]
    if not options.only and options.subjects == SIZES:
        write_results("functions", rows)


if __name__ == "__main__":
    main()
