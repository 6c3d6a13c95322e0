"""How many planted bugs each mode of `mydev conformance` finds.

Each bug is planted alone. It is found if a case of its own op, among those that the mode runs,
fails with it and passes without it. A whole run can only find more.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

TARGETS = {"quick": 0.80, "full": 0.95}


def bugs_of(module: str) -> dict[str, Any]:
    sys.path.append(str(Path(__file__).parents[1] / "tests/conformance/backends"))
    bugs: dict[str, Any] = importlib.import_module(module).BUGS
    return bugs


def first_failure(bug: Any, *, quick: bool, huge: bool) -> str | None:
    from torch_mydev.conformance import _suites
    from torch_mydev.conformance._judging.run import Run

    def fails(case: Any, planted: contextlib.AbstractContextManager[Any]) -> bool:
        try:
            with planted:
                _suites.check(case, Run("mydev", quick=quick))
        except Exception as error:
            return not isinstance(error, SkipTest)
        return False

    for suite in ("ops", "modules"):
        for case in _suites.cases_of(suite, None, quick=quick, huge=huge):
            is_its_own = case.entry[1].removesuffix(".dense") in bug.entries
            if (
                is_its_own
                and fails(case, bug.planted())
                and not fails(case, contextlib.nullcontext())
            ):
                return str(case)
    return None


def hunt(task: tuple[str, str, bool]) -> tuple[str, str | None, str | None]:
    module, name, huge = task
    torch.set_num_threads(1)
    bug = bugs_of(module)[name]
    quick = first_failure(bug, quick=True, huge=False)
    # The samples of a quick run are among those of the full one.
    return name, quick, quick or first_failure(bug, quick=False, huge=huge and bug.needs_huge)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", default="planted", help="where the bugs are")
    parser.add_argument("--huge", action="store_true", help="let the full run have --huge")
    parser.add_argument("names", nargs="*", help="default: all")
    arguments = parser.parse_args()
    names = arguments.names or list(bugs_of(arguments.module))
    found = dict.fromkeys(TARGETS, 0)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        tasks = [(arguments.module, name, arguments.huge) for name in names]
        for name, quick, full in pool.map(hunt, tasks):
            found["quick"] += quick is not None
            found["full"] += full is not None
            print(f"{'quick' if quick else 'full' if full else 'MISSED':<7}{name:<45}{full or ''}")
    for mode, target in TARGETS.items():
        share = found[mode] / len(names)
        print(f"{mode}: {found[mode]} of {len(names)} ({share:.1%}); the target is {target:.0%}")
    sys.exit(any(found[mode] < target * len(names) for mode, target in TARGETS.items()))


if __name__ == "__main__":
    main()
