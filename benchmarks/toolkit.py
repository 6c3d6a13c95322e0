"""Time and memory of the autograd toolkit beside stock PyTorch; fails if a target is missed.

It prints the figures of the toolkit's pages in docs/, and draws their plots.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from timing import time_round
from torch import nn

import torch_mydev

HERE = Path(__file__).resolve().parent
MiB = 2**20
Step = Callable[[], Any]
missed: list[str] = []


def require(what: str, value: float, most: float) -> None:
    print(f"  {what}: {value:.3g} (target {most:g}){'  MISSED' if value > most else ''}")
    if value > most:
        missed.append(what)


def peak_mib(step: Step) -> float:
    """Device memory beyond what was there before, and beyond what the step returns."""
    torch.mydev.synchronize()
    torch.mydev.empty_cache()
    torch.mydev.reset_peak_memory_stats()
    kept = step()
    torch.mydev.synchronize()
    torch.mydev.empty_cache()
    # "Requested" includes blocks that were freed but that another stream still uses.
    stats = torch.mydev.memory_stats()
    del kept
    return float(stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]) / MiB


def seconds(steps: dict[str, Step], rounds: int = 3, repeats: int = 1) -> dict[str, float]:
    """The median of warm rounds, in which the steps take turns."""
    times = [{n: time_round(step, repeats) for n, step in steps.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(row[name] for row in times[1:]) for name in steps}


def compare(
    page: str, steps: dict[str, Step], **timing: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Prints and plots both. Only steps on the device have a memory figure."""
    times = seconds(steps, **timing)
    memory = {name: peak_mib(step) for name, step in steps.items() if "CPU" not in name}
    for name, value in times.items():
        print(
            f"  {name:<36}{value * 1e3:10.4g} ms"
            + (f"{memory[name]:9.1f} MiB" if name in memory else "")
        )

    figure, axes = plt.subplots(
        1, 2, figsize=(8, 0.8 + 0.32 * len(steps)), sharey=True, layout="tight"
    )
    colours = ["#999999" if "stock" in name else "#2a6fb0" for name in steps]
    panels = {"peak memory, MiB": memory, "time, ms": {n: t * 1e3 for n, t in times.items()}}
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        bars = axis.barh(list(steps), [values.get(name, 0) for name in steps], color=colours)
        axis.bar_label(bars, [f"{values[n]:.4g}" if n in values else "" for n in steps], padding=2)
        axis.set(title=title, xticks=[], xlim=(0, 1.2 * max(values.values())))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(HERE.parent / "docs" / "plots" / f"{page}.png", dpi=90)
    return times, memory


def forward_backward(
    function: Callable[..., Any], *shapes: tuple[int, ...], device: str = "mydev"
) -> Step:
    """The step returns the result, its gradient and those of the inputs."""
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]

    def step() -> Any:
        result = function(*inputs)
        grad = torch.ones_like(result)
        return result.detach(), grad, torch.autograd.grad(result, inputs, grad)

    return step


def cdist() -> None:
    ops, points = torch_mydev.ops, (8192, 64)

    def stock(a: torch.Tensor, b: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.cdist(a, b).softmax(-1) @ v

    ours = {
        "cdist_softmax": forward_backward(ops.cdist_softmax, points, points),
        "cdist_softmax_matmul": forward_backward(ops.cdist_softmax_matmul, *[points] * 3),
        "cdist_softmax_topk, k = 16": forward_backward(
            lambda a, b: ops.cdist_softmax_topk(a, b, 16)[0], points, points
        ),
    }
    baselines = {
        "stock matmul form, CPU": forward_backward(stock, *[points] * 3, device="cpu"),
        "stock matmul form": forward_backward(stock, *[points] * 3),
    }
    times, memory = compare("cdist-softmax", baselines | ours)
    require("most memory, MiB", max(memory[name] for name in ours), 64)
    require(
        "matmul form / stock CPU",
        times["cdist_softmax_matmul"] / times["stock matmul form, CPU"],
        0.6,
    )


def cdist_large() -> None:
    step = forward_backward(torch_mydev.ops.cdist_softmax_matmul, *[(50_000, 64)] * 3)
    start = time.perf_counter()
    grads = step()[2]
    assert all(grad.isfinite().all() for grad in grads)
    print(f"  50,000 x 50,000 in {time.perf_counter() - start:.0f} s")
    require("reserved, MiB", torch.mydev.max_memory_reserved() / MiB, 256)


def linear_cross_entropy() -> None:
    shapes, target = [(4096, 256), (32000, 256)], torch.randint(32000, (4096,), device="mydev")
    steps = {
        "stock linear, fused cross-entropy": forward_backward(
            lambda x, w: F.cross_entropy(F.linear(x / 16, w), target), *shapes
        ),
        "linear_cross_entropy": forward_backward(
            lambda x, w: torch_mydev.ops.linear_cross_entropy(x / 16, w, target), *shapes
        ),
    }
    times, memory = compare("linear-cross-entropy", steps, rounds=7)
    require("memory, MiB", memory["linear_cross_entropy"], 64)
    require(
        "time / stock",
        times["linear_cross_entropy"] / times["stock linear, fused cross-entropy"],
        1.1,
    )


def transformer_step() -> Callable[[Any], list[torch.Tensor]]:
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(12)
    )
    model, x = nn.Sequential(*layers).to("mydev"), torch.randn(8, 128, 256, device="mydev")

    def step(context: Any) -> list[torch.Tensor]:
        with context():
            loss = model(x).sin().sum()
        return list(torch.autograd.grad(loss, list(model.parameters())))

    return step


