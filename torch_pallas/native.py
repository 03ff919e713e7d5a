"""The C++ warm path, where it was built. Each of its parts has a Python twin that behaves the same."""

import importlib
import os
from typing import Any

try:
    NATIVE: Any = (
        None
        if os.environ.get("TORCH_PALLAS_NATIVE") == "0"
        else importlib.import_module("torch_pallas._native")
    )
except ImportError:
    NATIVE = None
