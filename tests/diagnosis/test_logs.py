"""doctor --explain."""

import json
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.diagnosis.log.report import MOST_EVENTS, explain_log
from support import FAULTS, SHARED, needs_shared

TAGS = "torch 2.8.0+cu129, CUDA 12.9 (cu129) and Python 3.12 (cp312)"
DLL = "DLL load failed while importing _fused: "
PUBLIC = json.loads((SHARED / "logs.json").read_text("utf-8"))["cases"] if SHARED.is_dir() else [{"kind": "none"}]
REPORTS = json.loads((FAULTS / "logs.json").read_text("utf-8"))["cases"]
SITE = r"D:\ComfyUI_sageattention\python_embeded\Lib\site-packages"
COMFY = r"D:\ComfyUI_sageattention\ComfyUI"
START = """Python version: 3.13.9 (main) [MSC v.1944 64 bit (AMD64)]
pytorch version: 2.10.0+cu130
Device: cuda:0 NVIDIA GeForce RTX 4070 : cudaMallocAsync
Using sage attention
Starting server
"""
NOTICES = f"""Found comfy_kitchen backend triton: {{'reason': "ImportError: No module named 'triton'"}}
A matching Triton is not available, some optimizations will not be enabled
Traceback (most recent call last):
  File "{SITE}\\xformers\\__init__.py", line 57, in _is_triton_available
    import triton  # noqa
ModuleNotFoundError: No module named 'triton'
Warning: Could not load sageattention: No module named 'sageattention'
Failed to import flash_attn: No module named 'flash_attn'
{COMFY}\\comfy\\ops.py:9: UserWarning: 1Torch was not compiled with flash attention.
  out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
Traceback (most recent call last):
  File "{COMFY}\\custom_nodes\\Video\\nodes.py", line 9, in <module>
    import sageattn3
ModuleNotFoundError: No module named 'sageattn3'
Using pytorch attention
Using xformers attention in VAE
got prompt
Warning: Ran out of memory when regular VAE decoding, retrying with tiled VAE decoding.
Prompt executed in 9.12 seconds
"""


def traceback(error, *frames):
    lines = [f'  File "{path}", line 7, in {name}\n    {source}\n    ^^^^^^^^\n' for path, name, source in frames]
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


def stopped(error, *frames):
    inner = traceback(error, (rf"{COMFY}\execution.py", "execute", "result = f(**inputs)"), *frames)
    return (
        f"got prompt\n!!! Exception during processing !!! {error.partition(': ')[2]}\n{inner}\nPrompt executed in 1 s\n"
    )


IN_SAGE = (rf"{SITE}\sageattention\core.py", "sageattn", 'raise RuntimeError("out of memory")')
IN_LINEAR = (rf"{COMFY}\comfy\ops.py", "forward", "return torch.nn.functional.linear(x, w)")
IN_A_NODE = (rf"{COMFY}\custom_nodes\Face-Tools\nodes.py", "run", "import insightface")
FAILED_IMPORT = traceback("ImportError: DLL load failed while importing mesh_core: Not found.", IN_A_NODE) + (
    rf"Cannot import {COMFY}\custom_nodes\Face-Tools module for custom nodes: DLL load failed while importing mesh_core"
    ": Not found.\n"
)
FALLBACK = "Error running sage attention: Unsupported head_dim: 160, using pytorch attention instead.\n"
EVERYTHING = FAILED_IMPORT + START + FALLBACK * 3 + stopped("RuntimeError: CUDA error: misaligned address", IN_SAGE)


def kinds_in(log):
    return [(finding.kind, finding.state) for finding in explain_log(log).findings]


@needs_shared
@pytest.mark.parametrize("case", PUBLIC, ids=lambda case: case["kind"])
def test_public_logs(cli, tmp_path, case):
    (tmp_path / "log.txt").write_text(case["log"], "utf-8")
    report, text = cli("doctor", "--explain", "log.txt", "--json"), cli("doctor", "--explain", "log.txt")
    found = [finding for finding in report["findings"] if finding["state"] != "unrelated"]
    assert [finding["state"] for finding in found] == ([] if case["state"] == "none" else [case["state"]])
    assert not found or any(word.lower() in found[0]["remedy"].lower() for word in case["remedy_keywords"])
    assert [words for words in case["must_not_say"] if words.lower() in text.lower()] == []
    assert report["active_backend"] == case.get("active_backend", report["active_backend"])


