"""Runs the program and its workers as forks of one process that has imported torch, which saves seconds each time.

They are real processes: they crash, hang and take signals as any other. tests/scripts starts the true scripts.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time

from attnbench.cli.arguments import main
from attnbench.measure.process import child

CAN_FORK = sys.platform == "linux"
true_start_child = child.start_child
multiprocessing.set_forkserver_preload(["torch", "torch.nn.attention", "torch.autograd.profiler", "attnbench.cli"])


def _run(arguments, cwd, env, streams):
    os.setsid()
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = folders
    for folder in folders:
        if os.path.exists(setup := os.path.join(folder, "sitecustomize.py")):
            runpy.run_path(setup)
    child.start_child = start_child
    sys.exit(main(arguments))


class Forked:
    """The part of subprocess.Popen that the supervisor and the tests use. A stream that is not given is a pipe."""

    def __init__(self, arguments, cwd, env, stdout=None, stderr=None):
        ends = []
        for name, given in {"stdin": None, "stdout": stdout, "stderr": stderr}.items():
            if given:
                ends.append(os.dup(given.fileno()))
                continue
            reading, writing = os.pipe()
            ends.append(reading if name == "stdin" else writing)
            setattr(self, name, os.fdopen(writing, "wb") if name == "stdin" else os.fdopen(reading, "rb"))
        streams = list(map(multiprocessing.connection.Connection, ends))
        # The program forks its workers itself, since it would otherwise start a server of its own.
        context = multiprocessing.get_context("fork" if multiprocessing.parent_process() else "forkserver")
        self._process = context.Process(target=_run, args=(list(map(str, arguments)), cwd, dict(env), streams))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        for stream in streams:
            stream.close()
        with contextlib.suppress(ProcessLookupError):  # like Popen, return only when it has a session of its own
            while os.getsid(self.pid) != self.pid and self.returncode is None:
                time.sleep(0.001)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("attnbench", timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)


def start_child(command, **options):
    """Stands in for the supervisor's own function."""
    if command != child.worker_command() or not CAN_FORK:
        return true_start_child(command, **options)
    return Forked(["_worker"], os.getcwd(), options["env"])


def run_forked(arguments, cwd, env):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = Forked(arguments, cwd, env, out, err)
        try:
            status = process.wait(300)
        finally:
            process.kill()
            process.stdin.close()
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())
