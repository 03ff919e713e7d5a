"""Print every measured table of the manual. With --write, put them and the plot in their pages."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import fresh  # noqa: F401 (sets the offline environment before torch is imported)

# isort: split
import backward
import backward_on_tpu
import calls
import cpu
import cpu_other
import estimates
import first_call
import gpu_floors
import gpu_floors_other
import memory
import plot
import races
import tuning
from timing import markdown

DOCS = Path(__file__).parent.parent / "docs"
SECTIONS = {
    "calls": calls,
    "first_call": first_call,
    "cpu": cpu,
    "cpu_other": cpu_other,
    "gpu_floors": gpu_floors,
    "gpu_floors_other": gpu_floors_other,
    "backward": backward,
    "backward_on_tpu": backward_on_tpu,
    "memory": memory,
    "estimates": estimates,
    "races": races,
    "tuning": tuning,
}


def machine():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = []
    for name in ("torch", "jax", "libtpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return f"{os.cpu_count()} cores of {found[1] if found else platform.machine()}; {', '.join(versions)}."


def write(name, text):
    """Put the text between the section's markers, in whichever page has them."""
    pattern = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    for page in DOCS.glob("*.md"):
        new, count = re.subn(
            pattern, lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text(), count=1
        )
        if count:
            page.write_text(new)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section called {', '.join(unknown)}")
    print(machine())
    print(
        "Each ratio is ours over theirs, within this run. The two sides take turns, and each keeps its best time."
    )
    for name in options.sections or SECTIONS:
        rows = SECTIONS[name].measure()
        print(f"\n## {name}\n\n{SECTIONS[name].__doc__}\n\n{markdown(rows)}", flush=True)
        if options.write:
            write("machine", machine())
            write(name, markdown(rows))
            if name == "cpu":
                plot.save(rows, DOCS / "performance.svg")


if __name__ == "__main__":
    main()
