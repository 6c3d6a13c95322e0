"""`mydev conformance`: grades a backend against the CPU."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import re
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from torch_mydev import _backend
from torch_mydev._backend import limits
from torch_mydev._cli.arguments import path, positive, words
from torch_mydev._cli.outputs import Output
from torch_mydev.conformance import _shards
from torch_mydev.conformance._baseline import Baseline, read_baseline
from torch_mydev.conformance._judging.describing import dtype_name
from torch_mydev.conformance._reports import html, json_report, junit, terminal
from torch_mydev.conformance._results import SUITES, Report
from torch_mydev.conformance._running.pool import Settings, WorkerError
from torch_mydev.conformance._running.target import Target

_FAILED, _COULD_NOT_RUN, _INTERRUPTED = 1, 2, 130
_NEEDS = ("expecttest", "numpy", "tqdm")
_REPORTS = {"--json": json_report, "--html": html, "--junit": junit}
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_MOST_DEFAULT_JOBS, _BYTES_PER_WORKER = 8, 2 << 30


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "conformance",
        help="grade a backend against the CPU",
        epilog="The exit status is 1 on failures, or with --baseline on new ones, and 2 if nothing "
        "could be graded. After Ctrl-C, the same command resumes.",
    )
    add = parser.add_argument
    add(
        "--device",
        type=_device,
        help=f"default: {_backend.package.name}, or the one that --module registers",
    )
    add("--module", type=str.strip, help="the package that registers the device")
    add("--suite", type=_suites, action="extend", help=f"some of {','.join(SUITES)}")
    add("--dtype", type=_dtypes, action="extend", help="such as float32,bfloat16; default: all")
    add("-k", type=words, action="extend", metavar="PATTERN", help="part of a name, or a glob")
    add("--quick", action="store_true", help="a few samples and dtypes of each entry")
    add("--huge", action="store_true", help="also offsets past 2^31, in at most 9 GiB")
    add("--shard", type=_shard, metavar="I/N", help="one of N parts, which `merge` joins")
    jobs = min(limits.jobs(_BYTES_PER_WORKER), _MOST_DEFAULT_JOBS)
    add("--jobs", type=positive, default=jobs, metavar="N", help="workers; default: %(default)s")
    add("--timeout", type=positive, default=120, metavar="S", help="a step; default: %(default)s")
    add("--fresh", action="store_true", help="do not resume an interrupted run")
    _add_report_options(parser)
    parser.set_defaults(run=run, needs_device=False, make_report=_grade)

    merge = parser.add_subparsers(metavar="merge").add_parser(
        "merge", help="join the JSON reports of all shards of a run"
    )
    merge.add_argument("shards", type=path, nargs="+", metavar="REPORT")
    # An option that is given before the word `merge` counts too.
    _add_report_options(merge, default=argparse.SUPPRESS)
    merge.set_defaults(make_report=_merge)


def _add_report_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add = functools.partial(parser.add_argument, type=path, metavar="F", default=default)
    add("--json", help="write the report as data")
    add("--html", help="write the report as one page")
    add("--junit", help="write the report as JUnit XML")
    add("--baseline", help="a JSON report whose failures are known")


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _report(arguments)
    except (ValueError, WorkerError, OSError) as error:
        print(f"conformance: {error}", file=sys.stderr)
        return _COULD_NOT_RUN
    except KeyboardInterrupt:
        print("conformance: interrupted; the same command resumes", file=sys.stderr)
        return _INTERRUPTED


def _grade(arguments: argparse.Namespace) -> AbstractContextManager[Report]:
    if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
        raise ValueError(f"it needs more packages: pip install {' '.join(missing)}")
    from torch_mydev.conformance._running.sweep import Selection, sweep

    usual = [suite for suite in SUITES if not (arguments.quick and suite == "overloads")]
    suites = [suite for suite in SUITES if suite in (arguments.suite or usual)]
    selection = Selection(
        suites, arguments.dtype, arguments.k or [], arguments.huge, arguments.shard
    )
    settings = Settings(arguments.quick, arguments.jobs, arguments.timeout)
    return sweep(_target(arguments), selection, settings, arguments.fresh)


def _merge(arguments: argparse.Namespace) -> AbstractContextManager[Report]:
    return nullcontext(_shards.merge(arguments.shards))


def _report(arguments: argparse.Namespace) -> int:
    baseline = read_baseline(arguments.baseline) if arguments.baseline else Baseline()
    outputs = _outputs(arguments)
    with arguments.make_report(arguments) as report:
        # The other shards may have graded something, and can't be joined without this one.
        is_graded = report.shard or any(result.verdict != "skipped" for result in report.results)
        for output in outputs if is_graded else []:
            output.write(_render(output, report, baseline, arguments.baseline))
    encoding = sys.stdout.encoding
    print(terminal.render(report, baseline).encode(encoding, "backslashreplace").decode(encoding))
    if not is_graded:
        raise ValueError(f"every case was skipped; for the first, {report.results[0].message}")
    return _FAILED if any(map(baseline.is_new_failure, report.results)) else 0


def _target(arguments: argparse.Namespace) -> Target:
    package = _backend.package
    is_ours = (arguments.device or package.name).partition(":")[0] == package.name
    return Target(arguments.device, arguments.module or (package.module if is_ours else None))


def _outputs(arguments: argparse.Namespace) -> list[Output]:
    """A sweep takes long, so a path that can't be written is refused before it."""
    outputs = [
        Output(flag, file, form.is_report)
        for flag, form in _REPORTS.items()
        if (file := getattr(arguments, flag.removeprefix("--")))
    ]
    for one, other in itertools.combinations(outputs, 2):
        if one.is_at(other.path):
            raise ValueError(f"{one.flag} and {other.flag} can't go to the same file, {one.path}")
    for output in outputs:
        output.check()
        _to_update(output, arguments.baseline)  # It may be of no use, or of a later version.
    return outputs


def _to_update(output: Output, baseline_path: Path | None) -> Baseline | None:
    """The file that is there, if it is a list of known failures and not just the last report."""
    if output.flag != "--json" or not output.has_contents():
        return None
    old = read_baseline(output.path)
    is_baseline = baseline_path is not None and output.is_at(baseline_path)
    return old if is_baseline or old.is_written_by_hand else None


def _render(output: Output, report: Report, baseline: Baseline, baseline_path: Path | None) -> str:
    if old := _to_update(output, baseline_path):
        return json_report.render_update(report, old)
    text: str = _REPORTS[output.flag].render(report, baseline)
    return text


def _device(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the device has no name")
    return text.strip().lower()


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard; those of four are 1/4 to 4/4")
    return int(found[1]), int(found[2])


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
