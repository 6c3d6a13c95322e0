"""One run of one case."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from unittest import SkipTest

import torch

from torch_mydev.conformance._judging.describing import dtype_name

T = TypeVar("T")

# A quick run spreads a few samples over an entry's first, since the very first are often empty.
_QUICK_SAMPLES = 5
_QUICK_RANGE = 60

_UNSUPPORTED = re.compile(
    r"not implemented (for|on)|not (currently )?(supported|implemented) (for|on|by)"
    r"|(does not|doesn't) support|Could not run '|unsupported (device|dtype)",
    re.IGNORECASE,
)


class Wrong(AssertionError):
    """The device did something else than it should."""


class Declared(SkipTest):
    """Nothing could be compared without a dtype that the device declares it lacks."""


def means_unsupported(error: BaseException) -> bool:
    if isinstance(error, AssertionError):
        return False
    return isinstance(error, NotImplementedError) or bool(_UNSUPPORTED.search(str(error)))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}"


class Run:
    """The device, the place that the case has reached, and how much it has compared."""

    def __init__(
        self,
        device: str | torch.device,
        *,
        quick: bool = False,
        only_sample: int | None = None,
        on_step: Callable[["Run"], None] | None = None,
    ) -> None:
        self.device = _with_index(torch.device(device))
        self.compared = 0
        self.check = "setup"
        self.sample: int | None = None
        self.description = ""
        self.why_nothing_compared = "it has no samples"
        self.lacking: frozenset[torch.dtype] = frozenset()  # See Note [Declared dtypes].
        self.missed: set[torch.dtype] = set()  # Those of them for which something was left out.
        self._quick = quick
        self._only_sample = only_sample
        self._on_step = on_step

    def step(self, check: str) -> None:
        """Says what comes next, so that a failure, also a crash or a hang, can be placed."""
        self.check = check
        if self._on_step is not None:
            self._on_step(self)

    def samples(self, samples: Iterable[T], describe: Callable[[T], str]) -> Iterator[T]:
        """Yields those that this run takes."""
        numbered = list(enumerate(itertools.islice(samples, _QUICK_RANGE if self._quick else None)))
        if self._only_sample is not None:
            if not 0 <= self._only_sample < len(numbered):
                raise ValueError(f"there is no sample {self._only_sample} among {len(numbered)}")
            numbered = [numbered[self._only_sample]]
        elif self._quick and len(numbered) > _QUICK_SAMPLES:
            last = len(numbered) - 1
            numbered = [numbered[i * last // (_QUICK_SAMPLES - 1)] for i in range(_QUICK_SAMPLES)]
        for self.sample, sample in numbered:
            self.description = describe(sample)
            yield sample

    def cpu_refused(self, error: BaseException) -> None:
        self.why_nothing_compared = f"the CPU can't run it ({first_line(error)})"

    def leaves_out(self, *needed: torch.dtype) -> bool:
        """Whether the device lacks any of these dtypes. If so, the result will name them."""
        missed = self.lacking.intersection(needed)
        self.missed |= missed
        return bool(missed)

    def require(self, *needed: torch.dtype) -> None:
        if self.leaves_out(*needed):
            raise Declared(self.why_left_out)

    @property
    def why_left_out(self) -> str:
        return f"{self.device} lacks {', '.join(sorted(map(dtype_name, self.missed)))}"

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def expect(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise Wrong(otherwise)
        self.compared += 1

    @contextlib.contextmanager
    def expect_error(self, what: str, kind: type[Exception], pattern: str = "") -> Iterator[None]:
        """The block must raise, at once or by the next synchronisation."""
        try:
            yield
            with contextlib.suppress(NotImplementedError):
                self.synchronize()
        except Exception as error:
            matches = isinstance(error, kind) and re.search(pattern, str(error)) is not None
            # Refusing every call of an op is not the error that was asked for.
            if means_unsupported(error) and not (matches and pattern):
                raise
            expected = kind.__name__ + (f" matching {pattern!r}" if pattern else "")
            self.expect(matches, f"{what} must raise {expected}, but raised {first_line(error)}")
        else:
            raise Wrong(f"{what} must raise {kind.__name__}, but raised nothing")

    def finish(self) -> None:
        if self.compared == 0:
            raise (
                Declared(self.why_left_out) if self.missed else SkipTest(self.why_nothing_compared)
            )


def _with_index(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device(device.type, device.index or 0)
