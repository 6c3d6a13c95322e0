"""`mydev conformance`: grades a backend against the CPU."""

from __future__ import annotations

import argparse
import importlib.util
import signal
import sys
from pathlib import Path

import torch

from torch_mydev._activation import NAME
from torch_mydev._build import usable_cores
from torch_mydev._cli.arguments import check_writable, path, positive, words
from torch_mydev.conformance._baseline import Baseline, read_baseline
from torch_mydev.conformance._judging.describing import dtype_name
from torch_mydev.conformance._reports import html, json_report, junit, terminal
from torch_mydev.conformance._results import SUITES
from torch_mydev.conformance._running.pool import Settings, WorkerError
from torch_mydev.conformance._running.target import Target

_FAILED, _COULD_NOT_RUN, _INTERRUPTED = 1, 2, 130
_NEEDS = ("expecttest", "numpy", "tqdm")
_REPORTS = {"json": json_report.render, "html": html.render, "junit": junit.render}  # By flag.
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_MOST_DEFAULT_JOBS = 8  # Each worker takes about half a gigabyte.


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "conformance",
        help="grade a backend against the CPU",
        epilog="The exit status is 1 on failures, or with --baseline on new ones, and 2 if nothing "
        "could be graded. After Ctrl-C, the same command resumes.",
    )
    add = parser.add_argument
    add("--device", type=_device, help=f"default: {NAME}, or the one that --module registers")
    add("--module", type=str.strip, help="the package that registers the device")
    add("--suite", type=_suites, action="extend", help=f"some of {','.join(SUITES)}")
    add("--dtype", type=_dtypes, action="extend", help="such as float32,bfloat16; default: all")
    add("-k", type=words, action="extend", metavar="PATTERN", help="part of a name, or a glob")
    add("--quick", action="store_true", help="five samples and two dtypes an entry")
    jobs = min(usable_cores(), _MOST_DEFAULT_JOBS)
    add("--jobs", type=positive, default=jobs, metavar="N", help="workers; default: %(default)s")
    add("--timeout", type=positive, default=120, metavar="S", help="a step; default: %(default)s")
    add("--fresh", action="store_true", help="do not resume an interrupted run")
    add("--json", type=path, metavar="F", help="write the report as data")
    add("--html", type=path, metavar="F", help="write the report as one page")
    add("--junit", type=path, metavar="F", help="write the report as JUnit XML")
    add("--baseline", type=path, metavar="F", help="a JSON report whose failures are known")
    parser.set_defaults(run=run, needs_device=False)


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _grade(arguments)
    except (ValueError, WorkerError, OSError) as error:
        print(f"conformance: {error}", file=sys.stderr)
        return _COULD_NOT_RUN
    except KeyboardInterrupt:
        print("conformance: interrupted; the same command resumes", file=sys.stderr)
        return _INTERRUPTED


def _grade(arguments: argparse.Namespace) -> int:
    if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
        raise ValueError(f"it needs more packages: pip install {' '.join(missing)}")
    from torch_mydev.conformance._running.sweep import Selection, sweep

    baseline = read_baseline(arguments.baseline) if arguments.baseline else Baseline()
    outputs = {flag: file for flag in _REPORTS if (file := getattr(arguments, flag))}
    _prepare(outputs, arguments.baseline)
    suites = [suite for suite in SUITES if suite in (arguments.suite or SUITES)]
    selection = Selection(suites, arguments.dtype, arguments.k or [])
    settings = Settings(arguments.quick, arguments.jobs, arguments.timeout)

    with sweep(_target(arguments), selection, settings, arguments.fresh) as report:
        for flag, file in outputs.items():
            file.write_text(_REPORTS[flag](report, baseline), encoding="utf-8")
    encoding = sys.stdout.encoding
    print(terminal.render(report, baseline).encode(encoding, "backslashreplace").decode(encoding))
    if all(result.verdict == "skipped" for result in report.results):
        raise ValueError(f"every case was skipped; for the first, {report.results[0].message}")
    return _FAILED if any(map(baseline.is_new_failure, report.results)) else 0


def _target(arguments: argparse.Namespace) -> Target:
    is_ours = (arguments.device or NAME).partition(":")[0] == NAME
    return Target(arguments.device, arguments.module or ("torch_mydev" if is_ours else None))


def _prepare(outputs: dict[str, Path], baseline: Path | None) -> None:
    """A sweep takes long, so a path that can't be written is refused before it."""
    if len({file.resolve() for file in outputs.values()}) < len(outputs):
        raise ValueError("two reports can't go to the same file")
    for flag, file in outputs.items():
        if flag != "json" and baseline is not None and file.resolve() == baseline.resolve():
            raise ValueError(f"--{flag} would overwrite the baseline {baseline}")
        check_writable(f"--{flag}", file)


def _device(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the device has no name")
    return text.strip().lower()


def _suites(text: str) -> list[str]:
    names = words(text)
    for name in names:
        if name not in SUITES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SUITES)}")
    return names


def _dtypes(text: str) -> list[str]:
    names = []
    for name in words(text):
        dtype = vars(torch).get(_SHORT_DTYPES.get(name, name.removeprefix("torch.")))
        if not isinstance(dtype, torch.dtype):
            raise argparse.ArgumentTypeError(f"{name!r} is not a dtype, as float32 is")
        names.append(dtype_name(dtype))
    return names
