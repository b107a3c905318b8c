"""The one table of known faults. It serves doctor, --explain and a run's failed cells."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..catalogue.kernels.record import Suspect
from .suspects import any_suspects
from .system import System


@dataclass(frozen=True)
class Scene:
    """What is known round an error's text."""

    system: System
    suspect: Suspect | None = None  # the kernel that it points to
    active: Suspect | None = None  # the kernel that was turned on
    package: str = ""  # this package raised it
    is_by_a_node: bool = False  # the suspect is not what ComfyUI was started with
    in_attention: bool = False  # its stack or its words are attention's, even if they name no kernel
    plans_memory: bool = False  # ComfyUI's memory compiler was on


@dataclass(frozen=True)
class Rule:
    """`reason` and `remedy` take the words of explain.py, and {name} for the pattern's first group."""

    kind: str
    state: str
    pattern: str
    reason: str
    remedy: str
    # Whose fault it can be. Any package's is about attention unless the log points elsewhere; a kernel's only if it
    # points to one.
    scope: Literal["attention", "any package", "a kernel"] = "attention"
    causes: tuple[str, ...] = ()  # kinds of which this is only the symptom
    when: Callable[[Scene], bool] = lambda scene: True


_OURS = "(?!)"  # no text matches: our own code names such a cause by its kind
_RUNTIME = "Install the latest Microsoft Visual C++ Redistributable (x64)"
_CUDA_FAULT = (
    r"CUDA error|HIP error|Triton Error \[CUDA\]|illegal (?:memory access|instruction)|unspecified launch failure"
    r"|misaligned address|device-side assert|CUDNN_STATUS_EXECUTION_FAILED|(?:cuda|hip)Error[A-Z]"
    r"|HIP kernel launch failed|Memory access fault by GPU|HSA_STATUS_ERROR"
)
_CRASH = (
    r"killed by SIG(?!KILL)|Segmentation fault|access violation|Windows fatal exception|Fatal Python error"
    r"|Exception Code: 0x|core dumped|\b3221225477\b|-1073741819\b"
)
_NO_CUDA = r"Torch not compiled with CUDA"
_NOT_FINITE = r"invalid value encountered in cast|contains? (?:\(near\) )?NaN|NaNs? detected"
_NO_MEMORY = (
    r"out of memory|OutOfMemory|\bMemoryError|can't allocate memory|not enough memory|bad_alloc"
    r"|ALLOC_FAILED|VRAM grow failed|Allocation on device|WinError 1455|os error 1455"
)

