import os
import sys

if os.environ.get("SAGE3_CONFLICTS") and "sageattention" in sys.modules:
    raise ImportError("generic_type: type is already registered!")

from .api import sageattn3_blackwell

__all__ = ["sageattn3_blackwell"]
