"""All backends, and the user's choice among them."""

from collections.abc import Sequence

from ...base.errors import InputError, unknown_name
from ..case import CASE_FIELDS, Case
from .flash import FLASH_BACKENDS
from .kitchen import KITCHEN_BACKENDS
from .record import DEFAULT_PRECISION, Backend, FailureSeen, Precision
from .sage import SAGE_BACKENDS
from .sdpa import SDPA_BACKENDS
from .user import user_backend
from .xformers import XFORMERS_BACKEND

# A dispatcher comes before the kernels that it picks from, so that those say `same_as`.
BACKENDS = {
    backend.key: backend
    for backend in (*SDPA_BACKENDS, *SAGE_BACKENDS, *KITCHEN_BACKENDS, *FLASH_BACKENDS, XFORMERS_BACKEND)
}
CLASSIC_KEYS = ("sdpa", "sa2", "sa1", "sa2_fp8", "sa3")  # the old tool's
SPARSE_KEYS = tuple(key for key, backend in BACKENDS.items() if backend.density)  # they run only if asked for
# Cells share a row with these keys.
ROW_KEYS = (*CASE_FIELDS, "skip", "baseline", "comfy_sdpa", "for_answers")


def with_user_kernels(kernel_specs: Sequence[str], precision: Precision = DEFAULT_PRECISION) -> dict[str, Backend]:
    backends = dict(BACKENDS)
    for spec in kernel_specs:
        backend = user_backend(spec, precision)
        if backend.key.lower() in (*ROW_KEYS, *(key.lower() for key in backends)):
            raise InputError(f"--kernel: the name {backend.key} is taken. Choose another, such as my_{backend.key}.")
        backends[backend.key] = backend
    return backends


def select_backends(names: Sequence[str] | None, kernel_specs: Sequence[str]) -> list[str]:
    """The keys to measure. The user's kernels are included unless `names` picks among them."""
    known = with_user_kernels(kernel_specs)
    dense = [key for key in known if key not in SPARSE_KEYS]
    if names is None:
        return dense
    sets = {"classic": CLASSIC_KEYS, "all": tuple(dense)}
    meanings = {**sets, **{key.lower(): (key,) for key in known}}
    for name in names:
        if name.lower() not in meanings:
            raise unknown_name("backend", name, [*known, *sets])
    chosen = {key for name in names for key in meanings[name.lower()]}
    if chosen <= set(BACKENDS):
        chosen |= set(known) - set(BACKENDS)
    return [key for key in known if key in chosen]


def kernel_title(key: str) -> str:
    return BACKENDS[key].title if key in BACKENDS else key


def is_selectable(key: str) -> bool:
    """Whether a user can choose it: ComfyUI has a switch for it, or it is their own."""
    return key not in BACKENDS or BACKENDS[key].switch is not None


def _kernel_that_ran(key: str, ran: str) -> str:
    """Name the backend to which a dispatcher gave a call, or else that backend itself."""
    modes = (one.key for one in BACKENDS.values() if one.mode_of == key and ran.startswith(f"{one.entry}("))
    return ran if ran in BACKENDS else next(modes, key)


def makes_modes_needless(ran: str) -> bool:
    """Attention Auto tries a dispatcher's other modes only where it fails or takes Triton, since each compiles."""
    return "triton" not in ran


def known_fault_of(key: str, ran: str, case: Case) -> FailureSeen | None:
    """A dispatcher also has the faults of the kernel that it takes."""
    faults = (BACKENDS[one].known_fault(case) for one in (key, _kernel_that_ran(key, ran)) if one in BACKENDS)
    return next(filter(None, faults), None)


def backends_behind(comfy_function: str) -> list[Backend]:
    """The backends that one of ComfyUI's attention functions may run. Its default function has none."""
    return [backend for backend in BACKENDS.values() if comfy_function and backend.comfy_function == comfy_function]
