"""How to install Triton and SageAttention on one machine. The tables are those projects' own."""

from .system import System, major_minor

TABLES_DATE = "December 2026"
TRITON_PAGE = "https://github.com/triton-lang/triton-windows"
SAGE_WHEELS_PAGE = "https://github.com/woct0rdho/SageAttention/releases"
SAGE_SOURCE = "https://github.com/thu-ml/SageAttention"
_HEADERS_PAGE = "https://github.com/woct0rdho/triton-windows/releases/v3.0.0-windows.post1"

_TRITON_FOR_TORCH: dict[tuple[int, ...], str] = {
    (2, 4): "3.1",
    (2, 5): "3.1",
    (2, 6): "3.2",
    (2, 7): "3.3",
    (2, 8): "3.4",
    (2, 9): "3.5",
    (2, 10): "3.6",
    (2, 11): "3.6",
    (2, 12): "3.7",
    (2, 13): "3.7",
    (2, 14): "3.8",
}
_LAST_TRITON_FOR_TURING = "3.2"
_NEWEST_PYTHON_FOR_TRITON = {"3.1": (3, 12), "3.2": (3, 13), "3.3": (3, 13), "3.4": (3, 13)}
# By torch and CUDA's major version: the release, and the tags in the wheel's name. CUDA's minor version may differ.
# The last two serve every later torch.
_SAGE_WHEELS: dict[tuple[int, ...], tuple[str, str]] = {
    (2, 5, 12): ("post3", "cu124torch2.5.1.post3-cp39"),
    (2, 6, 12): ("post3", "cu126torch2.6.0.post3-cp39"),
    (2, 7, 12): ("post3", "cu128torch2.7.1.post3-cp39"),
    (2, 8, 12): ("post3", "cu128torch2.8.0.post3-cp39"),
    (2, 9, 12): ("post6", "cu128torch2.9.1.post6-cp310"),
    (2, 9, 13): ("post6", "cu130torch2.9.1.post6-cp310"),
    (2, 10, 12): ("post6", "cu128torch2.10.0andhigher.post6-cp310"),
    (2, 10, 13): ("post6", "cu130torch2.10.0andhigher.post6-cp310"),
}
_CARDS_IN_WHEELS = ("7.5", "8.0", "8.6", "8.7", "8.9", "9.0", "12.0")
_CARDS_IN_SOURCE = ("8.0", "8.6", "8.9", "9.0", "12.0", "12.1")
_TURING = "7.5"


def headers_remedy(system: System) -> str:
    python = f"Python {system.python_minor}" if system.python else "your Python version"
    on_windows = f"put the folders include and libs for {python} into python_embeded. They are at {_HEADERS_PAGE}"
    on_linux = f"install gcc and the python3-dev package for {python}"
    return ("" if system.windows else f"On Linux, {on_linux}. ") + f"For ComfyUI portable, {on_windows}."


def _triton_for(system: System) -> str:
    usual = _TRITON_FOR_TORCH.get(major_minor(system.torch), "")
    return min(usual, _LAST_TRITON_FOR_TURING, key=major_minor) if system.arch == _TURING else usual


def _not_in_tables(system: System, page: str) -> str:
    if not system.torch:
        return f"To get the exact command, run attnbench's doctor with ComfyUI's Python; or see {page}."
    cuda = f" with CUDA {system.cuda}" if system.cuda else ""
    return f"attnbench's tables (of {TABLES_DATE}) have no entry for torch {system.torch}{cuda}: see {page}."


def why_no_triton(system: System) -> str:
    if not system.is_measured:
        return f"it is not made for {system.maker} GPUs"
    if system.arch and major_minor(system.arch) < major_minor(_TURING):
        return "it needs a GTX 16 or RTX 20 card, or a newer one"
    if system.arch == _TURING and major_minor(system.python) > _NEWEST_PYTHON_FOR_TRITON[_LAST_TRITON_FOR_TURING]:
        return f"this card needs Triton {_LAST_TRITON_FOR_TURING}, which is not built for Python {system.python_minor}"
    return ""


