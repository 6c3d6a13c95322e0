import json
import sys

import pytest
import torch
import torch.nn.functional as F

import torch_mydev
from support import run
from torch_mydev._porting.census import Census, Row


def test_counts_calls_bytes_and_dtypes_by_path(backward_thread):
    x = torch.ones(10, 4, device="mydev", requires_grad=True)
    target, half = torch.zeros(10, dtype=torch.long, device="mydev"), x.detach().half()
    with torch_mydev.census() as census:
        for tensor in (x.detach(), half, half):
            tensor.T.cos()
        F.cross_entropy(x, target).backward()
        half.cpu()
    x.cos()
    rows = {(row.op, row.path): (row.calls, row.bytes, row.dtypes) for row in census.rows}
    assert rows["aten::cos", "bridged"] == (3, 2 * 40 * (4 + 2 + 2), ["float16", "float32"])
    assert rows["aten::cross_entropy_loss", "native"][::2] == (2, ["float32"])
    assert rows["Memcpy DtoH", "copy"] == (1, 80, [])
    assert [row.path for row in census.rows] == ["bridged", "native", "native", "copy"]


def test_queued_work_is_timed_and_ranked():
    x = torch.empty(4, device="mydev")
    torch.mydev._sleep(1000)
    with torch_mydev.census() as census:
        x.zero_()
        torch.mydev._sleep(200_000_000)
    assert [row.op for row in census.rows] == ["sleep", "aten::zero_"]
    assert census.rows[0].seconds >= 0.1


def test_an_error_in_the_block_leaves_the_rows_and_stops_the_count():
    with pytest.raises(KeyError), torch_mydev.census() as census:
        torch.empty(2, device="mydev").zero_()
        raise KeyError
    assert "aten::zero_  native" in str(census)
    with torch_mydev.census() as nothing:
        pass
    assert str(nothing) == "nothing ran on the device"


def test_columns_line_up_whatever_the_paths():
    rows = [Row("op", path, 1, 0.5, 8, []) for path in ("bridged", "compiled", "collective")]
    lines = str(Census(rows)).splitlines()[1:-1]
    assert len({line.index("50") for line in lines}) == 1


def test_command_passes_arguments_output_and_status_on(tmp_path):
    (tmp_path / "helper.py").write_text("import torch\nx = torch.ones(2, device='mydev')")
    script = "import sys, helper\nhelper.x.sin()\nprint(__name__, sys.argv[1:])\nsys.exit(3)"
    (tmp_path / "my job.py").write_bytes(b"\xef\xbb\xbf" + script.replace("\n", "\r\n").encode())
    command = [sys.executable, "-m", "torch_mydev", "census", "--json", tmp_path / "out.json"]
    process = run([*command, tmp_path / "my job.py", "--json", "x"], check=False)
    assert (process.returncode, process.stdout) == (3, "__main__ ['--json', 'x']\n")
    assert "aten::sin" in process.stderr.splitlines()[1]
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["version"], report["rows"][0]["op"]) == (1, "aten::sin")