def test_a_healthy_log_gives_no_finding_and_no_promise(cli, tmp_path):
    (tmp_path / "log.txt").write_text(NOTICES)
    assert kinds_in(NOTICES) == [] and explain_log(NOTICES).active_backend == "pytorch"
    out = cli("doctor", "--explain", "log.txt")
    assert out.startswith("Whether attention has a fault is unknown")


def test_what_stopped_the_prompt_comes_first_and_other_errors_last():
    report = explain_log(EVERYTHING + "ValueError: no such font\n" + FAILED_IMPORT.replace("mesh_core", "cv_core"))
    assert [finding.kind for finding in report.findings] == ["cuda_fault", "unknown", "fallback", "unrelated"]
    first = report.findings[0]
    assert first.stopped == "prompt" and "SageAttention caused" in first.reason and "--use-sage-att" in first.remedy
    assert report.fallback_calls == 3 and report.findings[-1].reason.startswith("2 other errors name no")


@pytest.mark.parametrize(
    "dress",
    [
        lambda line: f"[2026-02-19 23:43:50.885] {line}",
        lambda line: f"[2024-09-14 19:20] {line}",
        lambda line: f"2026-08-06T21:02:48.014287 - {line}2026-08-06T21:02:48.014290 - ",
        lambda line: f"[2026-01-01 10:00:00.123] [info]  {line}",
        lambda line: f"15:26:07.671 [Warning] [ComfyUI-0/STDERR] {line}",
        lambda line: f"comfyui-1  | {line}",
        lambda line: f"Jan 05 10:00:00 box python[812]: {line}",
        lambda line: f"\x1b[1m\x1b[31m{line}\x1b[0m",
        lambda line: f"[32m[INFO][0m {line}",
        lambda line: line.replace(" ", "\xa0"),
        lambda line: line.strip(),
        lambda line: f"{line}\r\n",
        lambda line: f" 10%|\u2588   | 2/20 [00:01<00:09,  1.9it/s]\r 15%|\u2588   | 3/20 [00:02<?, ?it/s]{line}",
    ],
)
@pytest.mark.parametrize("log", [EVERYTHING, NOTICES], ids=["faults", "healthy"])
def test_a_dressed_log_reads_as_the_plain_one(log, dress):
    assert explain_log("\n".join(map(dress, log.splitlines()))) == explain_log(log)


def test_a_chain_and_an_error_report_are_one_finding():
    error = "Can't import SageAttention: No module named 'sageattention'"
    report = f"- **Exception Type:** ValueError\n- **Exception Message:** {error}\n## Stack Trace\n```\n"
    report += f'  File "{IN_A_NODE[0]}", line 3, in load\n    raise ValueError(text)\n```\n## Logs\n'
    chain = traceback("ModuleNotFoundError: No module named 'sageattention'", IN_A_NODE)
    chain += "\nDuring handling of the above exception, another exception occurred:\n\n"
    chain += traceback(f"ValueError: {error}", IN_A_NODE)
    (finding,) = explain_log(
        f"{report}{START}got prompt\n!!! Exception during processing !!! {error}\n{chain}"
    ).findings
    assert finding.kind == "not_installed" and '"triton-windows==3.6.*"' in finding.remedy
    assert "cu130torch2.10.0andhigher.post6-cp310-abi3-win_amd64.whl`" in finding.remedy


