"""Time attention kernels at real models' shapes, and check their output."""

from .identity import VERSION as __version__
from .results.naming import result_file_name
from .results.reader import load_results

__all__ = ["__version__", "load_results", "result_file_name"]
