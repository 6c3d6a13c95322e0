"""The driver to fill in keeps the contract, and trains."""

import sys

from support import ROOT, run, run_python

TRAINS = """
        import sys, torch, torch_mydev
        sys.path.append("tests")
        from support import assert_same_as_cpu
        from support.comparing import compared

        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(inplace=True))
        with torch_mydev.census() as census:
            assert_same_as_cpu(model, torch.randn(4, 8, requires_grad=True))
        assert ("aten::relu_", "native") in [(row.op, row.path) for row in census.rows]
        assert compared["relu_"] == 1
    """


def test_keeps_the_contract():
    run([sys.executable, "-m", "torch_mydev", "check-driver", "starter"])


def test_trains_as_the_cpu_does_with_its_kernels_compared():
    assert run_python(TRAINS, MYDEV_DRIVER="starter", MYDEV_COMPARE=1).stderr == ""


def test_the_released_starter_of_version_1_0_runs_unchanged(tmp_path):
    released, library = ROOT / "tests/driver/released_1_0", tmp_path / "starter.so"
    sources = released.glob("drivers/starter/*.cpp")
    run(["c++", "-std=c++20", "-shared", "-fPIC", f"-I{released}", *sources, "-o", library])
    run([sys.executable, "-m", "torch_mydev", "check-driver", library])
    code = (
        TRAINS
        + """
        from torch_mydev import _C
        assert _C.driver_version() == (1, 0)
        assert torch.ones(2, dtype=torch.complex64, device="mydev").sum().item() == 2
    """
    )
    assert run_python(code, MYDEV_DRIVER=library, MYDEV_COMPARE=1).stderr == ""
