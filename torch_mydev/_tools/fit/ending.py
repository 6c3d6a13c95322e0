"""How a dry run ends before its program does."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from torch_mydev._tools.checking import sites

Reason = Literal["program", "settled", "steps", "unsettled", "save"]

end_process: Callable[[], NoReturn]
_reason: Reason = "program"
_details: dict[str, Any] = {}


def end(reason: Reason, **details: Any) -> NoReturn:
    global _reason
    if _details:  # An exit handler of the program's would save.
        os._exit(0)
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
    file, line = sites.most_telling(lines)
    _reason = reason
    _details.update(details, file=file, line=line)
    end_process()


def describe(steps: Sequence[object]) -> dict[str, Any]:
    return {"reason": _reason, "steps": len(steps), **_details}
