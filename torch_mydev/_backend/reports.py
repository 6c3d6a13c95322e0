"""What every kind of report has in common. `kind` is the value of a report's "format" field."""

import json
from pathlib import Path
from typing import Any


def is_json_of(kind: str, contents: bytes) -> bool:
    try:
        report = json.loads(contents)
    except (ValueError, RecursionError):
        return False
    return isinstance(report, dict) and report.get("format") == kind


def is_page_of(kind: str, contents: bytes) -> bool:
    return contents.startswith(b"<!doctype html>") and f'"format":"{kind}"'.encode() in contents


def fill_page(template: Path, data: dict[str, Any]) -> str:
    # With no "<" left, no text of the user's can end the script element or open a comment.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return template.read_text("utf-8").replace("REPORT_DATA", text)