@pytest.mark.parametrize(
    ("error", "frame", "state", "words"),
    [
        ("RuntimeError: CUDA error: invalid argument", IN_LINEAR, "crashed", "may not be attention"),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied", IN_LINEAR, "unrelated", "came from ComfyUI"),
        ("NotImplementedError: fp8 is not supported", IN_LINEAR, "unrelated", "came from ComfyUI"),
        ("RuntimeError: size mismatch for blocks.0.attn.qkv.weight", IN_LINEAR, "unrelated", "Not about attention"),
        ("KeyError: 'face'", IN_A_NODE, "unrelated", "came from the custom node Face-Tools"),
        ("ImportError: x.so: undefined symbol: _ZN3c10", IN_A_NODE, "unrelated", "Face-Tools"),
        ("ZorkError: the grue ate it", IN_SAGE, "unknown", "came from sageattention, called by ComfyUI"),
        ("AssertionError: headdim should be in [64, 96, 128].", IN_SAGE, "unsupported", "SageAttention does not take"),
    ],
)
def test_a_kernel_is_blamed_only_where_the_log_points_to_it(error, frame, state, words):
    (finding,) = explain_log(START + stopped(error, frame)).findings
    assert finding.state == state and words in finding.reason
    assert ("SageAttention" in finding.reason) == (frame is IN_SAGE)


def test_a_flag_that_was_off_is_not_in_the_remedy():
    plain, fault = START.replace("sage attention", "pytorch attention"), stopped("ValueError: no pointer", IN_SAGE)
    (by_node,) = explain_log(plain + fault).findings
    assert "a node asked for it" in by_node.remedy and "--use-sage-attention" not in by_node.remedy
    (before_a_restart,) = explain_log(START + fault + plain).findings
    assert "Remove --use-sage-attention" in before_a_restart.remedy


def test_a_node_that_logs_nothing_is_seen_by_its_traceback():
    plain, fault = START.replace("sage attention", "pytorch attention"), stopped("ValueError: no pointer", IN_SAGE)
    assert explain_log(plain + fault).notes == [
        "Attention in use: PyTorch's attention (SDPA).",
        "A node also asked for SageAttention.",
    ]
    for said in (START, plain + "Using sage attention mode: auto\n"):
        assert not any("also asked" in note for note in explain_log(said + fault).notes)


def test_the_package_that_ran_is_blamed_for_the_kernel_that_it_holds():
    in_xformers = (rf"{SITE}\xformers\ops\fmha\flash.py", "apply", "out = cls.OPERATOR(q, k, v)")
    (finding,) = explain_log(stopped("RuntimeError: FlashAttention only supports Ampere GPUs", in_xformers)).findings
    assert finding.reason.endswith("xformers does not support this card.") and "uninstall xformers" in finding.remedy
    (finding,) = explain_log(stopped("ModuleNotFoundError: No module named 'flash_attn'", in_xformers)).findings
    assert "FlashAttention is not installed" in finding.reason


@pytest.mark.parametrize(
    ("window", "kinds"),
    [
        ("KSampler\r\nUnsupported head_dim: 160\r\n", "unsupported_input"),
        ("K采样器(高级)\n\nSM89 kernel is not available.", "hidden_extension"),
        ("CLIPTextEncode\nthe grue ate it", "unknown"),
        ("comfyui.log\nUsing sage attention", ""),
    ],
)
def test_the_text_of_an_error_window(window, kinds):
    assert [kind for kind, _ in kinds_in(window)] == kinds.split()


def test_a_cause_takes_the_place_of_its_symptom():
    compiler = "subprocess.CalledProcessError: Command '['tcc.exe', 'main.c']' returned non-zero exit status 1."
    log = START + "main.c:5: error: include file 'Python.h' not found\n" + stopped(compiler, IN_SAGE)
    (finding,) = explain_log(log).findings
    assert finding.kind == "python_headers" and "include and libs for Python 3.13" in finding.remedy
    errors = ("torch.OutOfMemoryError: Allocation on device", "RuntimeError: CUDA error: invalid argument")
    two_prompts = "".join(stopped(error, IN_LINEAR) for error in errors)
    assert kinds_in(two_prompts) == [("cuda_fault", "crashed"), ("out_of_memory", "oom")]


def test_a_fallback_over_several_lines_counts_once():
    lines = "Error running sage attention: CUDA error: no kernel image is available for execution on the device\n"
    lines += "CUDA kernel errors might be asynchronously reported\nto enable device-side assertions.\n"
    report = explain_log(START + (lines + ", using pytorch attention instead.\n") * 40)
    assert [finding.kind for finding in report.findings] == ["no_code_for_card", "fallback"]
    assert report.fallback_calls == 40


