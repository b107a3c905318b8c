"""The one table of known faults. It serves doctor, --explain and a run's failed cells."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """In `reason` and `remedy`, {wheel} is the wheel that this system needs and {name} the pattern's first group."""

    kind: str
    state: str
    pattern: str
    reason: str
    remedy: str


_REINSTALL = "Uninstall the package, then install {wheel}; or delete its build folder and rebuild it from source."
_RUNTIME = "Install the latest Microsoft Visual C++ Redistributable (x64)"

# The first match wins, so a cause stands above its symptoms. Windows translates the end of its messages:
# those patterns rest on Python's own prefix, an error number or a file name.
RULES = (
    Rule(
        "gpu_lost",
        "crashed",
        r"GPU is lost|fallen off the bus",
        "The driver lost the card.",
        "Restart the machine, check its power supply and any overclock, and update the driver. "
        "A run goes on with --resume.",
    ),
    Rule(
        "out_of_memory",
        "oom",
        r"out of memory|OutOfMemoryError|\bMemoryError|can't allocate memory|not enough memory|bad_alloc"
        r"|ALLOC_FAILED|Allocation on device|WinError 1455|os error 1455",
        "It ran out of memory.",
        "Close other programs, use a smaller size or fewer frames, or pick a kernel that needs less "
        "(--dry-run shows each one's need).",
    ),
    Rule(
        "python_headers",
        "broken",
        r"Python\.h['\"]?:? (?:not found|No such|file not found|[^\n]{0,40}director)|(?:error|C1083)[^\n]*Python\.h"
        r"|Failed to find Python libs|(?:library|LNK1104)[^\n]*python3\d*(?:\.lib)?['\"]",
        "Triton compiles a small launcher, and this Python has no headers or link libraries (Python.h).",
        "For ComfyUI portable, copy the include and libs folders of a full Python {python} into python_embeded. "
        "On Linux, install the python3-dev package for Python {python}.",
    ),
    Rule(
        "compiler",
        "broken",
        r"Failed to find (?:a )?(?:C compiler|MSVC|Windows SDK)|Cannot find (?:ptxas|cl\.exe)|Compiler: cl is not found"
        r"|No such file or directory: '[^'\n]*\b(?:gcc|cc|clang|cl)'"
        r"|\b(?:tcc|cl|gcc|cc|clang)(?:\.exe)?['\"][^\n]*returned non-zero exit status",
        "Triton needs a working C compiler, and it is missing or it failed.",
        "On Linux, install gcc and python3-dev. On Windows, update triton-windows (it brings a compiler), and put "
        "the include and libs folders of Python {python} in python_embeded.",
    ),
    Rule(
        "c_library",
        "broken",
        r"((?:GLIBCXX|GLIBC|CXXABI)_[\d.]+)['`\"]? not found",
        "The binary was built for a newer C or C++ library ({name}) than this system has.",
        "Build the package from source on this system, or use a newer Linux (in conda, update libstdcxx-ng).",
    ),
    Rule(
        "windows_runtime",
        "broken",
        r"DLL load failed while importing (?:libtriton|_C\b)|(?:vcruntime|msvcp)140\w*\.dll"
        r"|Visual C\+\+ Redistributable"
        r"|WinError (?:126|1114)\][^\n]*(?:fbgemm|c10|shm|torch_\w+)\.dll",
        "A Windows runtime library is missing or too old.",
        _RUNTIME + ", and restart ComfyUI.",
    ),
    Rule(
        "other_cuda",
        "broken",
        r"(lib(?:cudart|cublas\w*|nvrtc|cudnn\w*)\.so[.\d]*): cannot open|((?:cudart|cublas\w*)64_\d+\.dll)"
        r"|compiled with different CUDA|detected CUDA version[^\n]*mismatches",
        "The binary was built for another CUDA version than this torch has.",
        _REINSTALL,
    ),
    Rule(
        "old_driver",
        "broken",
        r"driver on your system is too old|driver version is insufficient|PTX was compiled with an unsupported"
        r"|libcuda\.so[.\d]*:? cannot|Found no NVIDIA driver",
        "The NVIDIA driver is missing, or too old for this binary.",
        "Update the NVIDIA driver to one that supports CUDA {cuda}.",
    ),
    Rule(
        "other_python",
        "broken",
        r"undefined symbol: _?Py|Module use of python\d+\.dll|Python version mismatch|compiled for Python \d"
        r"|libpython3[.\d]*so[.\d]*: cannot open|is not a supported wheel on this platform|WinError 193"
        r"|invalid ELF header|wrong ELF class|bad magic number|file too short",
        "The binary was built for another Python or system.",
        _REINSTALL,
    ),
    Rule(
        "other_torch",
        "broken",
        r"undefined symbol|xFormers can't load C\+\+/CUDA|xFormers wasn't buil[dt] with CUDA|WinError 127"
        r"|lib(?:c10|torch)\w*\.so: cannot open|Symbol not found",
        "The binary was built for another torch or CUDA version.",
        _REINSTALL,
    ),
    Rule(
        "other_torch",
        "broken",
        r"DLL load failed(?: while importing (\w+))?|WinError (?:126|1114)",
        "Windows cannot load the extension {name}: its wheel was built for another torch or CUDA version, "
        "or a library that it needs is missing.",
        _REINSTALL + " If it still fails: " + _RUNTIME + ".",
    ),
    Rule(
        "hidden_extension",
        "broken",
        r"(SM\d+) kernel is not available",
        "SageAttention's {name} extension did not load. The package hides that error and blames the card.",
        _REINSTALL,
    ),
    Rule(
        "no_code_for_card",
        "broken",
        r"no kernel image is available|invalid device function|is not compatible with the current PyTorch"
        r"|No module named '[\w.]*_qattn_sm\d+'|hipErrorNoBinaryForGpu",
        "The binary holds no code for this card.",
        "Install {wheel} that lists this card, or rebuild from source with TORCH_CUDA_ARCH_LIST={arch}. "
        "If the kernel does not exist for this card, use another one.",
    ),
    Rule(
        "sage_version_1",
        "missing",
        r"cannot import name 'sageattn_qk\w+' from 'sageattention'|(?:No matching distribution found for|satisfies the "
        r"requirement) sageattention[=>]=2|SageAttention is version 1",
        "SageAttention 2 is not installed: PyPI has version 1 only.",
        "Install {wheel} (for Windows: github.com/woct0rdho/SageAttention), or build github.com/thu-ml/SageAttention "
        "from source.",
    ),
    Rule(
        "missing_extension",
        "broken",
        r"cannot import name '(_fused|_qattn\w+|_C)'|No module named '((?:[\w.]+\.)?(?:_fused|_C)|\w+_cuda)'"
        r"|extension did not load",
        "Its compiled extension is absent, or was built for another Python.",
        _REINSTALL,
    ),
    Rule(
        "not_installed",
        "missing",
        r"No module named '(sageattention|sageattn3|flash_attn|xformers|comfy_kitchen)'"
        r"|the `(sageattention|flash-attn)` package must be installed",
        "{name} is not installed in this Python.",
        "Install it with ComfyUI's own Python, from {wheel}.",
    ),
    Rule(
        "missing_triton",
        "broken",
        r"No module named '(triton)[\w.]*'|Cannot find a working triton",
        "It needs Triton, which is not installed.",
        "With ComfyUI's own Python: python -m pip install {triton}, in the version that goes with torch {torch}.",
    ),
    Rule(
        "missing_dependency",
        "broken",
        r"No module named '?([\w.]+)",
        "It needs the module {name}, which is not installed.",
        "With ComfyUI's own Python, install the package that provides {name}: python -m pip install <package>.",
    ),
    Rule(
        "cpu_torch",
        "broken",
        r"Torch not compiled with CUDA",
        "This torch is a CPU-only build.",
        "Use ComfyUI's own Python, or install a CUDA build of torch: https://pytorch.org",
    ),
    Rule(
        "cuda_fault",
        "crashed",
        r"CUDA error|HIP error|Triton Error \[CUDA\]|illegal (?:memory access|instruction)|unspecified launch failure"
        r"|misaligned address|device-side assert|CUDNN_STATUS_EXECUTION_FAILED|cudaError[A-Z]",
        "The kernel caused a CUDA fault, which ends all GPU work in its process.",
        "Use another kernel for this size. If it is SageAttention's fp8 kernel, try its fp16 CUDA mode, "
        "or a torch and a wheel for CUDA 12.8 or newer.",
    ),
    Rule(
        "unsupported_card",
        "unsupported",
        r"only supports? (?:Blackwell|Ampere|Hopper|Ada)|Unsupported (?:CUDA architecture|compute capability|GPU)"
        r"|requires? (?:a )?(?:device with )?(?:compute )?capability|not supported in this architecture"
        r"|only supported on[^\n]*(?:sm_?|capability )\d|on SM75 or newer|requires \.target sm_|OutOfResources",
        "This kernel does not support this card.",
        "Reinstalling will not help: use another kernel.",
    ),
    Rule(
        "unsupported_input",
        "unsupported",
        r"No available kernel|No viable backend|No operator found|No (?:valid )?execution plans|NotImplementedError"
        r"|Unsupported head_?dim|head_?dim (?:should|must) be|(?:only|does not|do not) supports? "
        r"|(?:is|are) not (?:yet )?(?:supported|implemented)|must be in dtype|Mask must not be set|not implemented for",
        "The kernel does not take this kind of input.",
        "Use another kernel for this model.",
    ),
    Rule(
        "process_crash",
        "crashed",
        r"killed by SIG(?!KILL)|Segmentation fault|access violation|Windows fatal exception|Fatal Python error"
        r"|worker ended with",
        "The kernel crashed its process.",
        "Reinstall it from {wheel}. If it still crashes, report it to the kernel's authors.",
    ),
    Rule(
        "process_killed",
        "crashed",
        r"killed by SIGKILL",
        "The process was killed from outside, most often by the system when its memory is full.",
        "Close other programs, or use a smaller size.",
    ),
    Rule(
        "black_output",
        "wrong",
        r"invalid value encountered in cast|holds NaN or infinite",
        "The output holds NaN or infinite values, which become black frames.",
        "Use another kernel for this model. With SageAttention on RTX 30, choose the node's fp16 CUDA mode, "
        "not auto or Triton.",
    ),
    Rule(
        "wrong_output",
        "wrong",
        r"wrong (?:output|gradient of \w):",
        "It runs, but its output is wrong.",
        "Do not use it for this shape. If every shape is wrong, rebuild it from current source, or install {wheel}.",
    ),
    Rule(
        "timeout",
        "timeout",
        r"no answer within",
        "The call hung, or took longer than the limit.",
        "If the kernel is only slow, raise --timeout.",
    ),
)
# Reported beside its cause, which stands on the same line.
FALLBACK_RULE = Rule(
    "fallback",
    "fallback",
    r"using pytorch attention instead|falling back to pytorch attention|using default SDPA|Unsupported Headdim",
    "ComfyUI silently fell back to PyTorch's SDPA: the picture was made, but not by the kernel that you chose.",
    "Fix the error on the same line; until then the flag or node saves no time.",
)
UNKNOWN_REMEDY = "This error is unknown to attnbench. Search for its text, or report it with the output of doctor."
