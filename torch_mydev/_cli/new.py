"""`mydev new`: a backend project of one's own."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from torch_mydev._cli.arguments import path


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("new", help="write a backend project for a device of your own")
    parser.add_argument("name", type=str.strip, help='the device, as in torch.device("NAME")')
    parser.add_argument("--out", type=path, metavar="DIR", help="default: torch_NAME")
    parser.add_argument(
        "--driver-only",
        action="store_true",
        help="a small package on top of this one, and no copy of it",
    )
    parser.set_defaults(run=run, needs_device=False)


def run(arguments: argparse.Namespace) -> int:
    from torch_mydev._tools.porting import scaffold

    out = arguments.out or Path(f"torch_{arguments.name}")
    try:
        scaffold.create(arguments.name, out, arguments.driver_only)
    except (ValueError, OSError) as error:
        print(f"mydev new: {error}", file=sys.stderr)
        return 2
    steps, guide = ["make demo"], "docs/forking.md"
    if arguments.driver_only:
        steps = [
            "python -m pip install --editable '.[test]'",
            f"python -m torch_{arguments.name} demo",
        ]
        guide = "torch-mydev's docs/porting.md"
    print("Wrote the project. Next:\n", f"cd {shlex.quote(str(out))}", *steps, sep="\n    ")
    print(f"\n{guide} goes on from there.")
    return 0
