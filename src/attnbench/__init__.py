"""Time attention kernels at real models' shapes, and check their output."""

from .base.identity import VERSION as __version__
from .results.reader import load_results
from .results.store import result_file_name

__all__ = ["__version__", "load_results", "result_file_name"]
