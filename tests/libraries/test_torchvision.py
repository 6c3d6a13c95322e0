"""torchvision's own ops, which reach their CPU kernels over the bridge: `make test-torchvision`."""

import importlib

import pytest
import torch

from support import assert_matches, assert_same_as_cpu

pytestmark = pytest.mark.slow

POOLS = ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"]


@pytest.fixture
def ops():
    importlib.import_module("torch_mydev.libraries.torchvision")
    return importlib.import_module("torchvision.ops")


def random_boxes(count):
    corners = torch.rand(count, 2) * 8
    return torch.cat([corners, corners + 4 + torch.rand(count, 2) * 4], dim=1)


def call_and_inputs(ops, name):
    """The op as a function of tensors. Those that take a gradient require one."""
    features = torch.randn(2, 8, 16, 16, requires_grad=True)
    if name in POOLS:
        regions = torch.cat([torch.randint(2, (6, 1)), random_boxes(6)], dim=1)
        return lambda *inputs: getattr(ops, name)(*inputs, output_size=2), [features, regions]
    shapes = [(2, 18, 14, 14), (4, 8, 3, 3), (4,), (2, 9, 14, 14)]  # Offset, weight, bias, mask.
    rest = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return lambda *inputs: ops.deform_conv2d(*inputs[:4], mask=inputs[4]), [features, *rest]


@pytest.mark.parametrize("count", [0, 200])
def test_nms_keeps_the_cpus_boxes(ops, count):
    boxes, scores, classes = random_boxes(count), torch.rand(count), torch.randint(3, (count,))
    assert_same_as_cpu(lambda *inputs: ops.nms(*inputs, 0.5), boxes, scores)
    assert_same_as_cpu(lambda *inputs: ops.batched_nms(*inputs, 0.5), boxes, scores, classes)


def test_nms_refuses_scores_on_the_cpu(ops):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        ops.nms(random_boxes(4).to("mydev"), torch.rand(4), 0.5)


@pytest.mark.parametrize("name", [*POOLS, "deform_conv2d"])
def test_values_and_gradients_are_the_cpus(ops, name):
    call, inputs = call_and_inputs(ops, name)
    assert_same_as_cpu(call, *inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*POOLS, "deform_conv2d"])
def test_autocast_computes_in_float32_and_returns_the_features_dtype(ops, name, dtype):
    def by_autocast_or_by_hand(features, *rest):
        if not features.is_mydev:
            return call(features.float(), *rest).to(dtype)
        with torch.autocast("mydev", dtype):
            return call(features, *rest)

    call, (features, *rest) = call_and_inputs(ops, name)
    assert_same_as_cpu(by_autocast_or_by_hand, features.detach().to(dtype).requires_grad_(), *rest)


def test_autocast_gives_nms_one_dtype(ops):
    boxes, scores = random_boxes(50), torch.rand(50).half()
    with torch.autocast("mydev"):
        kept = ops.nms(boxes.to("mydev"), scores.to("mydev"), 0.5)
    assert_matches(kept, ops.nms(boxes, scores.float(), 0.5))


@pytest.mark.parametrize("autocast", [False, True])
def test_example_matches_the_cpu(example, autocast):
    pool_best_boxes = example("torchvision_ops").pool_best_boxes
    assert_matches(pool_best_boxes("mydev", autocast), pool_best_boxes("cpu", autocast))
