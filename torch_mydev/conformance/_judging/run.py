"""One run of one case."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import SkipTest

import torch

from torch_mydev.conformance._judging.describing import dtype_name
from torch_mydev.conformance._judging.values import Fault

T = TypeVar("T")

# A quick run spreads a few samples over an entry's first, since the very first are often empty.
_QUICK_SAMPLES, _QUICK_SLOW_SAMPLES = (5, 60), (3, 12)

_UNSUPPORTED = re.compile(
    r"not implemented (for|on)|not (currently )?(supported|implemented) (for|on|by)"
    r"|(does not|doesn't) support|Could not run '|unsupported (device|dtype)",
    re.IGNORECASE,
)


class Wrong(AssertionError):
    """The device did something else than it should."""

    def __init__(self, message: str, fault: Fault | None = None) -> None:
        super().__init__(message)
        self.fault = fault  # If it is in the values.


class Declared(SkipTest):
    """Nothing could be compared without a dtype that the device declares it lacks."""


def means_unsupported(error: BaseException) -> bool:
    if isinstance(error, AssertionError):
        return False
    return isinstance(error, NotImplementedError) or bool(_UNSUPPORTED.search(str(error)))


def verdict_of(error: BaseException) -> str:
    if isinstance(error, Wrong):
        return "wrong"
    return "unsupported" if means_unsupported(error) else "error"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}"


@dataclass(frozen=True)
class Subject:
    """A sample as a tree, and how to judge another tree like it, so that it can be shrunk."""

    tree: Any
    check: Callable[[Any], object]
    describe: Callable[[Any], str]
    # On the CPU. It raises if the tree is no valid input.
    call: Callable[[Any], object]
    # Whether the values of one of its tensors may be replaced by any others.
    is_free: Callable[[torch.Tensor], bool] = torch.Tensor.is_floating_point
    plainer_check: Callable[[Any], object] | None = None  # To use if it fails there too.


class Run:
    """The device, the place that the case has reached, and how much it has compared."""

    def __init__(
        self,
        device: str | torch.device,
        *,
        quick: bool = False,
        only_sample: int | None = None,
        on_step: Callable[["Run"], object] | None = None,
    ) -> None:
        self.device = _with_index(torch.device(device))
        self.compared = 0
        self.check = "setup"
        self.sample: int | None = None
        self.description = ""
        self.preface = ""  # Of a failure's message.
        self.why_nothing_compared = "it has no samples"
        self.lacking: frozenset[torch.dtype] = frozenset()  # See Note [Declared dtypes].
        self.missed: set[torch.dtype] = set()  # Those of them for which something was left out.
        # What is being judged: the sample, the trial that was made of it, and the trial's outcome.
        self.subject: Subject | None = None
        self.trial: Callable[[Any], Iterator[tuple[str, Any]]] | None = None
        self.outcome = ""
        self.trials = 0  # How many of this sample's have begun.
        self.quick = quick
        self._only_sample = only_sample
        self.on_step = on_step

    def step(self, check: str) -> None:
        """Says what comes next, so that a failure, also a crash or a hang, can be placed."""
        self.check = check
        if self.on_step is not None:
            self.on_step(self)

    def samples(
        self, samples: Iterable[T], describe: Callable[[T], str], *, are_slow: bool = False
    ) -> Iterator[T]:
        """Yields those that this run takes."""
        count, among = _QUICK_SLOW_SAMPLES if are_slow else _QUICK_SAMPLES
        numbered = list(enumerate(itertools.islice(samples, among if self.quick else None)))
        if self._only_sample is not None:
            if not 0 <= self._only_sample < len(numbered):
                raise ValueError(f"there is no sample {self._only_sample} among {len(numbered)}")
            numbered = [numbered[self._only_sample]]
        elif self.quick and len(numbered) > count:
            numbered = [numbered[i * (len(numbered) - 1) // (count - 1)] for i in range(count)]
        for number, sample in numbered:
            self._turn_to(number, describe(sample))
            yield sample

    def derived(
        self, makers: Iterable[Callable[[], T]], describe: Callable[[T], str]
    ) -> Iterator[T]:
        """Yields all of them, each made only in its turn. A quick run is given the first few."""
        count = 0
        self.step("cpu")
        for count, make in enumerate(makers, 1):
            if self._only_sample in (None, count - 1):
                self._turn_to(count - 1, "")
                self.step("cpu")
                sample = make()
                self._turn_to(count - 1, describe(sample))
                yield sample
                if self._only_sample is not None:
                    return
                self._turn_to(count, "")  # The search for the next one calls the CPU.
                self.step("cpu")
        if self._only_sample is not None:
            raise ValueError(f"there is no sample {self._only_sample} among {count}")

    @property
    def is_random(self) -> bool:
        return self.outcome in ("seeding", "distribution")

    def judge(self, subject: Subject) -> object:
        self.subject = subject
        return subject.check(subject.tree)

    def _turn_to(self, sample: int, description: str) -> None:
        self.sample, self.description = sample, description
        self.subject, self.trial, self.trials = None, None, 0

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
