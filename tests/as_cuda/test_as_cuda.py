from pathlib import Path

from support import run_tests
from support.ranks import LOOPBACK


def test_a_suite_that_was_written_for_cuda():
    suite = Path(__file__).with_name("written_for_cuda.py")
    printed = run_tests(suite, "--mydev-as-cuda", "--mydev-sanitize", **LOOPBACK).stdout
    assert "passed" in printed and "skipped" not in printed
