"""The report as data, which `--baseline` reads back."""

import json

from torch_mydev.conformance._baseline import Baseline
from torch_mydev.conformance._results import Report


def render(report: Report, baseline: Baseline) -> str:
    """One line a result, so that two reports can be compared with diff."""
    fields = report.to_json()
    results = ",\n".join(f"    {json.dumps(result)}" for result in fields.pop("results"))
    head = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in fields.items())
    return f'{{\n{head}  "results": [\n{results}\n  ]\n}}\n'
