"""Cases, verdicts, and the report that holds them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

SUITES = ("ops", "overloads", "modules", "optim", "models", "runtime")
FAILURES = ("wrong", "unsupported", "error", "crash", "timeout")
UNGRADED = ("declared", "skipped")
VERDICTS = ("pass", *FAILURES, *UNGRADED)
ANY_DTYPE = "any"  # For cases that choose their own dtypes.

FORMAT = "torch-mydev conformance"
VERSION = 2  # Version 1 lacks the verdict "declared", two suites, shards and `unreached`.
READABLE_VERSIONS = (1, VERSION)


class Case(NamedTuple):
    suite: str
    name: str
    dtype: str

    def __str__(self) -> str:
        return "/".join(self)

    @property
    def entry(self) -> tuple[str, str]:
        """Without its variant. The cases of one share work, such as the search for its axes."""
        return self.suite, self.name.partition("@")[0]

    @property
    def is_huge(self) -> bool:
        return self.name.endswith("@huge")

    @classmethod
    def parse(cls, text: str) -> "Case":
        parts = [part.strip() for part in text.split("/")]
        if len(parts) != 3 or parts[0] not in SUITES:
            raise ValueError(f'"{text}" is not a case; write it like ops/add/float32')
        return cls(*parts)


@dataclass(frozen=True)
class Result:
    case: Case
    verdict: str
    compared: int = 0  # How many outcomes of the device were held against an expected one.
    seconds: float = 0
    # A case stops at its first failure. These say where that was.
    check: str | None = None
    sample: int | None = None
    arguments: str | None = None
    message: str | None = None
    script: str | None = None

    @property
    def failed(self) -> bool:
        return self.verdict in FAILURES

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"case": str(self.case), "seconds": round(self.seconds, 3)}
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        others = {name: value for name, value in fields.items() if name != "case"}
        return cls(Case.parse(fields["case"]), **others)


class Shard(NamedTuple):
    number: int  # From 1.
    of: int
    digest: str  # Of the cases of all the shards.


@dataclass(frozen=True)
class Report:
    device: str
    module: str | None
    torch: str
    quick: bool
    seconds: float
    results: list[Result]
    shard: Shard | None = None

    @property
    def overloads(self) -> list[Result]:
        return [result for result in self.results if result.case.suite == "overloads"]

    @property
    def unreached(self) -> list[str]:
        """The overloads that were not called on the device."""
        return [f"aten::{r.case.name}" for r in self.overloads if r.verdict in UNGRADED]

    def to_json(self) -> dict[str, Any]:
        optional: dict[str, Any] = {"shard": self.shard._asdict()} if self.shard else {}
        if self.overloads:
            optional["unreached"] = self.unreached
        return {
            "format": FORMAT,
            "version": VERSION,
            "device": self.device,
            "module": self.module,
            "torch": self.torch,
            "quick": self.quick,
            "seconds": round(self.seconds, 1),
            "counts": count(self.results),
            **optional,
            "results": [result.to_json() for result in self.results],
        }


def count(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(result.verdict for result in results)
    return {verdict: counts[verdict] for verdict in VERDICTS}


def rate(results: Iterable[Result]) -> str:
    """The passes among the cases that were graded. It rounds down, so 100.00% means all."""
    counts = count(results)
    judged = sum(counts.values()) - sum(counts[verdict] for verdict in UNGRADED)
    return f"{counts['pass'] * 10000 // judged / 100:.2f}%" if judged else "-"
