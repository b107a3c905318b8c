"""No name leaks, and no file of the user's is lost or replaced."""

import errno
import os
import shutil
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.base.privacy import has_home_folder, without_personal_details
from attnbench.results import store
from support import FAULTS, H100, SCRIPT, environment, made_up_result, only_result, run_tool, save

TINY_FLUX = ("advise", "flux1", "--size", "64x64", "--text-tokens", 64, "--backends", "sdpa", "--iters", 2)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("at /home/ann/x.py", "at .../x.py"),
        ("at /srv/home0/x.py", "at .../x.py"),
        (r"'C:\\Users\\Ann Lee\\x' and '\\\\NAS01\\jane\\k.py'", r"'<path>' and '...\k.py'"),
        ("d:/users/ann and /mnt/data/janedoe/x, so", "<path> and <path>, so"),
        (r"C:\Users\Sean O'Brien\x, 'C:\\Users\\Sean O\'Brien\\y'", "<path>, '<path>'"),
        (r"'C:\Users\ann lee' or D:\Jane Doe is not writable", "'<path>' or <path> is not writable"),
        (r"C:\Users\\u0418\u0432\u0430\u043d\x.py", r"...\x.py"),
        (r"D:\James' PC\x.py and '/a/b' then", r"...\x.py and '<path>' then"),
        ("~/OneDrive - Acme, Inc/x.py failed in C++/CUDA", ".../x.py failed in C++/CUDA"),
        (r'File "E:\J D\Lib\site-packages\xformers\x.py", line 3', r'File "...\site-packages\xformers\x.py", line 3'),
        (
            "'-I/srv/hank/include' PATH=/a/jane:/b/jane file:///srv/jane/x",
            "'-I<path>' PATH=<path>:<path> file://<path>",
        ),
        ("/home/ann/_fused.cpython-311.so: ann has no rights", ".../_fused.cpython-311.so: <name> has no rights"),
        ("see https://github.com/a/b/c.py for B/H/N strides at 2 it/s", None),
    ],
)
def test_a_path_keeps_only_its_end(text, clean):
    clean = clean or text
    assert without_personal_details(text) == clean == without_personal_details(clean)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("in torchinductor_carol/a.py", "in torchinductor_<name>/a.py"),
        ("pytest-of-bob", "pytest-of-<name>"),
        ("/media/dave/disk is dave's", "<path> is <name>'s"),
        (r"C:\Documents and Settings\ann\x", "<path>"),
        *((path, "<path>") for path in ("/run/media/erin/a", "/home2/ann/x", "/home/user/x", "/root/x")),
        ("torchinductor_root/a, homework and the root cause", None),
    ],
)
def test_each_folder_that_is_named_after_its_user_is_known(text, clean):
    assert without_personal_details(text) == (clean or text)
    assert has_home_folder(text) == bool(clean) and not has_home_folder(clean or text)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["C:\\", "d:/", "\\\\", "/", "~/", "..\\", "//"]),
    st.lists(
        st.from_regex(r"Zq[a-z\xe9]{0,4}['.,()&_-]?[xyz0-9]( (- )?Zq[a-z]{1,5}){0,2}", fullmatch=True),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from(["", "k.py"]),
    st.sampled_from(["{}", "cannot open '{}'.", 'File "{}", line 3', "in {} it failed", "({})"]),
)
def test_no_folder_name_is_kept(root, folders, file, sentence):
    path = root + ("\\" if "\\" in root else "/").join([*folders, *filter(None, [file])])
    clean = without_personal_details(sentence.format(path))
    assert "Zq" not in clean and file in clean


def test_an_explanation_and_a_result_file_name_no_folder(cli, tmp_path):
    message = (FAULTS / "privacy.log").read_text().splitlines()[-1]
    (tmp_path / "leaky.py").write_text(f"def attend(q, k, v):\n    raise OSError({message!r})\n")
    cli("--shape", "1x1x64x64", "--iters", 1, "--backends", "sdpa", "--kernel", "mine=leaky.py:attend")
    error = only_result(tmp_path)["configs"][0]["mine"]["error"]
    for text in (error, cli("doctor", "--explain", FAULTS / "privacy.log")):
        assert "x.safetensors" in text and not any(name in text.lower() for name in ("jane", "doe\\", "nas01", "acme"))


def test_what_is_shared_names_no_folder(cli, tmp_path):
    document = made_up_result({"sdpa": 100})
    document["configs"][0]["sdpa"] = {"status": "crashed", "error": "cannot open /mnt/data/alice/x"}
    (tmp_path / "alice" / "old").mkdir(parents=True)
    files = [save(tmp_path / folder / "a.json", document) for folder in ("alice", "alice/old")]
    cli("report", *files)
    texts = [(tmp_path / "report.html").read_text(), *(cli("compare", *files, "--format", to) for to in ("md", "csv"))]
    assert all("alice" not in text and "a.json" in text for text in texts)
    assert "another path" in cli("check", files[0], status=1)


def test_report_replaces_only_its_own_page(cli, tmp_path):
    (tmp_path / "site").mkdir()
    (page := tmp_path / "site" / "index.html").write_text("<h1>My site</h1>")
    for place in ("site", page):
        assert "Name another file with -o, or delete it" in cli("report", H100, "-o", place, status=2)
    assert page.read_text() == "<h1>My site</h1>"
    page.unlink()
    assert "Wrote" in cli("report", H100, "-o", "site") and "Wrote" in cli("report", H100, "-o", "site")


def test_an_answer_is_shown_even_if_it_cannot_be_saved(cli, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "create_file", full)
    out = cli(*TINY_FLUX, "--out", "a.json", status=1)
    assert "Keep ComfyUI's default" in out and "could not be saved. No space left on device. Free some" in out


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's permissions")
@pytest.mark.parametrize(
    "arguments", [("--shape", "1x1x64x64"), ("doctor",), ("advise", FAULTS / "gguf.json", "--dry-run")]
)
def test_a_home_folder_that_cannot_be_read_is_skipped(tmp_path, home, arguments):
    powerless = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    if powerless and not shutil.which("setpriv"):
        pytest.skip("root can read any folder, and setpriv is not here")
    home.chmod(0)
    try:
        run_tool(*arguments, cwd=tmp_path, program=(*powerless, sys.executable, SCRIPT), env=environment())
    finally:
        home.chmod(0o700)
