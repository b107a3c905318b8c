"""One ComfyUI, and where its versions differ. docs/comfyui.md lists the changes."""

import re
from dataclasses import dataclass
from typing import Literal

from ..kernels.record import CallStyle, Version

OLDEST_KNOWN = (0, 19)
NEWEST_KNOWN = (0, 33)
FLASH_FIRST_SINCE = (0, 30)
_SAGE_REWORKED_IN = (0, 28)

Origin = Literal["found", "given", "assumed", "file"]
Edition = Literal["portable", "desktop", "old desktop", "manual", "unknown"]


def parse_version(text: object) -> Version:
    """Return an empty tuple if the text is no version."""
    match = re.fullmatch(r"v?([0-9]{1,3}(?:\.[0-9]{1,3}){1,2})", str(text).strip(), re.IGNORECASE)
    return tuple(map(int, match[1].split("."))) if match else ()


def version_text(version: Version) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class ComfyUI:
    version: Version = ()  # empty where it is not known
    origin: Origin = "assumed"
    flash_first: bool = True  # flash leads its order of SDPA's kernels
    windows: bool = False
    edition: Edition = "unknown"

    @property
    def release(self) -> Version:
        """The release whose behaviour holds."""
        return self.version[:2] or (NEWEST_KNOWN if self.flash_first else OLDEST_KNOWN)

    @property
    def rule(self) -> str:
        """A result's `method.comfyui`."""
        return "newer" if self.flash_first else "v0.19"

    @property
    def sdpa_order(self) -> tuple[str, ...]:
        """The order is empty where it leaves the choice to PyTorch."""
        if self.flash_first:
            return ("flash", "cudnn", "efficient", "math")
        return ("cudnn", "flash", "efficient", "math") if self.windows else ()

    @property
    def call_style(self) -> CallStyle:
        is_reworked = self.release >= _SAGE_REWORKED_IN
        return CallStyle(sage_smooths_keys=not is_reworked, sage_gets_repeated_keys=is_reworked)

    @property
    def sage_checks_masks(self) -> bool:
        return self.release >= _SAGE_REWORKED_IN

    @property
    def checkpoints_may_choose(self) -> bool:
        """Whether a checkpoint can name a kernel for its layers, which a flag then does not change."""
        return self.release > NEWEST_KNOWN if self.version else self.flash_first

    def facts(self) -> dict[str, str | None]:
        return {"rule": self.rule, "version": version_text(self.version) or None, "origin": self.origin}

    def reserved_mib(self, card_mib: float) -> int:
        """What it keeps free on the card."""
        if not self.windows:
            return 400
        return 700 if card_mib > 15 * 1024 else 600
