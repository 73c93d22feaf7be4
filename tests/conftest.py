import os
from pathlib import Path

import pytest
from hypothesis import settings

from braintl.cli.main import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real():
    """The directory of real data, from BRAINTL_DATA."""
    if not os.environ.get("BRAINTL_DATA"):
        pytest.skip("set BRAINTL_DATA to the directory of real data to run this test")
    directory = Path(os.environ["BRAINTL_DATA"]).resolve()
    assert directory.is_dir(), f"BRAINTL_DATA is {directory}, which is not a directory"
    return directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests' region signals out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRAINTL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def braintl(capsys, monkeypatch):
    """Runs the command line in this process, checks its exit status, and returns its output."""

    def run_command(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["braintl", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda number, handler: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == status, output
        return output

    return run_command