@pytest.mark.parametrize(
    ("log", "active", "both"),
    [
        ("Using xformers attention in VAE", None, False),
        (
            "Using sub quadratic optimization for attention, try using: --use-split-cross-attention",
            "sub_quadratic",
            False,
        ),
        ("Using pytorch attention\nUsing Comfy Kitchen attention", "comfy_kitchen", False),
        ("Using pytorch attention\nUsing sage attention mode: sageattn3", "sage3", False),
        ("Using sage attention\nUsing sage attention mode: auto", "sage", True),
        ("Using sage attention\nUsing sage attention mode: auto\nUsing Flash Attention", "flash", False),
    ],
)
def test_the_attention_in_use(log, active, both):
    report = explain_log(log)
    assert (report.active_backend, report.flag_and_node, report.findings) == (active, both, [])


def test_what_comfyui_outlives_in_other_code_is_one_line(cli, tmp_path):
    reset = traceback("ConnectionResetError: [WinError 10054]", ("asyncio\\events.py", "_run", "self._context.run()"))
    (tmp_path / "log.txt").write_text(f"{START}got prompt\n{reset}[ERROR] Failed to fetch\n{FAILED_IMPORT}")
    first, second, *_ = cli("doctor", "--explain", "log.txt").splitlines()
    assert first.startswith("unrelated: 3 other errors name no attention kernel") and not second


def test_an_error_that_ends_the_start_says_so():
    log = FAILED_IMPORT + traceback(
        "KeyError: 'x'", (rf"{COMFY}\main.py", "<module>", "import nodes"), *[IN_LINEAR] * 30
    )
    first = explain_log(log).findings[0]
    assert (first.stopped, first.state) == ("start", "unrelated")


def test_an_empty_log_is_named():
    assert "The file is empty" in explain_log("\n").notes[0]


def test_a_flag_without_its_package_is_a_finding():
    log = "To use the `--use-sage-attention` feature, the `sageattention` package must be installed first.\ncommand:"
    (finding,) = explain_log(log).findings
    assert finding.state == "missing" and "Remove --use-sage-attention" in finding.remedy


def test_a_log_of_very_many_errors_says_what_was_not_read():
    others = "".join(f"KeyError: {chr(0x4E00 + number)}\n" for number in range(MOST_EVENTS + 50))
    report = explain_log(f"{others}{START}ImportError: {DLL}x from sageattention\n")
    assert report.findings[0].kind == "other_torch" and f"Only {MOST_EVENTS} of its" in report.notes[-1]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*(EVERYTHING + NOTICES).splitlines(), "Exception Message:", "{x} `", "raised:"])))
