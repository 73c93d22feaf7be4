"""Output directories keep their permissions, and unusable locations are rejected before any work."""

import os
import stat
from pathlib import Path

import pytest

from braintl.errors import InputError
from braintl.utilities.outputs import create_output_directory, replace_file_atomically


def write_results(out, names=("a.tsv",), cache=None):
    with create_output_directory(out, overwrite=True, cache=cache) as directory:
        for name in names:
            (directory / name).touch()
            (directory / name).chmod(0o644)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("mode", "file_mode"), [(0o700, 0o600), (0o2770, 0o640), (0o755, 0o644)])
def test_existing_directory_keeps_its_mode(tmp_path, mode, file_mode):
    (out := tmp_path / "out").mkdir()
    out.chmod(mode)
    for _ in range(2):
        write_results(out)
        assert (get_mode(out), get_mode(out / "a.tsv")) == (mode, file_mode)


def test_new_files_are_no_more_readable_than_previous_files(tmp_path):
    write_results(out := tmp_path / "out", ["private", "public"])
    (out / "private").chmod(0o600)
    write_results(out, ["private", "public", "added"])
    assert [get_mode(out / name) for name in ("private", "public", "added")] == [0o600, 0o644, 0o600]
    with replace_file_atomically(out / "private") as path:
        path.touch()
    assert get_mode(out / "private") == 0o600


@pytest.mark.parametrize("is_member", [True, False])
def test_group_is_kept_or_loses_access(tmp_path, monkeypatch, is_member):
    groups = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("needs a second group")
    (out := tmp_path / "out").mkdir()
    os.chown(out, -1, group := min(groups))
    out.chmod(0o750)
    if not is_member:
        monkeypatch.delattr(os, "chown")
    write_results(out)
    expected = [(True, 0o750), (True, 0o640)] if is_member else [(False, 0o700), (False, 0o600)]
    assert [(path.stat().st_gid == group, get_mode(path)) for path in (out, out / "a.tsv")] == expected


@pytest.mark.parametrize(
    ("out", "cache", "cause"),
    [
        ("out", "out/cache", "cache .* is inside the output directory"),
        ("out", "out", "is inside the output directory"),
        ("out", "link/cache", "is inside the output directory"),
        ("file", "cache", "file is a file"),
        ("file/a/out", "cache", "output directory .*file is a file"),
        ("out", "file/cache", "cache .*file is a file"),
        ("locked/a/out", "cache", "output directory .*locked is read-only"),
        ("locked/existing", "cache", "locked is read-only"),
        ("out", "locked/cache", "cache .*locked is read-only"),
    ],
)
def test_unusable_locations_are_rejected_without_side_effects(tmp_path, monkeypatch, out, cache, cause):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "out")
    (tmp_path / "locked/existing").mkdir(parents=True)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "locked")  # modes do not restrict root
    entries = set(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=cause), create_output_directory(tmp_path / out, cache=tmp_path / cache):
        pytest.fail("the job started")
    assert set(tmp_path.rglob("*")) == entries


def test_command_rejects_cache_in_output_before_reading(braintl, tmp_path):
    arguments = ["extract", tmp_path / "absent", "--out", tmp_path / "out", "--cache", tmp_path / "out/cache"]
    assert "Set --cache to a directory outside it" in " ".join(braintl(*arguments, status=2).split())
