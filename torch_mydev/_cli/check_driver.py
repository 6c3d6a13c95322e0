"""`mydev check-driver`: holds a driver to the ABI's contract."""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from pathlib import Path

from torch_mydev import _backend
from torch_mydev._backend import build, recipe, settings
from torch_mydev._cli.arguments import path, positive, words


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("check-driver", help="test a driver against the ABI's contract")
    names = ", ".join(recipe.DRIVERS)
    parser.add_argument(
        "driver",
        nargs="?",
        metavar="PATH",
        help=f"a library, or one of {names}; default: the device's",
    )
    parser.add_argument(
        "-k",
        type=words,
        action="extend",
        metavar="PATTERN",
        help="only these kernels, like add*/float32",
    )
    parser.add_argument(
        "--timeout", type=positive, default=60, metavar="S", help="a check; default: %(default)s"
    )
    parser.set_defaults(run=run, needs_device=False)


def run(arguments: argparse.Namespace) -> int:
    from torch_mydev._tools.porting.driver_check import check_driver

    try:
        library = build.library_of(_chosen(arguments.driver))
    except (ImportError, ValueError) as error:
        print(f"check-driver: {error}", file=sys.stderr)
        return 2

    counts: Counter[str] = Counter()
    for check, verdict, message in check_driver(library, arguments.timeout, arguments.k):
        print(f"{verdict:<8}{check:<29} {message}".rstrip(), flush=True)
        counts[verdict] += 1
    failures, skipped = counts["FAILED"], counts["skipped"]
    print(
        f"{failures} failed" if failures else "the driver keeps the contract",
        f"; {skipped} of its kernels were not checked" if skipped else "",
        sep="",
    )
    return 1 if failures else 0


def _chosen(given: str | None) -> str | Path:
    if given is None:
        return _backend.package.driver or settings.read().driver
    if (name := given.strip().lower()) in recipe.DRIVERS:
        return name
    if not (library := path(given).absolute()).is_file():
        raise ValueError(f"there is no file {library}")
    return library