def test_any_piece_of_a_log_can_be_read(lines):
    assert all(finding.reason and finding.remedy for finding in explain_log("\n".join(lines)).findings)


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("ModuleNotFoundError: No module named 'triton'", "missing_triton"),
        ("ModuleNotFoundError: No module named 'einops'", "missing_dependency"),
        ("ModuleNotFoundError: No module named 'sageattention'", "not_installed"),
        ("ImportError: cannot import name 'sageattn_qk_int8_pv_fp8_cuda' from 'sageattention'", "sage_version_1"),
        ("ImportError: cannot import name '_fused' from partially initialized module", "missing_extension"),
        ("ImportError: " + DLL + "Die angegebene Prozedur wurde nicht gefunden.", "other_torch"),
        ("ImportError: " + DLL + "找不到指定的程序。", "other_torch"),
        ("ImportError: DLL load failed while importing libtriton: Модуль найти нельзя.", "windows_runtime"),
        ('OSError: [WinError 126] 指定されたモジュール Error loading "C:\\x\\fbgemm.dll"', "windows_runtime"),
        ("ImportError: libcudart.so.12: cannot open shared object file", "other_cuda"),
        ("ImportError: /lib/libstdc++.so.6: version `GLIBCXX_3.4.32' not found", "c_library"),
        ("ImportError: x.so: undefined symbol: _PyThreadState_UncheckedGet", "other_python"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable.", "compiler"),
        ("main.c:5:10: fatal error: Python.h: Datei oder Verzeichnis nicht gefunden", "python_headers"),
        ("RuntimeError: only supports Blackwell GPUs or newer.", "unsupported_card"),
        ("torch.AcceleratorError: CUDA error: an illegal memory access was encountered", "cuda_fault"),
        ("RuntimeError: CUDA error: out of memory", "out_of_memory"),
        ("Unable to determine the device handle: GPU is lost. Reboot the system to recover this GPU", "gpu_lost"),
        ("RuntimeWarning: invalid value encountered in cast", "black_output"),
        (
            "Error running sage attention: SM89 kernel is not available., using pytorch attention instead.",
            "hidden_extension fallback",
        ),
        (
            "Flash Attention failed, using default SDPA: Mask must not be set for Flash attention",
            "fallback",
        ),
        (
            "Flash Attention failed, using default SDPA: FlashAttention only supports MI100 and RX7000 and above",
            "unsupported_card fallback",
        ),
        ("main.py: error: unrecognized arguments: -- use-flash-attention", "bad_flag"),
        ("main.py: error: unrecognized arguments: --fsat \u2013use-sage-attention", "bad_flag"),
        ("main.py: error: argument --use-sage-attention: not allowed with argument --use-ck-attention", "bad_flag"),
        ("ImportError: it requires packages that were not found in your environment: flash_attn.", "not_installed"),
        ("ZorkError: the grue ate it", "unknown"),
        ("Using sage attention. This node does not support batches.", ""),
    ],
)
def test_explain_knows_each_kind(cli, tmp_path, line, kinds):
    (tmp_path / "log.txt").write_text(f"got prompt\n{line}\n{line}\nPrompt executed in 3 seconds\n", "utf-8")
    findings = cli("doctor", "--explain", "log.txt", "--json")["findings"]
    assert [finding["kind"] for finding in findings] == kinds.split()
    assert all(finding["remedy"] and "{" not in finding["remedy"] for finding in findings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1251"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_explain_reads_logs_as_windows_saves_them(cli, tmp_path, encoding, newline):
    lines = [
        "** Python version: 3.12.10",
        "pytorch version: 2.8.0+cu129",
        f"ImportError: {DLL}Ошибка C:\\Users\\Иван\\a.py",
    ]
    (tmp_path / "log.txt").write_bytes(newline.join(lines).encode(encoding))
    (finding,) = cli("doctor", "--explain", "log.txt", "--json")["findings"]
    assert finding["state"] == "broken" and TAGS in finding["remedy"] and finding["evidence"].endswith(" ...\\a.py")


@pytest.mark.parametrize("case", REPORTS, ids=lambda case: case["kind"])
def test_public_reports(cli, tmp_path, case):
    (tmp_path / "log.txt").write_text(case["log"], "utf-8")
    text = cli("doctor", "--explain", "log.txt").lower()
    assert any(words.lower() in text for words in case["keywords"])
    assert [words for words in case["must_not_say"] if words.lower() in text] == []


IN_SAMPLER = (rf"{COMFY}\comfy\samplers.py", "sample", "return self.inner_sample(noise)")
IN_ATTENTION = (rf"{COMFY}\comfy\ldm\modules\attention.py", "wrapper", "return override(func, *args)")


@pytest.mark.parametrize("first_line", range(1, 8))
def test_any_end_of_a_traceback_gives_the_same_cause(first_line):
    lines = stopped("AssertionError: headdim should be in [64, 96, 128].", IN_SAMPLER, IN_SAGE).splitlines()
    assert kinds_in("\n".join(lines[first_line:])) == [("unsupported_input", "unsupported")]


@pytest.mark.parametrize(
    "stack",
    [
        traceback("", IN_SAMPLER, (IN_ATTENTION[0], "attention_sage", "out = f(q, k, v)")),
        f'  File "{IN_ATTENTION[0]}", line 5 in attention_sage\n  File "{IN_SAMPLER[0]}", line 9 in sample\n',
    ],
)
def test_a_stack_without_its_error_names_its_kernel(stack):
    (finding,) = explain_log(stack).findings
    assert finding.state == "unknown" and "It points to SageAttention" in finding.reason


def test_a_crash_is_not_blamed_on_a_module_that_was_only_loaded():
    crash = (
        f'Fatal Python error: Aborted\n\nStack (most recent call first):\n  File "{IN_LINEAR[0]}", line 5 in forward\n'
    )
    (finding,) = explain_log(crash + "\nExtension modules: numpy, sageattention._fused (total: 2)\n").findings
    assert "may not be attention" in finding.reason and "sage" not in finding.remedy.lower()


@pytest.mark.parametrize(
    ("start", "error", "frames", "rules_out"),
    [
        (START, "ZorkError: the grue ate it", [IN_SAMPLER, IN_LINEAR], False),
        (START, "ZorkError: the grue ate it", [IN_SAMPLER, IN_ATTENTION], True),
        (START, "RuntimeError: CUDA error: misaligned address", [IN_SAMPLER, IN_LINEAR], True),
        (START.replace("sage", "pytorch"), "RuntimeError: CUDA error: misaligned address", [IN_LINEAR], False),
        (START.replace("sage", "pytorch"), "RuntimeWarning: invalid value encountered in cast", [], False),
        ("", "RuntimeError: cuDNN Frontend error: No valid engine configs", [IN_SAMPLER], True),
    ],
)
def test_attention_is_ruled_out_only_where_the_log_points_there(start, error, frames, rules_out):
    (finding,) = explain_log(start + stopped(error, *frames)).findings
    assert finding.state != "unrelated" and ("attention" in finding.remedy) == rules_out


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        ("RuntimeError: aimdo memory compile error", "memory_compiler", "--disable-comfy-compiler"),
        ("AttributeError: module 'comfy_kitchen' has no attribute 'sol_attn'", "outdated_requirements", "requirements"),
        ("RuntimeError: sage_attn: within-head offsets exceed int32 range", "too_large", "fewer frames"),
        ("RuntimeError: sol_attn: sequence too long for 16-bit block ids", "too_large", "Model Sparse Attention"),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied", "unknown", "different families"),
    ],
)
def test_errors_of_a_current_comfyui(error, kind, words):
    (finding,) = explain_log(stopped(error, IN_SAMPLER)).findings
    assert finding.kind == kind and words in finding.remedy and "Not about" not in finding.reason


