"""The user's own kernel, from --kernel NAME=MODULE:FUNCTION."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from pathlib import Path
from typing import Any

from ...base.errors import InputError
from ..case import Case
from ..machine import Card
from .record import (
    DEFAULT_PRECISION,
    Backend,
    BoundKernel,
    CallStyle,
    Limits,
    NotInstalledError,
    Operands,
    Package,
    Precision,
    UnsupportedError,
)

_KERNEL_SPEC = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.+-]{0,39})=(.+):([^\W\d][\w.]*)")


def _import_user_module(name: str) -> Any:
    if name.endswith(".py"):
        path = Path(name).expanduser().resolve()
        if not path.is_file():
            raise NotInstalledError(f"there is no file {name}")
        sys.path.append(str(path.parent))
        loaded = sys.modules.get(path.stem)
        if loaded and getattr(loaded, "__file__", None) == str(path):
            return loaded
        spec = importlib.util.spec_from_file_location(f"user_{path.stem}" if loaded else path.stem, path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    # First, as `python -m` has it, but only for this import: the folder may shadow installed kernels.
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise NotInstalledError(f"module {name} is neither in this folder nor installed") from None
        raise
    finally:
        sys.path.remove(os.getcwd())
        sys.path.append(os.getcwd())


def _load_user_kernel(module_name: str, function_name: str, card: Card) -> Any:
    target = _import_user_module(module_name)
    for part in function_name.split("."):
        target = getattr(target, part, None)
    if not callable(target):
        raise NotInstalledError(f"{module_name} has no function {function_name}")
    return target


def _parameter_named(function: Any, names: tuple[str, ...]) -> str:
    """Only a named parameter counts: **kwargs swallows options without applying them."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        parameters = [names[0]]  # a compiled function; the output check has the last word
    name = next((name for name in names if name in parameters), None)
    if name is None:
        raise UnsupportedError(f"the function has no parameter named {' or '.join(names)}")
    return name


def _bind_user_kernel(function: Any, case: Case, style: CallStyle) -> BoundKernel:
    fixed = ((case.causal, ("is_causal", "causal")), (case.scale, ("scale", "sm_scale")))
    options = {_parameter_named(function, names): value for value, names in fixed if value}
    tensors = ((case.mask, ("attn_mask", "mask"), "mask"), (case.lengths, ("cu_seqlens",), "offsets"))
    fields = {_parameter_named(function, names): field for is_needed, names, field in tensors if is_needed}

    def attend(operands: Operands) -> Any:
        more = {name: getattr(operands, field) for name, field in fields.items()}
        return function(operands.q, operands.k, operands.v, **options, **more)

    return BoundKernel(attend)


def _parts_of(spec: str) -> tuple[str, ...]:
    match = _KERNEL_SPEC.fullmatch(spec.strip())
    if not match:
        raise InputError(
            f"--kernel {spec[:80]!r} is not NAME=MODULE:FUNCTION, with a NAME of ASCII letters, digits and _.+- "
            "Example: --kernel mine=my_kernels:attention"
        )
    return match.groups()


def kernel_fingerprint(spec: str, source: str) -> str:
    """Tells one function from another of the same name, without the folder that it is in."""
    name, module, function = _parts_of(spec)
    named = os.path.expanduser(module if module.endswith(".py") else module.replace(".", "/") + ".py")
    code = b"".join(Path(file).read_bytes() for file in (named, source) if os.path.isfile(file))
    return f"{name}={Path(module).name.removesuffix('.py')}:{function} {hashlib.sha256(code).hexdigest()[:12]}"


def user_backend(spec: str, precision: Precision = DEFAULT_PRECISION) -> Backend:
    name, module, function = _parts_of(spec)
    return Backend(
        key=name,
        title=name,
        package=Package(name),
        precision=precision,
        load=functools.partial(_load_user_kernel, module, function),
        bind=_bind_user_kernel,
        needs="any device",
        runs_on=lambda card: True,
        limits=Limits(fp32=True, max_head_dim=2**31, mask=True, packed=True, own_value_dim=True, backward=True),
        may_change_inputs=True,
        may_call_sdpa=True,
    )
