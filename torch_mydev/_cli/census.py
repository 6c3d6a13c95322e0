"""`mydev census`: runs a script, and lists the ops that it ran on the device."""

from __future__ import annotations

import argparse
import json
import runpy
import sys

import torch_mydev
from torch_mydev._cli.arguments import check_writable, path


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "census", help="list the ops that a script runs, bridged ones first"
    )
    parser.add_argument("--json", type=path, metavar="F", help="also write the table as data")
    parser.add_argument("script", type=path, metavar="SCRIPT")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGS")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        if not arguments.script.is_file():
            raise ValueError(f"there is no file {arguments.script}")
        if arguments.json:
            check_writable("--json", arguments.json)
    except ValueError as error:
        print(f"mydev census: {error}", file=sys.stderr)
        return 2

    report = arguments.json and arguments.json.absolute()  # The script may change the folder.
    sys.argv = [str(arguments.script), *arguments.rest]
    sys.path.insert(0, str(arguments.script.resolve().parent))
    # However the script ends, the process then ends that way too.
    try:
        with torch_mydev.census() as census:
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        sys.stdout.flush()
        print(census, file=sys.stderr)
        if report:
            report.write_text(json.dumps(census.to_json(), indent=2) + "\n", encoding="utf-8")
    return 0
