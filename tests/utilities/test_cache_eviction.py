"""Eviction deletes only braintl's entries, and none that a running job needs."""

import os
import socket
import subprocess
import sys
import time

from filelock import FileLock

from braintl.utilities.cache_eviction import acquire_cache_lease, evict_cache_entries, mark_entry_used


def write_entry(directory, kind, digit, suffix, age=1000):
    path = directory / kind / (digit * 2) / (digit * 64 + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(100))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_all_entry_kinds_and_no_other_files_are_evicted(tmp_path):
    kinds = [("signals", ".safetensors"), ("clips", ".npy"), ("clips", ".npz"), ("checkpoints", "")]
    entries = [write_entry(tmp_path, kind, "a", suffix) for kind, suffix in kinds]
    foreign = [write_entry(tmp_path, "signals", "a", ".txt"), write_entry(tmp_path, "data", "a", ".npy")]
    (link := tmp_path / "clips/aa" / f"{'b' * 64}.npy").symlink_to(foreign[1])
    assert evict_cache_entries(tmp_path, 400) == 400
    assert evict_cache_entries(tmp_path, 0) == 0
    assert not any(path.exists() for path in entries) and all(path.exists() for path in [*foreign, link])


def test_leased_and_locked_entries_are_kept(tmp_path):
    reused, unused, locked = (write_entry(tmp_path, "clips", digit, ".npy") for digit in "abc")
    acquire_cache_lease(tmp_path)
    mark_entry_used(reused)
    checkpoint = write_entry(tmp_path, "checkpoints", "d", "", age=0)
    with FileLock(locked.with_suffix(".lock")):
        evict_cache_entries(tmp_path, 0)
    assert [path.exists() for path in (reused, checkpoint, locked, unused)] == [True, True, True, False]


def test_unlocked_lease_is_live_only_if_remote(tmp_path):
    clip = write_entry(tmp_path, "clips", "a", ".npy", age=10)
    (tmp_path / "leases").mkdir()
    for host, is_kept in (("another-node", True), (socket.gethostname(), False)):
        (lease := tmp_path / "leases" / f"{'0' * 16}@{host}.lease").touch()
        os.utime(lease, (time.time() - 60,) * 2)
        evict_cache_entries(tmp_path, 0)
        assert clip.exists() == lease.exists() == is_kept
        lease.unlink(missing_ok=True)


def test_exit_releases_the_lease_and_evicts(tmp_path):
    clip = write_entry(tmp_path, "clips", "a", ".npy", age=-60)
    script = (
        "import pathlib, sys; from braintl.utilities.cache_eviction import *; directory = pathlib.Path(sys.argv[1]); "
        "schedule_exit_eviction(directory, 0); acquire_cache_lease(directory); assert evict_cache_entries(directory, 0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert not clip.exists() and not list(tmp_path.glob("leases/*"))
