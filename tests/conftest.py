import gc
import json
import os
import sys

import pytest

from attnbench.cli.arguments import main
from attnbench.measure.process import child
from forked import start_child
from support import STAND_INS, save

STAND_IN_MODULES = ("sageattention", "sageattn3", "comfy_kitchen", "flash_attn", "xformers", "pynvml")

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and their tensors are small


def pytest_collection_finish():
    """A measured row collects garbage, which is slow while it must walk all of torch's objects."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _forked_workers(monkeypatch):
    monkeypatch.setattr(child, "start_child", start_child)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty home folder, so that no test finds the developer's own ComfyUI."""
    folder = tmp_path_factory.mktemp("home")
    for name, place in {"HOME": "", "USERPROFILE": "", "APPDATA": "Roaming", "LOCALAPPDATA": "Local"}.items():
        monkeypatch.setenv(name, str(folder / place))
    return folder


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder. Returns its output; parsed, if it was asked for JSON."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, out + err
        return err + out if status else json.loads(out) if {"--json", "json"} & set(arguments) else out

    return run


@pytest.fixture
def advise(cli, tmp_path):
    """`advise --from` a file or a made-up result. Returns the answer, and its options by backend."""

    def ask(result, *arguments):
        source = save(tmp_path / "card.json", result) if isinstance(result, dict) else result
        answer = cli("advise", *arguments, "--from", source, "--json")
        return answer, {option["backend"]: option for option in answer["options"]}

    return ask


@pytest.fixture
def install(monkeypatch):
    """Put stand-in packages, by name or by folder, on this process's path."""

    def forget():
        for name in [name for name in sys.modules if name.startswith(STAND_IN_MODULES)]:
            del sys.modules[name]

    def add(*names):
        forget()
        for folder in (STAND_INS, *(STAND_INS / name for name in names)):
            monkeypatch.syspath_prepend(folder)

    yield add
    forget()
