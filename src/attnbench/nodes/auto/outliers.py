"""Finding the layers in which an 8-bit kernel errs far more than in the model's others."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from ...catalogue.limits import ACCURACY_LIMITS
from ...measure.judge import Fault

# In MiniMax H3, layers with errors of 4 to 5% are reported to spoil clips, and a third of that not to.
_HARMLESS_ERROR = 0.03
_FAR_MORE = 2.5
_FEWEST_LAYERS = 3


def usual_errors(layers: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Give the median of each group of rows that enough layers have."""
    names = dict.fromkeys(name for errors in layers for name in errors)
    by_name = {name: [errors[name] for errors in layers if name in errors] for name in names}
    return {name: statistics.median(errors) for name, errors in by_name.items() if len(errors) >= _FEWEST_LAYERS}


def outlier_fault(errors: Mapping[str, float], usual: Mapping[str, float]) -> Fault | None:
    """A group over a whole layer's limit goes too, so that later generations stay well clear of its own limit."""
    limit = ACCURACY_LIMITS["8-bit"].rel_l2
    for name in sorted(errors, key=errors.__getitem__, reverse=True):
        if errors[name] > max(_HARMLESS_ERROR, _FAR_MORE * usual.get(name, limit)):
            return Fault("stands_out", errors[name], usual.get(name, limit), name)
        if errors[name] > limit:
            return Fault("row_rel_l2", errors[name], limit, name)
    return None
