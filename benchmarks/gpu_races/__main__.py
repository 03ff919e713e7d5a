"""Judge the rows from machine code. With a CUDA device both sides are also timed, by code that has never run.

python -m benchmarks.gpu_races [NAME...]            # the figures, and how many rows hold
python -m benchmarks.gpu_races --other [NAME...]    # the same jobs, written in other ways
python -m benchmarks.gpu_races --verify [NAME...]   # that both sides compute the same, on the CPU, at small sizes
"""

import argparse
import os
import statistics
import sys


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the rows whose names hold one of these")
    parser.add_argument("--other", action="store_true", help="the same jobs, written in other ways")
    parser.add_argument("--verify", action="store_true", help="compare the values of the two sides")
    options = parser.parse_args()
    # Triton reads these when a kernel is decorated. Our payloads fuse too, and Triton 3.10 turns that off.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    os.environ["TRITON_INTERPRET"] = str(int(options.verify))
    from . import judging, rows

    listed = (rows.other_rows if options.other else rows.rows)(options.verify)
    chosen = [row for row in listed if any(name in row.name for name in options.names or [""])]
    if not chosen:
        parser.error(f"no row's name holds {' or '.join(options.names)}")
    verdicts = []
    for row in chosen:
        verdicts.append(verdict := (judging.verified if options.verify else judging.judged)(row))
        print(*verdict.figures, verdict, sep="\n", end="\n\n", flush=True)
    print(*verdicts, sep="\n")
    if not options.verify:
        print(
            f"Geometric mean of our floor over the peer's: {statistics.geometric_mean(v.ratio for v in verdicts):.2f}"
        )
    if times := [verdict.measured for verdict in verdicts if verdict.measured]:
        print(f"Geometric mean of our time over the peer's: {statistics.geometric_mean(times):.2f}")
    print(f"{sum(not verdict.grounds for verdict in verdicts)}/{len(verdicts)} rows hold")
    return any(verdict.grounds for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
