"""The backend under test, and the Python that gives a process that backend."""

import keyword
from dataclasses import dataclass

from torch_mydev.conformance._results import Case


@dataclass(frozen=True)
class Target:
    device: str | None  # None is the accelerator that torch has once the module is imported.
    module: str | None

    def __post_init__(self) -> None:
        parts = self.module.split(".") if self.module is not None else []
        if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
            raise ValueError(f'--module "{self.module}" is not a name that Python can import')

    def preamble(self) -> str:
        """The module comes first, and so takes the PrivateUse1 slot. The runner then leaves it."""
        lines = ["import os", "", 'os.environ.update(MYDEV_AUTOLOAD="0", MYDEV_ACTIVATE="1")']
        lines += ["import torch"] + ([f"import {self.module}"] if self.module else [])
        return "\n".join([*lines, "", 'os.environ["MYDEV_ACTIVATE"] = "0"', ""])

    def plain_script(self, body: str) -> str:
        """It needs torch and the backend, and nothing else."""
        return "import torch\n" + (f"import {self.module}\n" if self.module else "") + body

    def script_with_runner(self, case: Case, sample: int | None) -> str:
        """For a failure that is not in the result of some calls, such as a stream's."""
        chosen = "" if sample is None else f", sample={sample}"
        return (
            f"{self.preamble()}from torch_mydev.conformance import reproduce\n\n"
            f"reproduce({str(case)!r}, {self.device!r}{chosen})\n"
        )
