"""Which cells are not worth trying. Each try of a kernel that crashes can cost a new worker, or the whole timeout."""

import dataclasses
import re

from ..backends.registry import BACKENDS
from ..measure.growth import KERNEL_TILE
from ..measure.memory import kind_of_call
from ..measure.messages import Outcome
from ..results.cells import FailedCell
from ..workloads.case import Case

_MOST_LIKE_FAILURES = 3
_MUCH_SMALLER = 4  # in work: a fault of long calls may spare it


def _runs_the_same_code(case: Case, other: Case) -> bool:
    kinds = {(*kind_of_call(one), one.seq % KERNEL_TILE == 0, one.key_len % KERNEL_TILE == 0) for one in (case, other)}
    return len(kinds) == 1


def _way_of(cell: FailedCell) -> tuple[str, str]:
    return cell.status, re.sub(r"0x\w+|\d+", "", cell.error)


class Setbacks:
    def __init__(self) -> None:
        self.hopeless: dict[str, FailedCell] = {}  # at any shape
        self._has_returned: set[str] = set()
        self._failures: dict[str, list[tuple[Case, FailedCell]]] = {}

    def note(self, key: str, case: Case, outcome: Outcome) -> None:
        if not isinstance(outcome, FailedCell) or outcome.status == "wrong":
            self._has_returned.add(key)
        elif key in BACKENDS and outcome.cause == "no_code_for_card":
            self.hopeless[key] = outcome
        elif outcome.status in ("crashed", "timeout"):
            self._failures.setdefault(key, []).append((case, outcome))

    def is_in_doubt(self, key: str) -> bool:
        """Whether its next cell may decide that later ones are not tried."""
        return key not in self._has_returned and key not in self.hopeless

    def cell_instead(self, key: str, case: Case) -> FailedCell | None:
        if not self.is_in_doubt(key):
            return self.hopeless.get(key)
        failures = self._failures.get(key, [])
        for failed, cell in failures:
            alike = [one for one, other in failures if _way_of(other) == _way_of(cell)]
            fails_any_kind = len(set(map(kind_of_call, alike))) > 1
            is_covered = (
                fails_any_kind or _runs_the_same_code(case, failed)
            ) and case.flops * _MUCH_SMALLER > failed.flops
            if len(alike) >= _MOST_LIKE_FAILURES and is_covered:
                error = f"not run, since it never worked, and failed in this way on earlier rows: {cell.error}"
                return dataclasses.replace(cell, error=error)
        return None
