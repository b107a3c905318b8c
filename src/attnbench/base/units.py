"""Sizes in bytes, and numbers as people read them."""

MIB = 2**20
GIB = 2**30


def figure(value: float | None, unit: str = "") -> str:
    """Write three significant digits, and never an exponent."""
    if value is None:
        return "-"
    decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2 if abs(value) >= 0.9995 else 3
    return f"{value:.{decimals + (0 < abs(value) < 0.1)}f}{unit}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def percent(share: float) -> str:
    return f"{abs(share):.0%}" if abs(share) >= 0.005 else "under 1%"


def count_text(count: int, thing: str) -> str:
    return f"{count} {thing}" + ("" if count == 1 else "s")


def memory_text(mib: float) -> str:
    return f"{mib / 1024:.1f} GiB" if mib >= 100 else f"{mib:.0f} MiB"
