"""Runs the command line in a separate process, and injects a fault at an exact file operation."""

import errno
import io
import multiprocessing
import os
import re
import resource
import signal
import sys
from dataclasses import dataclass
from itertools import count

from braintl.cli.main import main

FORK_SERVER = multiprocessing.get_context("forkserver")  # importing takes longer than these jobs, so it is done once
FORK_SERVER.set_forkserver_preload(
    [
        "braintl.workflows.comparison",
        "braintl.workflows.demonstration",
        "braintl.workflows.training",
        "braintl.cli.transfer",
        "braintl.networks.network",
        "torch._dynamo",
        "pytest",
    ]
)


def watch_file_operations(pattern, callback):
    """Call `callback` before each write, rename or mkdir whose description (`os.rename FROM TO`) matches."""

    def handle_event(event, arguments):
        is_write = event in ("os.rename", "os.mkdir") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and re.search(pattern, f"{event} {arguments[0]} {arguments[1]}"):
            callback()

    sys.addaudithook(handle_event)


@dataclass
class Signal:
    """Sends signal `number` at the given `occurrence` of a file operation that matches `pattern`."""

    number: int
    pattern: str
    occurrence: int = 1

    def install(self):
        match_counter = count(1)
        watch_file_operations(
            self.pattern, lambda: next(match_counter) == self.occurrence and os.kill(os.getpid(), self.number)
        )


@dataclass
class DiskFull:
    """File operations that match `pattern` raise ENOSPC."""

    pattern: str

    def install(self):
        def raise_disk_full():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        watch_file_operations(self.pattern, raise_disk_full)


@dataclass
class FileSizeLimit:
    """No file grows past `size` bytes, whichever library writes it."""

    size: int

    def install(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.size))


def _run_command(arguments, fault, environment, pipe):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # whatever the shell that started the tests ignores
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    sys.argv, sys.stdout = ["braintl", *arguments], io.StringIO()
    sys.stderr = sys.stdout
    if fault:
        fault.install()
    try:
        main()
    finally:
        pipe.send(sys.stdout.getvalue())


class Job:
    def __init__(self, arguments, fault=None):
        self.pipe, child_pipe = FORK_SERVER.Pipe(duplex=False)
        self.process = FORK_SERVER.Process(
            target=_run_command, args=(list(map(str, arguments)), fault, dict(os.environ), child_pipe)
        )
        self.process.start()
        child_pipe.close()

    def wait_for_exit(self, status=0):
        """Wait for the process, check its exit `status`, and return its output."""
        try:
            output = self.pipe.recv()
        except EOFError:
            output = ""
        self.process.join()
        assert self.process.exitcode == status, output
        return output
