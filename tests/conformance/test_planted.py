"""Each planted bug shows on its own input, and only while it is planted."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support import ROOT, run_python

BACKENDS = ROOT / "tests/conformance/backends"

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sys, "path", [str(BACKENDS), *sys.path])
    patch.delenv("PLANTED", raising=False)
    import planted

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}


def assert_same(actual, expected):
    """The tolerance follows the largest value, for some results are tiny throughout."""
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        largest = wanted.double().nan_to_num(0, 0, 0).abs().max().item()
        bound = TOLERANCES.get(wanted.dtype, 0) * largest
        found, wanted = (t.cpu().double() if bound else t.cpu() for t in (found, wanted))
        torch.testing.assert_close(found, wanted, rtol=0, atol=bound, equal_nan=True)


@pytest.mark.parametrize("name", [name for name, bug in planted.BUGS.items() if not bug.needs_huge])
def test_a_bug_shows_only_while_planted(name):
    bug = planted.BUGS[name]
    expected = bug.shows("cpu")
    with bug.planted(), pytest.raises((AssertionError, RuntimeError)):
        assert_same(bug.shows("mydev"), expected)
    assert_same(bug.shows("mydev"), expected)


def test_each_bug_has_a_report_of_its_own():
    assert len({bug.report for bug in planted.BUGS.values()}) == len(planted.BUGS)


def test_the_environment_plants_bugs_for_good():
    code = """
        import planted
        for name in "abs_through_float32", "max_skips_nan", "argmax_takes_last_tie":
            shows = planted.BUGS[name].shows
            print(str(shows("mydev").cpu()) == str(shows("cpu")))
    """
    path, names = f"{BACKENDS}:{ROOT}", "abs_through_float32,max_skips_nan"
    printed = run_python(code, PYTHONPATH=path, PLANTED=names).stdout
    assert printed.split() == ["False", "False", "True"]


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"PLANTED names no bug in \['typo'\]"):
        planted.planting.plant_for_good("max_skips_nan,typo")
