"""The machine that a remedy is for: this one, or the one that a log comes from."""

import re
import sys
from dataclasses import dataclass

from ..catalogue.kernels.record import Version
from ..catalogue.machine import Environment

_CAPABILITIES = {
    r"GTX (?:9|10)\d\d": "6.1",
    r"GTX 16\d\d|RTX 20[678]0": "7.5",
    r"RTX 30[5-9]0": "8.6",
    r"RTX 40[5-9]0": "8.9",
    r"RTX 50[5-9]0|Blackwell": "12.0",
}
_MAKERS = {
    "NVIDIA": r"NVIDIA|\+cu\d",
    "AMD": r"AMD|Radeon|rocm",
    "Intel": r"xpu|Intel",
    "Apple": r"\bmps\b",
}


def major_minor(text: str) -> Version:
    """Return an empty tuple if the text does not begin with a version."""
    match = re.match(r"([0-9]{1,3})\.([0-9]{1,3})", text)
    return (int(match[1]), int(match[2])) if match else ()


def _last(pattern: str, text: str) -> str:
    return str((re.findall(pattern, text) or [""])[-1])


@dataclass(frozen=True)
class System:
    """An empty field is not known."""

    python: str = ""
    torch: str = ""
    cuda: str = ""
    arch: str = ""  # NVIDIA's compute capability
    windows: bool | None = None
    maker: str = ""  # the GPU's maker
    python_command: str = "python"
    has_headers: bool = False  # known to have Python.h

    @staticmethod
    def from_env(env: Environment) -> "System":
        """Before a worker has answered, `env` is empty, and this process stands in for it."""
        return System(
            env.python or ".".join(map(str, sys.version_info[:2])),
            env.torch,
            env.cuda_rt.replace("n/a", ""),
            ".".join(map(str, env.card.capability)) if env.compute_cap.startswith("sm_") else "",
            env.is_windows if env.platform else sys.platform == "win32",
            {"cuda": "NVIDIA", "hip": "AMD"}.get(env.device, env.unmeasured_gpu),
        )

    @staticmethod
    def from_log(log: str) -> "System":
        """A pasted log may come from another machine, so only its own lines count."""
        torch = _last(r"orch [Vv]ersion:\*{0,2} (\d[\w.+]{0,40})", log)
        torch = torch or _last(r"\ntorch(?: +|==)(\d[\w.+]{0,40})", log)  # pip lists it so
        cuda = re.search(r"\+cu(\d+)(\d)", torch)
        device = _last(r"Device: ((?:cuda|xpu|mps)[^\n]{0,100})", log)
        windows: bool | None = None
        if re.search(r":\\\w|:\\\\\w", log) or any(mark in log for mark in ("DLL load", "[MSC v", "Platform: Windows")):
            windows = True
        elif any(mark in log for mark in ("[GCC ", "Platform: Linux", 'File "/', ".so:")):
            windows = False
        return System(
            _last(r"Python [Vv]ersion:\*{0,2} (\d\.\d+)", log),
            torch,
            f"{cuda[1]}.{cuda[2]}" if cuda else "",
            next((arch for names, arch in _CAPABILITIES.items() if re.search(names, device)), ""),
            windows,
            next((maker for text in (device, torch) for maker, mark in _MAKERS.items() if re.search(mark, text)), ""),
            ".\\python_embeded\\python.exe -s" if "python_embeded" in log else "python",
        )

    @property
    def is_measured(self) -> bool:
        return self.maker not in ("Intel", "Apple")

    @property
    def python_minor(self) -> str:
        return ".".join(self.python.split(".")[:2])

    @property
    def wheel(self) -> str:
        torch = f"torch {self.torch}" if self.torch else "your torch version"
        cuda = f"CUDA {self.cuda} (cu{self.cuda.replace('.', '')})" if self.cuda else "your torch's CUDA version"
        if self.maker not in ("NVIDIA", ""):
            cuda = f"your {self.maker} GPU"
        minor = self.python_minor
        python = f"Python {minor} (cp{minor.replace('.', '')})" if minor else "your Python version"
        return f"a wheel built for {torch}, {cuda} and {python}"

    def pip(self, arguments: str) -> str:
        """Backticks mark a command in a remedy."""
        return f"`{self.python_command} -m pip {arguments}`"
