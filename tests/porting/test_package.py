"""A vendor's package, with more kernels than it starts with. test_guide.py installs one."""

import re
import sys

import pytest

from support import ROOT, run, run_python
from torch_mydev._tools.porting.scaffold import create

HERE = ROOT / "tests/porting/package"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a package")
    run([sys.executable, "-m", "torch_mydev", "new", "acme", "--driver-only", "--out", folder])
    return folder


@pytest.fixture(scope="module")
def acme(project, tmp_path_factory):
    """Runs Python beside the package, which has the kernels of the folder `package`."""
    folder = tmp_path_factory.mktemp("it's extended")
    create("acme", folder, driver_only=True)
    for name, target in (("kernels.cpp", "driver/more.cpp"), ("kernels.py", "kernels.py")):
        (folder / "torch_acme" / target).write_bytes((HERE / name).read_bytes())
    (folder / "torch_acme/driver/plain.c").write_text(
        "int plain(void) { int new = 0; return new; }"
    )
    usual = {"cwd": folder, "XDG_CACHE_HOME": folder / "cache", "PYTHONPATH": f"{ROOT}:{folder}"}
    return lambda *arguments, **options: run([sys.executable, *arguments], **usual | options)


def test_it_is_small_and_needs_no_header_of_torch(project):
    texts = [path.read_text() for path in project.rglob("*") if path.is_file()]
    assert sum(text.count("\n") for text in texts) < 1000
    assert not re.search(r"#include <(ATen|c10|torch)|@name@", "".join(texts))
    assert (project / ".ci/run").stat().st_mode & 0o100


def test_its_kernels_and_its_name(acme):
    acme(
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-pno:cacheprovider",
        "-c",
        "pyproject.toml",
        HERE / "on_acme.py",
    )


def test_a_wrong_kernel_is_caught_and_replayed_under_its_name(acme):
    code = "import torch_acme, torch; torch.ones(3, device='acme').sinh()"
    printed = acme("-c", code, check=False, MYDEV_COMPARE=1).stderr
    assert "acme: aten::sinh(float32[3]) differs from the CPU" in printed
    replay = re.search(r"replay it with: python (-m torch_acme replay acme-\S+)", printed)[1]
    assert "differs from the CPU" in acme(*replay.split(), check=False).stdout


def test_a_wrong_decomposition_is_caught_and_can_be_passed_over(acme):
    code = """if True:
        import torch_acme, torch
        from torch_mydev._kernels.table import decomposes
        decomposes(torch.ops.aten.tan.default)(torch.relu)
        assert torch.ones(1, device="acme").tan().item() > 1.5
    """
    printed = acme("-c", code, check=False, MYDEV_COMPARE=1).stderr
    assert "aten::tan(float32[1]) differs from the CPU" in printed
    assert acme("-c", code, MYDEV_FORCE_FALLBACK="tan").stderr == ""


def test_its_command_runs_a_program_under_the_sanitizer(acme, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch_mydev, torch; print(torch.empty(3, device='acme').relu().cpu())"
    )
    process = acme("-m", "torch_acme", "run", "--sanitize", script, check=False)
    assert (process.returncode, "acme: summary" in process.stderr) == (1, True)
    assert re.search(r"SanitizerError.*acme:0", process.stderr, re.S)


def test_importing_it_too_late_says_what_to_do(acme):
    printed = acme("-c", "import torch_mydev, torch_acme", check=False).stderr
    assert re.search('already active as "mydev".* imported before torch_mydev', printed)


def test_a_package_that_is_not_one_is_named():
    printed = run_python("import torch_mydev", check=False, MYDEV_PACKAGE=" json ").stderr
    assert 'MYDEV_PACKAGE="json" is not an installed package that calls' in printed


def test_a_kernel_that_cannot_be_is_refused_where_it_is_written():
    code = """
        import pytest
        from torch_mydev import vendor
        for op, backward, words in [
            ("aten::dott", None, 'no op "aten::dott"'),
            ("add.Tensr", None, "but has .*add.Tensor"),
            ("aten::view", None, "computes nothing"),
            ("aten::empty.memory_format", None, "computes nothing"),
            ("aten::dot", print, "has torch's derivative formula"),
            ("aten::einsum", print, "a list of tensors"),
        ]:
            with pytest.raises(ValueError, match=words):
                vendor.kernel(op, backward=backward)(print)
    """
    run_python(code)
