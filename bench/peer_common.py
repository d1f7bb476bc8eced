"""What the peers' scripts share: their options, and the method of timing."""

import argparse
import os
import statistics
from collections.abc import Callable

Scale = Callable[[int], int]


def scale_by(factor: str) -> Scale:
    return lambda size: max(1, int(size * float(factor) + 0.5))


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-scale", dest="batch", type=scale_by, default="1")
    parser.add_argument("--width-scale", dest="width", type=scale_by, default="1")
    return parser


def time_windows(seconds_for: Callable[[int], float]) -> dict[str, object]:
    """Warm up, then time seven windows of about 0.2 s and at least three steps."""
    seconds_for(3)
    count = max(3, int(0.2 / (seconds_for(3) / 3)))
    windows = []
    for _ in range(7):
        if os.getenv("TYCHO_BENCH_TURNS"):
            print("waiting", flush=True)
            input()
        windows.append(seconds_for(count) / count * 1e6)
    return {
        "us": round(statistics.median(windows), 3),
        "min_us": round(min(windows), 3),
        "max_us": round(max(windows), 3),
    }
