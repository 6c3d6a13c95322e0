"""Types of arguments that several commands take."""

import argparse
import os
from pathlib import Path


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2**31 - 1")
    return int(text)


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def check_writable(flag: str, file: Path) -> None:
    """Makes the file's folder, and leaves the file as it is. Raises ValueError."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        is_new = not file.exists()
        file.open("a").close()
        if is_new:
            file.resolve().unlink()
    except OSError as error:
        raise ValueError(f"can't write {flag} {file}: {error.strerror}") from None


def words(text: str) -> list[str]:
    """A list with commas or spaces between its words, in any letter case."""
    found = text.lower().replace(",", " ").split()
    if not found:
        raise argparse.ArgumentTypeError("the list is empty")
    return found
