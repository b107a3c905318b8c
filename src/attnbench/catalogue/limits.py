"""How far an output may be from the reference. docs/accuracy.md says where the figures come from."""

from typing import NamedTuple


class Deviation(NamedTuple):
    """An output's distance from the reference, or the largest distance allowed."""

    rel_l2: float = 0.0  # over all sampled rows
    gain: float = 0.0  # |1 - the output's projection on the reference|, which shows a wrong scale
    part_rel_l2: float = 0.0  # the worst of each head and of the last rows
    part_gain: float = 0.0
    row_rel_l2: float = 0.0  # the worst single row
    needle_rel_l2: float = 0.0  # the worst needle's row; one that lost its key is near 1


ACCURACY_LIMITS = {
    "exact": Deviation(rel_l2=0.02, gain=0.01, part_rel_l2=0.03, part_gain=0.02, row_rel_l2=0.10, needle_rel_l2=0.10),
    "8-bit": Deviation(rel_l2=0.10, gain=0.03, part_rel_l2=0.15, part_gain=0.06, row_rel_l2=0.45, needle_rel_l2=0.20),
    "4-bit": Deviation(rel_l2=0.28, gain=0.04, part_rel_l2=0.35, part_gain=0.10, row_rel_l2=0.85, needle_rel_l2=0.35),
}
# Rounding weighs more where few keys decide a row, in gradients, and in outputs too small to average it out.
LIMIT_SLACK = {"peaked": 2.0, "captured": 2.0, "gradient": 2.0, "tiny": 1.5}
TINY_FLOPS = 4e9  # on any card, launching such a call takes about as long as running it
LOW_ACCURACY_REL_L2 = 0.10