# The first match wins, so a cause stands above its symptoms. Windows translates the end of its messages:
# those patterns rest on Python's own prefix, an error number or a file name.
RULES = (
    Rule(
        "gpu_lost",
        "crashed",
        r"GPU is lost|fallen off the bus",
        "The driver lost the card.",
        "Restart the machine, check its power supply and any overclock, and update the driver. "
        "A run of attnbench goes on with --resume.",
    ),
    Rule(
        "spilled",
        "oom",
        _OURS,
        "The card was full, so the time would not be the card's own.",
        "Close ComfyUI and other programs that use the card, and run again.",
    ),
    Rule(
        "memory_compiler",
        "broken",
        r"aimdo memory compile error",
        "ComfyUI's memory compiler cannot replay this model's allocations. A node that patches the model, for "
        "attention or anything else, can cause that.",
        "Start ComfyUI with --disable-comfy-compiler. Then update ComfyUI and the nodes that patch the model.",
    ),
    Rule(
        "out_of_memory",
        "oom",
        _NO_MEMORY,
        "It ran out of memory.",
        "Close other programs, or use a smaller size or fewer frames. If it fitted before an update, or only a node "
        "for attention brings this on, start ComfyUI with --disable-comfy-compiler.",
        when=lambda scene: scene.plans_memory,
    ),
    Rule(
        "out_of_memory",
        "oom",
        _NO_MEMORY,
        "It ran out of memory.",
        "Close other programs, or use a smaller size or fewer frames. attnbench's --dry-run shows each kernel's need.",
    ),
    Rule(
        "outdated_requirements",
        "broken",
        r"(?:module|from|No module named) '(comfy_(?:kitchen|aimdo))[\w.]*'",
        "The package {name} is missing, or does not go with this ComfyUI.",
        "Update ComfyUI's requirements: for portable, run update\\update_comfyui.bat. Otherwise, with ComfyUI's "
        "Python and in its folder: `python -m pip install -r requirements.txt`",
    ),
    Rule(
        "other_flash",
        "broken",
        r"Requires Flash-Attention version",
        "xformers refuses the version of flash-attn that is installed, and so does whatever imports it.",
        "Update xformers, or uninstall it, since ComfyUI works without it: {no_xformers}",
    ),
    Rule(
        "too_large",
        "unsupported",
        r"exceeds? (?:the )?int32|too long for 16-bit|canUse32BitIndexMath|must fit into 32-bit",
        "{kernel} cannot take a call this large.",
        "Use fewer frames or a smaller size. Or, for this size: {turn_off}",
        "a kernel",
    ),
    Rule(
        "bad_flag",
        "broken",
        r"error: (?:unrecognized arguments:[^\n]*? |argument )((?:-- )?[^\s:]{0,40}attention[\w-]*)",
        "ComfyUI refuses the flag {name}: it is misspelt, newer than this ComfyUI, or beside another attention flag.",
        "Give one attention flag, written like --use-sage-attention, with a space on each side of it. "
        "--use-ck-attention needs ComfyUI 0.32 or later.",
    ),
    Rule(
        "python_headers",
        "broken",
        r"Python\.h['\"]?:? (?:not found|No such|file not found|[^\n]{0,40}director)|(?:error|C1083)[^\n]*Python\.h"
        r"|Failed to find Python libs|(?:library|LNK1104)[^\n]*python3\d*(?:\.lib)?['\"]",
        "Triton compiles a small launcher, and this Python has no headers or link libraries (Python.h).",
        "{headers}",
    ),
    Rule(
        "stale_cache",
        "broken",
        r"PY_SSIZE_T_CLEAN|DLL load failed while importing (?:cuda_utils|__triton_launcher)"
        r"|(?:No such file|WinError (?:5|183)\])[^\n]*\.triton[\\/]",
        "Triton's cache holds files of another Python or Triton, or damaged ones.",
        "{clear_cache}",
    ),
    Rule(
        "long_path",
        "broken",
        r"WinError 206|No such file or directory: '[A-Z]:[^'\n]*torchinductor_[^'\n]{150}",
        "A compiled kernel's file name is longer than Windows allows.",
        "Set the registry value LongPathsEnabled to 1, under HKLM\\SYSTEM\\CurrentControlSet\\Control\\FileSystem, "
        "and restart Windows.",
        "any package",
    ),
    Rule(
        "compiler",
        "broken",
        r"Failed to find (?:a )?(?:C compiler|MSVC|Windows SDK)|Cannot find (?:ptxas|cl\.exe)|Compiler: cl is not found"
        r"|No such file or directory: '[^'\n]*\b(?:gcc|cc|clang|cl)'|variable 'cl_path'"
        r"|\b(?:tcc|cl|gcc|cc|clang)(?:\.exe)?['\"][^\n]*returned non-zero exit status",
        "Triton needs a working C compiler, and it is missing or it failed.",
        "{compiler}",
        causes=("python_headers",),
    ),
    Rule(
        "other_triton",
        "broken",
        r"Triton only support CUDA|cannot import name '\w+' from 'triton|module 'triton[\w.]*' has no attribute"
        r"|'sm_\d+a?' is not (?:defined|a recognized)|computeCapability not supported|Unsupported \.version"
        r"|0 active drivers",
        "This Triton does not go with this torch, CUDA or card.",
        "Update Triton. {triton} {clear_cache}",
    ),
    Rule(
        "triton_part",
        "broken",
        r"No module named '(triton\.\w+)",
        "Triton is installed, but an outdated package imports {name}, a part that Triton no longer has.",
        "Upgrade the package that imports it, most often bitsandbytes: {upgrade}",
    ),
    Rule(
        "triton_on_amd",
        "broken",
        r"operation destroyed but still has uses",
        "Triton's compiler for AMD cards fails on a kernel that asks for several stages, as SageAttention's do.",
        "Set num_stages=1 in the attn_qk_int8 files of the sageattention package. To go on without it, remove "
        "--use-sage-attention and any Sage node.",
    ),
    Rule(
        "triton_fp8",
        "unsupported",
        r"fp8e4nv (?:data type is )?not supported",
        "This Triton cannot compile fp8 for a card before RTX 40.",
        "Choose fp8_e5m2 or 16-bit weights in place of fp8_e4m3fn, or bypass the torch.compile node. "
        "triton-windows 3.5 and later can do it on RTX 30.",
    ),
    Rule(
        "triton_compile",
        "broken",
        r"PassManager::run failed|CompilationError|PTXASError|Internal Triton PTX|LLVM ERROR",
        "Triton could not compile a kernel for this card.",
        "Check that Triton fits this torch and card; GTX 16 and RTX 20 cards need 3.2. {triton} {clear_cache}",
        causes=("triton_on_amd", "triton_fp8", "other_triton"),
    ),
    Rule(
        "c_library",
        "broken",
        r"((?:GLIBCXX|GLIBC|CXXABI)_[\d.]+)['`\"]? not found",
        "The binary was built for a newer C or C++ library ({name}) than this system has.",
        "Build the package from source on this system, or use a newer Linux (in conda, update libstdcxx-ng).",
        "any package",
    ),
    Rule(
        "windows_runtime",
        "broken",
        r"DLL load failed while importing (?:libtriton|_C\b)|(?:vcruntime|msvcp)140\w*\.dll"
        r"|Visual C\+\+ Redistributable|0xC0000135|\b3221225781\b|-1073741515\b"
        r"|WinError (?:126|1114)\][^\n]*(?:fbgemm|c10|shm|torch_\w+)\.dll",
        "A DLL is missing or too old, most often one of Windows' runtime libraries.",
        _RUNTIME + ". Then copy msvcp140.dll, vcruntime140.dll and vcruntime140_1.dll from C:\\Windows\\System32 "
        "over those beside python.exe, and restart ComfyUI.",
        "any package",
        when=lambda scene: scene.suspect is None or scene.suspect.name != "xformers",  # its own extension is _C too
    ),
    Rule(
        "other_cuda",
        "broken",
        r"(lib(?:cudart|cublas\w*|nvrtc|cudnn\w*)\.so[.\d]*): cannot open|((?:cudart|cublas\w*)64_\d+\.dll)"
        r"|compiled with different CUDA|detected CUDA version[^\n]*mismatches",
        "The binary was built for another CUDA version than this torch has.",
        "{reinstall}",
        "any package",
    ),
    Rule(
        "old_driver",
        "broken",
        r"driver on your system is too old|driver version is insufficient|PTX was compiled with an unsupported"
        r"|libcuda\.so[.\d]*:? cannot|Found no NVIDIA driver",
        "The NVIDIA driver is missing, or too old for this binary.",
        "Update the NVIDIA driver to one that supports CUDA {cuda}. Without an NVIDIA card, use ComfyUI's build for "
        "the card that you have.",
    ),
    Rule(
        "other_python",
        "broken",
        r"undefined symbol: _?Py|Module use of python\d+\.dll|Python version mismatch|compiled for Python \d"
        r"|libpython3[.\d]*so[.\d]*: cannot open|is not a supported wheel on this platform|WinError 193"
        r"|invalid ELF header|wrong ELF class|bad magic number|file too short",
        "The binary was built for another Python or system.",
        "{reinstall}",
        "any package",
    ),
    Rule(
        "other_torch",
        "broken",
        r"undefined symbol|xFormers can't load C\+\+/CUDA|xFormers wasn't buil[dt] with CUDA|WinError 127"
        r"|lib(?:c10|torch)\w*\.so: cannot open|Symbol not found",
        "The binary was built for another torch or CUDA version.",
        "{reinstall}",
        "any package",
    ),
    Rule(
        "other_torch",
        "broken",
        r"DLL load failed(?: while importing (\w+))?|WinError (?:126|1114)",
        "Windows cannot load the extension {name}: its wheel was built for another torch or CUDA version, "
        "or a library that it needs is missing.",
        "{reinstall} If it still fails: " + _RUNTIME + ".",
        "any package",
    ),
    Rule(
        "hidden_extension",
        "broken",
        r"(SM\d+) kernel is not available",
        "SageAttention's {name} extension did not load, or is not made for this card. The package hides the error.",
        "In a Sage node, choose auto: the fp8 modes need RTX 40 or newer. If auto or the flag fails too: {sage}",
    ),
    Rule(
        "unsupported_card",
        "unsupported",
        r"xformers[^\n]*hopper[\\/]flash_fwd_launch_template",
        "xformers runs its kernel for the H100 on a card that cannot run it, such as an RTX 50.",
        "Start ComfyUI with --use-pytorch-cross-attention or --disable-xformers, or uninstall xformers.",
    ),
    Rule(
        "no_code_for_card",
        "broken",
        r"is not compatible with the current PyTorch",
        "This torch holds no code for this card.",
        "Install a torch that lists this card, from https://pytorch.org: RTX 50 needs a build for CUDA 12.8 or later, "
        "and GTX 10 one for CUDA 12.6 or earlier.",
    ),
    Rule(
        "no_code_for_card",
        "broken",
        r"no kernel image is available|invalid device function|No module named '[\w.]*_qattn_sm\d+'"
        r"|hipErrorNoBinaryForGpu|device kernel image is invalid",
        "{binary} holds no code for this card.",
        "{reinstall} A build from source needs TORCH_CUDA_ARCH_LIST={arch}. To go on without it: {turn_off}",
        when=lambda scene: scene.suspect is not None,
    ),
    Rule(
        "no_code_for_card",
        "broken",
        r"no kernel image is available|invalid device function|hipErrorNoBinaryForGpu|device kernel image is invalid",
        "torch, or a package that it calls, holds no code for this card. {blame}",
        "{rule_out_first} Install a torch that lists this card, from https://pytorch.org: GTX 10 needs a build for "
        "CUDA 12.6 or earlier (cu126), and RTX 50 one for CUDA 12.8 or later.",
    ),
    Rule(
        "sage_version_1",
        "missing",
        r"cannot import name 'sageattn_\w+' from 'sageattention'|(?:No matching distribution found for|satisfies the "
        r"requirement) sageattention[=>]=2|SageAttention is version 1|sageattention is not new enough"
        r"|No module named 'sageattention\.(?:triton|quant|core)",
        "This needs SageAttention 2, which is not installed: PyPI has version 1 only.",
        "{sage}",
    ),
    Rule(
        "missing_extension",
        "broken",
        r"cannot import name '(_fused|_qattn\w+|_C)'|No module named '((?:[\w.]+\.)?(?:_fused|_C)|\w+_cuda)'"
        r"|extension did not load",
        "Its compiled extension is absent, or was built for another Python.",
        "{reinstall}",
        "any package",
    ),
    Rule(
        "not_installed",
        "missing",
        r"Comfy Kitchen attention is unavailable",
        "This comfy-kitchen has no attention for this card, or cannot load it. ComfyUI does not start with its flag.",
        "To go on without it: {turn_off} To get it: {install}",
    ),
    Rule(
        "not_installed",
        "missing",
        rf"No module named '{any_suspects(lambda suspect: suspect.module)}'|package must be installed first"
        r"|flash_attn seems to be not installed|in your environment: flash_attn",
        "{kernel} is not installed in this Python. {fatal_flag}",
        "To go on without it: {turn_off} To get it: {install}",
        when=lambda scene: bool(scene.suspect and scene.suspect.name),
    ),
    Rule(
        "missing_triton",
        "broken",
        r"No module named 'triton'|Cannot find a working triton|TritonMissing",
        "It needs Triton, which is not installed.",
        "{triton}",
    ),
    Rule(
        "missing_dependency",
        "broken",
        r"No module named '?(\w+)",
        "It needs the module {name}, which is not installed.",
        "With ComfyUI's own Python, install the package that provides {name}.",
        "a kernel",
    ),
    Rule(
        "other_gpu",
        "unsupported",
        _NO_CUDA,
        "A node asks for CUDA, which is for NVIDIA cards, and this machine has an {maker} GPU.",
        "Keep your torch. Set that node's device to another one, or bypass it until it supports {maker} GPUs.",
        when=lambda scene: scene.system.maker in ("Intel", "Apple", "AMD"),
    ),
    Rule(
        "cpu_torch",
        "broken",
        _NO_CUDA,
        "This torch was built without CUDA.",
        "Use ComfyUI's own Python. If you have an NVIDIA card, install a CUDA build of torch: https://pytorch.org",
    ),
    Rule(
        "outdated_node",
        "broken",
        r"([\w.<>]+)\(\) (?:got an unexpected keyword argument|takes [^\n]{0,30}positional arg|missing \d+ required)",
        "One of two packages is outdated: {name} is called with other arguments than it takes.",
        "Update ComfyUI and the custom node that sets the attention, such as KJNodes (Manager > Update All). "
        "Until then: {turn_off}",
        "a kernel",
    ),
    Rule(
        "cuda_fault",
        "crashed",
        _CUDA_FAULT,
        "A kernel failed on this AMD card. {blame}",
        "Start ComfyUI with --use-split-cross-attention in place of any other attention flag, and bypass any "
        "attention node. If it stays, update the driver and ROCm's torch.",
        causes=("out_of_memory", "no_code_for_card"),
        when=lambda scene: scene.system.maker == "AMD",
    ),
    Rule(
        "cuda_fault",
        "crashed",
        _CUDA_FAULT,
        "{kernel} caused a CUDA fault, which ends all GPU work in its process.",
        "{safe_fp16_mode} {fp8_needs} If only long videos fail, use fewer frames. To go on without it: {turn_off}",
        causes=("out_of_memory", "no_code_for_card"),
        when=lambda scene: scene.suspect is not None,
    ),
    Rule(
        "cuda_fault",
        "crashed",
        _CUDA_FAULT,
        "A CUDA fault ended all GPU work. {blame}",
        "Restart ComfyUI. {rule_out_first} Try --disable-pinned-memory, then --disable-cuda-malloc. "
        "With the variable CUDA_LAUNCH_BLOCKING=1, the log shows the true place.",
        causes=("out_of_memory", "no_code_for_card"),
    ),
    Rule(
        "unsupported_card",
        "unsupported",
        r"only supports? (?:Blackwell|Ampere|Hopper|Ada|Turing|MI\d|RX ?\d|[RC]DNA|gfx|sm_?\d)"
        r"|Unsupported (?:CUDA architecture|compute capability|GPU)"
        r"|requires? (?:a )?(?:device with )?(?:compute )?capability|not supported in this architecture"
        r"|only supported on[^\n]*(?:sm_?|capability )\d|on SM75 or newer|requires \.target sm_",
        "{kernel} does not support this card.",
        "Reinstalling the same build will not help. {turn_off}",
        "any package",
    ),
    Rule(
        "unsupported_card",
        "unsupported",
        r"local variable 'q_int8'",
        "A node's own SageAttention code has no branch for this card: it knows only certain NVIDIA cards.",
        "Bypass that node, such as a Mem Eff Sage Attention Patch. On an NVIDIA card, updating its pack may help.",
    ),
    Rule(
        "unsupported_input",
        "unsupported",
        r"\b(?:sage_(?:sdpa|attn|prepare)\w*|quant_\w+_int8|sol_attn\w*): ",
        "comfy-kitchen's attention refuses this call.",
        "Update ComfyUI and its requirements, since a newer comfy-kitchen takes more calls. Until then: {turn_off}",
    ),
    Rule(
        "unsupported_input",
        "unsupported",
        r"No available kernel|No viable backend|No operator found|No (?:valid )?execution plans|NotImplementedError"
        r"|Unsupported head_?dim|head_?dim (?:should|must) be|(?:only|does not|do not) supports? |OutOfResources"
        r"|(?:is|are) not (?:yet )?(?:supported|implemented)|must be in dtype|Mask must not be set|not implemented for"
        r"|out of resource: shared memory",
        "{kernel} does not take this kind of call on this card.",
        "For this model: {turn_off}",
        "a kernel",
        causes=("other_torch", "unsupported_card"),
    ),
    Rule(
        "process_crash",
        "crashed",
        _CRASH,
        "{kernel} crashed its process.",
        "{turn_off} To repair it: {reinstall}",
        causes=("cuda_fault", "triton_compile", "other_triton"),
        when=lambda scene: scene.suspect is not None,
    ),
    Rule(
        "process_crash",
        "crashed",
        _CRASH,
        "The process crashed, often from an earlier CUDA fault or a lack of memory. {blame}",
        "{rule_out} With the variable CUDA_LAUNCH_BLOCKING=1, the log shows a CUDA fault at its true place.",
        causes=("cuda_fault", "triton_compile", "other_triton", "unsupported_card"),
    ),
    Rule(
        "process_killed",
        "crashed",
        r"killed by SIGKILL|^Killed$",
        "The process was killed from outside, most often by the system when its memory is full.",
        "Close other programs, or use a smaller size.",
    ),
    Rule(
        "black_output",
        "wrong",
        _NOT_FINITE,
        "The output holds NaN or infinite values, which become black frames.",
        "{fp16_mode} {turn_off}",
        when=lambda scene: scene.suspect is not None,
    ),
    Rule(
        "black_output",
        "wrong",
        _NOT_FINITE,
        "The output holds NaN or infinite values, which become black frames, or sound that cannot be saved. {blame}",
        "{fp16_mode} {rule_out_first} {if_sage_is_on} Drop --fast and any flag that forces fp16, and try other weights "
        "of the model.",
    ),
    Rule(
        "wrong_output",
        "wrong",
        _OURS,
        "It runs, but its output is wrong.",
        "Compare its output with that of PyTorch's attention on this shape.",
        "a kernel",
        when=lambda scene: scene.suspect is not None and not scene.suspect.distribution,  # these are the user's own
    ),
    Rule(
        "wrong_output",
        "wrong",
        _OURS,
        "It runs, but its output is wrong.",
        "Do not use it for this shape. If every shape is wrong, rebuild it from current source, or install {wheel}.",
        "a kernel",
    ),
    Rule(
        "import_timeout",
        "broken",
        _OURS,
        "Its import hung, or took longer than the limit.",
        "If it compiles as it loads, raise --timeout. If it hangs, delete any lock file that an earlier build left.",
    ),
    Rule(
        "timeout",
        "timeout",
        _OURS,
        "The call hung, or took longer than the limit.",
        "If the kernel is only slow, raise --timeout.",
        "a kernel",
    ),
)


def is_out_of_memory(error_text: str) -> bool:
    return re.search(_NO_MEMORY, error_text, re.IGNORECASE) is not None