def triton_remedy(system: System) -> str:
    if reason := why_no_triton(system):
        return f"Triton cannot be used here: {reason}. Turn off the flag or node that needs it."
    version = _triton_for(system)
    if system.windows is False and system.arch != _TURING:
        again = f"install torch {system.torch} again" if system.torch else "install torch again"
        return f"On Linux the right Triton comes with torch: {again}, as https://pytorch.org shows."
    if not version:
        return f"Install the triton-windows that goes with your torch. {_not_in_tables(system, TRITON_PAGE)}"
    if major_minor(system.python) > _NEWEST_PYTHON_FOR_TRITON.get(version, major_minor(system.python)):
        return f"Update torch first: its Triton, {version}, is not built for Python {system.python_minor}."
    why = f"which goes with torch {system.torch}"
    if version != _TRITON_FOR_TORCH[major_minor(system.torch)]:
        why = "the last that supports this card (its authors do not promise that it works with this torch)"
    if system.maker == "AMD":
        why += " (its support for AMD is new)"
    package = "triton" if system.windows is False else "triton-windows"
    return f"Install Triton {version}, {why}: " + system.pip(f'install "{package}=={version}.*"')


def _sage_wheel_remedy(system: System) -> str:
    torch = major_minor(system.torch)
    wheel = _SAGE_WHEELS.get((*min(torch, (2, 10)), *major_minor(system.cuda)[:1]))
    if wheel is None:
        return f"Install SageAttention 2 from {system.wheel}. {_not_in_tables(system, SAGE_WHEELS_PAGE)}"
    url = f"{SAGE_WHEELS_PAGE}/download/v2.2.0-windows.{wheel[0]}/sageattention-2.2.0+{wheel[1]}-abi3-win_amd64.whl"
    return f"Install SageAttention 2 from {system.wheel}: " + system.pip(f"install --force-reinstall --no-deps {url}")


def _sage_source_remedy(system: System) -> str:
    toolkit = f"CUDA toolkit {system.cuda}" if system.cuda else "CUDA toolkit of your torch"
    command = system.pip(f"install --force-reinstall --no-deps --no-build-isolation git+{SAGE_SOURCE}.git")
    return f"Build SageAttention 2 from source, which needs git, a C++ compiler and the {toolkit}: {command}"


def sage_version_for(system: System) -> int | None:
    """The newest that its authors, or those of the Windows wheels, offer for this machine."""
    if why_no_triton(system):
        return None
    if system.maker == "AMD" or (system.arch == _TURING and system.windows is False):
        return 1
    return 2 if not system.arch or system.arch in (*_CARDS_IN_WHEELS, *_CARDS_IN_SOURCE) else None


def sage_remedy(system: System, has_triton: bool = False) -> str:
    version = sage_version_for(system)
    if version is None:
        reason = why_no_triton(system) or "its authors publish no version for this card"
        return f"SageAttention cannot be used here: {reason}. Remove --use-sage-attention and any Sage node."
    steps = []
    if system.torch and not has_triton and (system.windows or system.arch == _TURING):
        steps.append(triton_remedy(system))
    if system.torch and system.windows and not system.has_headers:
        steps.append(headers_remedy(system))
    if version == 1:
        command = system.pip("install --force-reinstall --no-deps sageattention==1.0.6")
        steps.append(f"Install SageAttention 1, since version 2 is not published for this card: {command}")
    elif system.windows is False or (system.arch and system.arch not in _CARDS_IN_WHEELS):
        steps.append(_sage_source_remedy(system))
    else:
        steps.append(_sage_wheel_remedy(system))
    if system.windows is None:
        steps.append(f"On Linux, build it from {SAGE_SOURCE}.")
    return " ".join(steps)


def old_torch_remedy(system: System) -> str:
    """ComfyUI turns comfy-kitchen's kernels off below CUDA 13. No such torch exists for cards before Turing."""
    cuda, arch = major_minor(system.cuda), major_minor(system.arch)
    if system.maker != "NVIDIA" or not cuda or cuda >= (13,) or arch < major_minor(_TURING):
        return ""
    return (
        f"This torch is built for CUDA {system.cuda}, so ComfyUI turns off its quick kernels for quantised weights, "
        "and int8, fp8 and fp4 models run slower. Update NVIDIA's driver, and then torch to a build for CUDA 13 "
        "(cu130), as https://pytorch.org shows. SageAttention must then be installed again."
    )


def has_matching_triton(system: System, installed: str) -> bool:
    return bool(_triton_for(system)) and major_minor(installed) == major_minor(_triton_for(system))
