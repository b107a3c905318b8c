"""How far an output may be from the reference. docs/accuracy.md says where the figures come from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Deviation:
    """An output's distance from the reference, or the largest distance allowed."""

    rel_l2: float  # over all sampled rows
    gain: float  # |1 - the output's projection on the reference|: rounding leaves it near 0, a wrong scale does not
    part_rel_l2: float  # the worst of each head and of the last rows
    part_gain: float
    row_rel_l2: float  # the worst single row
    needle_rel_l2: float  # the worst needle's row; one that lost its key is near 1


ACCURACY_LIMITS = {
    "exact": Deviation(rel_l2=0.02, gain=0.01, part_rel_l2=0.03, part_gain=0.02, row_rel_l2=0.10, needle_rel_l2=0.10),
    "8-bit": Deviation(rel_l2=0.10, gain=0.03, part_rel_l2=0.15, part_gain=0.06, row_rel_l2=0.45, needle_rel_l2=0.20),
    "4-bit": Deviation(rel_l2=0.28, gain=0.04, part_rel_l2=0.35, part_gain=0.10, row_rel_l2=0.85, needle_rel_l2=0.35),
}
# Rounding weighs more where few keys decide a row, in gradients, and in outputs too small to average it out.
LIMIT_SLACK = {"peaked": 2.0, "captured": 2.0, "gradient": 2.0, "tiny": 1.5}
LOW_ACCURACY_REL_L2 = 0.10

_FAULTS = {
    "rel_l2": "relative error",
    "gain": "scale error",
    "part_rel_l2": "relative error of {part}",
    "part_gain": "scale error of {gain_part}",
    "row_rel_l2": "relative error of {row}",
    "needle_rel_l2": "relative error of {needle}",
}


def exceeded_limit(found: Deviation, precision: str, slack: float) -> str | None:
    """The text leaves its place open, to be filled by `format`."""
    for name, what in _FAULTS.items():
        # A needle's answer is one value whatever the other inputs are.
        limit = getattr(ACCURACY_LIMITS[precision], name) * (1.0 if name == "needle_rel_l2" else slack)
        if not (value := getattr(found, name)) <= limit:
            return f"{what} is {value:.3g}, above the limit of {limit:.3g}"
    return None
