"""An earlier report, whose failures are known ones."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_mydev.conformance._results import FORMAT, READABLE_VERSIONS, VERDICTS, Case, Result


@dataclass(frozen=True)
class Baseline:
    failures: dict[Case, Result] = field(default_factory=dict)
    # The file as it was read, with all that a person has written into it.
    fields: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def entries(self) -> dict[Case, dict[str, Any]]:
        return {Case.parse(entry["case"]): entry for entry in self.fields.get("results", [])}

    @functools.cached_property
    def is_written_by_hand(self) -> bool:
        return any("compared" not in entry for entry in self.entries.values())

    def knows(self, result: Result) -> bool:
        """Whether the case failed before, and in the same way."""
        known = self.failures.get(result.case)
        return (
            known is not None
            and known.verdict == result.verdict
            and known.check in (None, result.check)
        )

    def has_never_seen(self, result: Result) -> bool:
        """A list that is written by hand names only failures, and so can't tell."""
        return (
            bool(self.entries) and not self.is_written_by_hand and result.case not in self.entries
        )

    def is_new_failure(self, result: Result) -> bool:
        return result.failed and not self.knows(result)

    def is_fixed(self, result: Result) -> bool:
        return result.verdict == "pass" and result.case in self.failures


def read_baseline(path: Path, role: str = "baseline") -> Baseline:
    """Raises ValueError, naming the file and the cause."""
    try:
        # From bytes, json finds the encoding itself, and skips a BOM.
        fields = json.loads(path.read_bytes())
        results = _results_in(fields)
    except OSError as error:
        raise ValueError(f"can't read the {role} {path}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"the {role} {path} is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"the {role} {path} can't be used: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the {role} {path} can't be used: {error}") from None
    return Baseline({result.case: result for result in results if result.failed}, fields)


def verdict_of(entry: dict[str, Any]) -> str:
    return str(entry.get("verdict")).strip().lower()


def _results_in(report: Any) -> list[Result]:
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"; make one with --json')
    if report.get("version") not in READABLE_VERSIONS:
        raise ValueError(
            f"its version is {report.get('version')!r}, and this release reads versions "
            + " and ".join(map(str, READABLE_VERSIONS))
        )
    if not isinstance(report.get("results"), list):
        raise ValueError('it has no list of "results"')
    return [_result(number, fields) for number, fields in enumerate(report["results"], 1)]


def _result(number: int, fields: Any) -> Result:
    if not isinstance(fields, dict) or not isinstance(fields.get("case"), str):
        raise ValueError(f'result {number} has no "case"')
    verdict = verdict_of(fields)
    if verdict not in VERDICTS:
        raise ValueError(
            f"the verdict of {fields['case']} is {fields.get('verdict')!r}, "
            f"which is not one of {', '.join(VERDICTS)}"
        )
    check = str(fields.get("check") or "").strip().lower() or None
    return Result(Case.parse(fields["case"]), verdict, check=check)
