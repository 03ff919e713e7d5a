"""Results, on standard output."""

import json
import os
import sys
from typing import Any

from torch_pallas.progress import is_terminal


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def verdict(text: str, ok: bool) -> str:
    is_coloured = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    return f"\x1b[{32 if ok else 31}m{text}\x1b[0m" if is_coloured else text