def test_a_fallback_that_a_node_mentions_as_it_loads_is_no_finding():
    line = "[VideoPack] flash_attn is not there, falling back to sdpa\n"
    assert kinds_in(line + START) == [] and kinds_in(f"{START}got prompt\n{line}") == [("fallback", "fallback")]


def test_powershell_5_changes_no_answer(cli):
    def explained(name):
        return cli("doctor", "--explain", FAULTS / name, "--json")["findings"]

    assert explained("powershell5.log") == explained("powershell5_plain.log")
    assert [finding["kind"] for finding in explained("powershell5_wrapped.log")] == ["unsupported_card"]
    assert "mixes two encodings" in cli("doctor", "--explain", FAULTS / "appended_utf16.log", status=2)


@pytest.mark.parametrize("wrap", [textwrap.wrap, lambda line, width: re.findall(f".{{1,{width}}}", line)])
@pytest.mark.parametrize("width", [80, 119])
def test_wrapped_lines_are_joined(wrap, width):
    block = "At line:1 char:1\n+ python main.py 2>&1 > log.txt\n+ ~~~\n"
    block += "    + CategoryInfo : x\n    + FullyQualifiedErrorId : N\n"
    first, *lines = EVERYTHING.splitlines()
    log = f"python.exe : {first}\n{block} \n" + "\n".join(part for line in lines for part in wrap(line, width))
    assert kinds_in(log) == kinds_in(EVERYTHING)


def test_a_message_below_its_banner_points_to_its_kernel():
    (finding,) = explain_log(
        "Error occurred when executing KSampler:\n\ncuDNN Frontend error: s_kv is not supported"
    ).findings
    assert finding.kind == "unsupported_input" and "PyTorch's attention" in finding.reason
