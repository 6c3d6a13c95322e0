"""From the user's choice of cases to a report."""

import contextlib
import fnmatch
import itertools
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from tqdm import tqdm

from torch_mydev.conformance import _shards
from torch_mydev.conformance._results import Case, Report
from torch_mydev.conformance._running.journal import Journal
from torch_mydev.conformance._running.pool import Pool, Settings
from torch_mydev.conformance._running.target import Target


@dataclass(frozen=True)
class Selection:
    suites: list[str]
    dtypes: list[str] | None
    patterns: list[str]
    huge: bool = False
    shard: tuple[int, int] | None = None  # Its number, from 1, and how many there are.

    def among(self, listed: list[Case]) -> list[Case]:
        """Raises ValueError for a choice that selects nothing, since it is likely a slip."""
        for dtype in self.dtypes or []:
            if not any(case.dtype == dtype for case in listed):
                raise ValueError(f"no case of these suites has the dtype {dtype}")
        for pattern in self.patterns:
            if not any(_matches(case, pattern) for case in listed):
                raise ValueError(f"no case matches -k {pattern}, with this --suite and --dtype")
        patterns = self.patterns or [""]
        return [case for case in listed if any(_matches(case, p) for p in patterns)]


def _matches(case: Case, pattern: str) -> bool:
    """A pattern is part of a name, or a glob of all of it. With a slash, it is of the case."""
    subject = (str(case) if "/" in pattern else case.name).lower()
    return pattern in subject or fnmatch.fnmatchcase(subject, pattern)


@contextlib.contextmanager
def sweep(
    target: Target, selection: Selection, settings: Settings, fresh: bool
) -> Iterator[Report]:
    """Until the block has ended well, the results are kept for the same command to resume from."""
    start = time.monotonic()
    with contextlib.closing(Pool(target, settings)) as pool:
        _say("starting the backend")
        listed, variables = pool.list_cases(selection.suites, selection.dtypes, selection.huge)
        cases, shard = selection.among(listed), None
        if selection.shard:
            cases, shard = _shards.split(cases, *selection.shard)
        journal = _open_journal(
            (target, selection, settings.quick, settings.timeout), variables, fresh
        )
        results = dict(journal.results) if journal else {}
        if results:
            _say(f"resuming after {len(results)} of {len(cases)} cases; --fresh starts over")

        failures = sum(result.failed for result in results.values())
        pause = 0.2 if sys.stderr.isatty() else 30
        with tqdm(total=len(cases), initial=len(results), unit="case", mininterval=pause) as bar:
            left = [case for case in cases if case not in results]
            usual = pool.run((case for case in left if not case.is_huge), settings.jobs)
            huge = pool.run((case for case in left if case.is_huge), jobs=1)  # For their memory.
            for result in itertools.chain(usual, huge):
                results[result.case] = result
                if journal:
                    journal.add(result, pool.loaded_files)
                    pool.loaded_files.clear()
                failures += result.failed
                bar.set_postfix_str(f"{failures} failed, {result.case}", refresh=False)
                bar.update()

    yield Report(
        device=str(pool.target.device),
        module=target.module,
        torch=str(torch.__version__),
        quick=settings.quick,
        seconds=time.monotonic() - start,
        results=[results[case] for case in cases],
        shard=shard,
    )
    if journal:
        journal.delete()


def _open_journal(command: object, variables: str, fresh: bool) -> Journal | None:
    try:
        journal = Journal(command, variables, fresh=fresh)
    except OSError as error:
        is_locked = isinstance(error, BlockingIOError)
        _say(f"this run can't be resumed: {'the same one is running' if is_locked else error}")
        return None
    if journal.is_outdated:
        _say("the backend has changed since this run was interrupted, so it starts over")
    return journal


def _say(message: str) -> None:
    print(f"conformance: {message}", file=sys.stderr, flush=True)