def save_policy() -> None:
    tools, step = torch_mydev.autograd, transformer_step()
    on_cpu = functools.partial(
        torch.autograd.graph.save_on_cpu, pin_memory=True, device_type="mydev"
    )
    if "MYDEV_LINK_BANDWIDTH" not in os.environ:
        # Find the link on which save_on_cpu doubles the step, and measure in a child that has it.
        sizes: list[int] = []
        step(
            lambda: torch.autograd.graph.saved_tensors_hooks(
                lambda t: (sizes.append(t.nbytes), t.detach())[1], lambda t: t
            )
        )
        rate = 2 * sum(sizes) / seconds({"plain": lambda: step(torch.enable_grad)})["plain"]
        print(f"  link: {rate / 1e9:.2f} GB/s", flush=True)
        return in_child("save_policy", MYDEV_LINK_BANDWIDTH=f"{rate:.0f}B/s")

    contexts: dict[str, Any] = {"stock": torch.enable_grad, "stock save_on_cpu": on_cpu}
    for name, policy in {
        "Offload()": tools.Offload(),
        "Cast(bfloat16)": tools.Cast(torch.bfloat16),
        "Quantize(8)": tools.Quantize(),
    }.items():
        contexts[name] = functools.partial(tools.save_policy, default=policy)
    times, _ = compare(
        "save-policy", {n: functools.partial(step, c) for n, c in contexts.items()}, rounds=5
    )
    assert all(map(torch.equal, step(contexts["Offload()"]), step(torch.enable_grad)))
    print(f"  save_on_cpu / plain: {times['stock save_on_cpu'] / times['stock']:.2f}")
    require("Offload time / plain", times["Offload()"] / times["stock"], 1.35)

    def activations(context: Any) -> float:
        """The whole step's peak, so the parameters' gradients count against the ratio."""
        torch.mydev.empty_cache()
        torch.mydev.reset_peak_memory_stats()
        before = torch.mydev.memory_stats()["requested_bytes.all.current"]
        step(context)
        return float(torch.mydev.memory_stats()["requested_bytes.all.peak"] - before)

    require(
        "Offload peak, with gradients / plain",
        activations(contexts["Offload()"]) / activations(torch.enable_grad),
        0.5,
    )


def iterate() -> None:
    calls, weight = [], torch.randn(512, 512, device="mydev") / 100

    def step(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return (x @ weight).tanh_()

    def plain(x: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda x, _: step(x), range(100), x)

    state = (512, 512)  # 1 MiB.
    weight = torch.linalg.qr(weight).Q
    ours = forward_backward(
        lambda x: torch_mydev.autograd.iterate(step, x, 100, checkpoints=8), state
    )
    compare(
        "iterate", {"stock loop": forward_backward(plain, state), "iterate, 8 checkpoints": ours}
    )
    calls.clear()
    # The result, its gradient and x's gradient are states too.
    require("peak states", peak_mib(ours) + 3, 16)
    require("calls of step", len(calls), 350)


def split_grad() -> None:
    from torch.utils.cpp_extension import load

    folder = HERE.parent / "build" / "split_grad_function"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    native = load(
        "split_grad_function",
        [str(HERE / "split_grad_function.cpp")],
        ["-O2"],
        build_directory=str(folder),
    )

    def same(dy: torch.Tensor) -> torch.Tensor:
        return dy

    python = functools.partial(
        torch_mydev.ops.split_grad_conv2d, input_grad_fn=same, weight_grad_fn=same
    )
    functions = {
        "stock conv2d": F.conv2d,
        "Python Function": python,
        "C++ Function": lambda x, w: native.conv2d(x, w, same),
    }
    small = {name: forward_backward(f, (1, 4, 8, 8), (4, 4, 3, 3)) for name, f in functions.items()}
    print("  small:", {name: f"{t * 1e6:.0f} us" for name, t in seconds(small, 15, 200).items()})
    large = {
        name: forward_backward(f, (32, 64, 32, 32), (64, 64, 3, 3)) for name, f in functions.items()
    }
    times, _ = compare("split-grad", large, rounds=25, repeats=2)
    require("time / conv2d", times["Python Function"] / times["stock conv2d"], 1.05)


def in_child(part: str, **environment: str) -> None:
    command = [sys.executable, __file__, "--child", part]
    if subprocess.run(command, env=os.environ | environment, check=False).returncode:
        missed.append(part)


def main() -> int:
    parts = {
        f.__name__: f
        for f in (cdist, cdist_large, linear_cross_entropy, save_policy, iterate, split_grad)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all"
    )
    parser.add_argument("--child", choices=parts, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    if arguments.child:
        parts[arguments.child]()
    else:
        for part in arguments.parts or parts:
            print(part, flush=True)
            in_child(part, **({"MYDEV_MEMORY": "256MiB"} if part == "cdist_large" else {}))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
