"""Products. conftest.py has the driver offer its kernel on every processor."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support import ROOT, SUMMED_IN_FLOAT32, assert_matches, launches, run_python, to_device

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@pytest.fixture(autouse=True)
def _two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def integers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape).float()


BLOCKED = [(257, 300, 1131), (813, 515, 59), (33, 530, 263), (125, 32, 1100), (9, 1, 17)]
THIN = [(1, 4500, 3), (1, 70, 1100), (5, 2100, 45), (8, 19, 530), (700, 33, 2), (1, 1, 1)]


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize("shape", BLOCKED + THIN)
def test_edges_blocks_and_layouts(shape, dtype):
    rows, depth, columns = shape
    a, b = integers(rows, depth), integers(depth, columns)
    for layouts in itertools.product(LAYOUTS.values(), repeat=2):
        moved = [layout(x.to("mydev", dtype)) for layout, x in zip(layouts, (a, b), strict=True)]
        with launches() as names:
            product = torch.mm(*moved)
        assert names == ["matmul"]
        assert torch.equal(product.cpu(), (a @ b).to(dtype))
    for addend in (integers(columns), integers(rows, 1), integers(columns, rows).T):
        actual = torch.addmm(addend.to("mydev", dtype), *moved, beta=-2, alpha=0.5)
        assert torch.equal(actual.cpu(), (a @ b / 2 - 2 * addend).to(dtype))


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
def test_a_matrix_and_a_vector(dtype):
    a, b, addend = integers(70, 300), integers(300), integers(70)
    for layout in LAYOUTS.values():
        moved = [x.to("mydev", dtype) for x in (addend, a, b)]
        moved[1] = layout(moved[1])
        with launches() as names:
            results = moved[1] @ moved[2], torch.addmv(*moved, beta=2)
        assert names == ["matmul"] * 2
        assert_matches(results, ((a @ b).to(dtype), (a @ b + 2 * addend).to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("batch", [3, 40])
def test_batches_on_any_threads(batch):
    a, b = integers(batch, 50, 70), integers(70, 90).expand(batch, 70, 90)
    for threads in (1, 2, 3, 6):
        torch.set_num_threads(threads)
        assert_matches(a.mydev() @ to_device(b), a @ b, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [2, 20])
def test_what_lies_beside_an_operand_does_not_show(rows):
    for turn in (torch.Tensor.contiguous, LAYOUTS["columns"]):
        a, b = (turn(torch.full((40, 40), torch.nan)) for _ in "ab")
        a[1 : 1 + rows, 1:20], b[1:20, 1:22] = integers(rows, 19), integers(19, 21)
        a, b = a[1 : 1 + rows, 1:20], b[1:20, 1:22]
        assert_matches(to_device(a) @ to_device(b), a @ b, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 4, 8, 20])
def test_an_infinity_at_the_end_of_the_depth_stays_one(rows):
    a, b = torch.ones(rows, 13), torch.ones(13, 20)
    a[:, -1] = torch.inf
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        assert_matches(first(a.mydev()) @ second(b.mydev()), a @ b)


def test_out_may_have_any_layout_or_size_or_be_the_addend():
    a, b, addend = integers(64, 300), integers(300, 600), integers(64, 600)
    moved = a.to("mydev"), b.to("mydev")
    for out in (*(layout(addend.to("mydev")) for layout in LAYOUTS.values()), moved[0].new()):
        assert torch.mm(*moved, out=out) is out
        assert_matches(out, a @ b, rtol=0, atol=0)
        torch.addmm(addend.to("mydev"), *moved, out=out)
        torch.addmm(out, *moved, out=out)
        assert_matches(out, addend + 2 * a @ b, rtol=0, atol=0)
        torch.bmm(*(x[None] for x in moved), out=out[None])
        torch.baddbmm(out[None].clone(), *(x[None] for x in moved), alpha=2, out=out[None])
        assert_matches(out, 3 * a @ b, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="dtype"):
        torch.mm(*moved, out=out.double())


def test_out_takes_the_kernel_also_as_another_view_of_the_addend():
    a, b = integers(64, 300), integers(300, 600)
    moved, out = (a.to("mydev"), b.to("mydev")), torch.empty(64, 600, device="mydev")
    batches = [x[None] for x in moved]
    with launches() as names:
        torch.mm(*moved, out=out)
        torch.bmm(*batches, out=out[None])
        torch.addmm(out.detach(), *moved, out=out)
        torch.baddbmm(out[None], *batches, out=out[None])
    assert_matches(out, 3 * a @ b, rtol=0, atol=0)
    assert names.count("matmul") == 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place(layout):
    a, b, start = integers(67, 300), integers(300, 613), integers(67, 613)
    moved, total = (a.to("mydev"), b.to("mydev")), LAYOUTS[layout](start.to("mydev"))
    with launches() as names:
        assert total.addmm_(*moved, beta=2) is total
        total[None].baddbmm_(*(x[None] for x in moved), alpha=-3)
    assert_matches(total, 2 * start - 2 * a @ b, rtol=0, atol=0)
    assert names.count("matmul") == (2 if layout != "gaps" else 0)
    assert_matches(total.fill_(torch.nan).addmm_(*moved, beta=0), a @ b, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="Bad in-place call"):
        total[:1].addmm_(*moved)


def test_batches_and_a_beta_of_0():
    a, b = integers(2, 256, 256), integers(2, 256, 512)
    nan = torch.tensor(torch.nan, device="mydev")
    assert_matches(torch.baddbmm(nan, a.to("mydev"), b.to("mydev"), beta=0), a @ b, rtol=0, atol=0)


def test_it_rounds_about_as_the_cpu_does_and_alike_on_any_threads():
    a, b = torch.randn(256, 2000), torch.randn(2000, 600)
    exact, moved = a.double() @ b.double(), (a.to("mydev"), b.to("mydev"))
    with launches() as names:
        result = torch.mm(*moved).cpu()
    assert (result - exact).norm() <= 1.5 * (a @ b - exact).norm()
    assert "matmul" in names
    torch.set_num_threads(1)
    assert torch.equal(torch.mm(*moved).cpu(), result)


def test_the_profiler_charges_the_kernel_to_its_op():
    x = integers(256, 256).mydev()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]) as profiler:
        x @ x
    rows = {row.key: row for row in profiler.key_averages()}
    launch = rows["mydev::matmul"]
    assert launch.count == 1
    assert launch.device_time_total > 0
    assert rows["aten::mm"].device_time_total == pytest.approx(launch.device_time_total)


@pytest.mark.parametrize("setting", ["torch", "auto"])
def test_what_the_driver_leaves_to_torch_is_widened(setting):
    code = """
        import torch
        from support import assert_matches, launches

        a, b = torch.randint(-8, 9, (5, 3000)).half(), torch.randint(-8, 9, (3000, 5)).half()
        x, y, exact = a.mydev(), b.mydev(), (a.float() @ b.float()).half()
        out = x.new_empty(0)
        with launches() as names:
            assert torch.mm(x, y, out=out) is out
            found = [out, x @ y, torch.bmm(x[None], y[None])[0], out.clone().addmm_(x, y, beta=0)]
            found.append(torch.conv1d(y.T.reshape(5, 1000, 3), x.view(5, 1000, 3))[..., 0].T)
        assert_matches(found, [exact] * 5, rtol=0, atol=0)
        assert not {"matmul", "convolution"} & set(names)
    """
    run_python(code, cwd=ROOT / "tests", MYDEV_HOST_MATMUL=setting)


def test_the_setting_turns_the_kernel_off_or_is_named():
    code = "import torch_mydev._C as C; print('aten::mm' in C.native_ops())"
    assert run_python(code, MYDEV_HOST_MATMUL=" Torch\r").stdout == "False\n"
    assert 'MATMUL="mkl" is not' in run_python(code, check=False, MYDEV_HOST_MATMUL="mkl").stderr
