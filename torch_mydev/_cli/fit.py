"""`mydev fit`: a dry run of a script, which tells whether it fits on a GPU."""

from __future__ import annotations

import argparse
import json
import os
import sys

from torch_mydev._backend import settings
from torch_mydev._backend.gpus import Gpu
from torch_mydev._cli import program
from torch_mydev._cli.arguments import path, positive
from torch_mydev._cli.outputs import Output
from torch_mydev._tools.checking.figures import FIT_FOLDER, FIT_STEPS
from torch_mydev._tools.fit import ranks, report


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "fit", usage=program.USAGE, help="tell whether a script fits in a GPU's memory"
    )
    add = parser.add_argument
    add("--steps", type=positive, metavar="N", help="end after this many optimizer steps")
    add("--world-size", type=positive, metavar="N", help="run as the first of this many ranks")
    add("--html", type=path, metavar="F", help="also write a page with memory over time")
    add("--json", type=path, metavar="F", help="also write the report as data")
    program.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    page = arguments.html and Output("--html", arguments.html, report.is_page)
    data = arguments.json and Output("--json", arguments.json, report.is_report)
    try:
        command, gpu = _prepare(arguments)
        if page and data and page.is_at(data.path):
            raise ValueError("--html and --json name the same file")
        for output in filter(None, (page, data)):
            output.check()
        status, processes = program.run(command, FIT_FOLDER)
        if status:
            print(f"mydev fit: no answer, since the program failed ({status})", file=sys.stderr)
            return status
        words = [word for word in command[1:] if word != "--"]
        answer = report.of(processes, gpu, arguments.world_size or 1, words)
        print(report.as_text(answer), file=sys.stderr)
        if data:
            data.write(json.dumps(answer) + "\n")
        if page:
            page.write(report.as_page(answer))
    except ValueError as error:
        print(f"mydev fit: {error}", file=sys.stderr)
        return 2
    return 1 if not answer["fits"] else 2 if answer["ending"]["reason"] == "unsettled" else 0


def _prepare(arguments: argparse.Namespace) -> tuple[list[str], Gpu]:
    if arguments.world_size:
        os.environ.update(ranks.environment(arguments.world_size))
    # With a second card, libraries would spread the program over both.
    devices = os.environ["LOCAL_WORLD_SIZE"] if arguments.world_size else "1"
    os.environ.setdefault("MYDEV_DEVICE_COUNT", devices)
    os.environ[FIT_STEPS] = str(arguments.steps or 0)
    command, given = program.prepare(arguments), settings.read()
    if given.gpu is None or given.gpu.kind != "cuda":
        raise ValueError("give a CUDA card with --gpu; `mydev gpus` lists them")
    if given.sanitizer or given.compare:
        raise ValueError("a dry run has no values to check; unset MYDEV_SANITIZE and MYDEV_COMPARE")
    return command, given.gpu
