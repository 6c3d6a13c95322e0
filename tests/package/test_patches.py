"""The list of patches is what really changes, and torch may lack any one target."""

import json
import re
import sys
from fnmatch import fnmatch

import pytest

from support import ROOT, run, run_python
from torch_mydev._compat import patches
from torch_mydev._compat.patch_list import PATCHES

# Prints each attribute of torch's modules and classes that the step changes, under all its names.
CHANGES = """
import inspect, json, sys, torch, torch.distributed.fsdp, torch.utils.cpp_extension
import torch._inductor.compile_fx, torch.nn.modules.linear_cross_entropy, torch_mydev
from torch_mydev._tools.as_cuda.translating import TranslatedBuiltin

owners = {}
for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "torch" and module is not None:
        owners.setdefault(id(module), (module, []))[1].append(name)
        for key, value in list(vars(module).items()):
            if issubclass(type(value), type) and str(value.__module__).startswith("torch"):
                owners.setdefault(id(value), (value, []))[1].append(f"{name}.{key}")
before = {key: dict(vars(owner)) for key, (owner, _) in owners.items()}
exec(sys.argv[1])

def is_patch(key, value):
    is_official = "mydev" in key or key in ("__repr__", "__str__", "name")  # The rename's.
    is_state = not (callable(value) or isinstance(value, property | tuple))
    return not (is_official or is_state or type(value) is TranslatedBuiltin)

print(json.dumps([
    [f"{name}.{key}" for name in names]
    for owner, names in owners.values()
    for key, value in list(vars(owner).items())
    if before[id(owner)].get(key) is not value and is_patch(key, value)
]))
"""


@pytest.mark.parametrize(
    ("step", "least"),
    [
        ("torch_mydev.activate(); hasattr(torch.mydev, 'Scheduling')", 20),
        ("torch_mydev.activate()", 100),
    ],
    ids=["device", "tools"],
)
def test_all_that_changes_is_on_the_list(step, least):
    tools = int(least == 100)
    settings = {"MYDEV_ACTIVATE": 0, "MYDEV_AS_CUDA": tools, "MYDEV_SANITIZE": tools}
    changed = json.loads(run([sys.executable, "-c", CHANGES, step], **settings).stdout)
    entries = [patch for patch in PATCHES if tools or patch.when != "--as-cuda"]
    listed = [t.replace(":", ".") for patch in entries for t in (*patch.replaces, *patch.also)]
    unlisted = [
        names[0] for names in changed if not any(fnmatch(n, t) for n in names for t in listed)
    ]
    assert not unlisted
    assert len(changed) >= least


def test_cxx_that_changes_other_devices_is_on_the_list():
    changes = r"SetCPUAllocator|TESTING_ONLY|make_library\([^;]*(c10d|BackendSelect)|!= .c10d"
    files = [file for file in ROOT.glob("csrc/**/*.cpp") if re.search(changes, file.read_text())]
    listed = {patch.source for patch in PATCHES if patch.source.startswith("csrc/")}
    assert {file.relative_to(ROOT).as_posix() for file in files} == listed


def test_each_entry_has_its_file_and_fits_this_torch():
    for patch in PATCHES:
        assert (ROOT / patch.source).is_file() or (ROOT / "torch_mydev" / patch.source).is_file()
    assert patches.outcomes
    assert not any(patches.outcomes.values())


def test_the_docs_and_info_show_the_list():
    section = (ROOT / "docs/install.md").read_text().partition("## What changes in torch")[2]
    rows = re.findall(r"^\| (.+) \| (.+) \| (.+) \|$", section.partition("\n## ")[0], re.M)[1:]
    assert rows == [(patch.feature, patch.when, patch.why) for patch in PATCHES]
    printed = run([sys.executable, "-m", "torch_mydev", "info"]).stdout
    assert all(f"{patch.feature} ({patch.source}" in printed for patch in PATCHES)


# A forked child for each target, which is hidden while the patches look for it. torch's own code
# still needs some of them, as it would have them under another name.
WITHOUT = """
import json, multiprocessing, os, pickle, pkgutil, sys, traceback, torch, torch._dynamo
import torch._inductor.compile_fx, torch.nn.modules.linear_cross_entropy, torch_mydev
from torch import nn
from torch_mydev._compat import patches

x = lambda *shape: torch.ones(shape, device="mydev")
loss = lambda: nn.functional.linear_cross_entropy(x(2, 2), x(2, 2), x(2).long())
def sparse():
    return nn.ParameterList([torch.eye(2).to_sparse()])
def capture():
    with torch.mydev.graph(torch.mydev.Graph()): pass
def sanitize():
    with torch_mydev.sanitize(): pass

FEATURES = {
    "pickle": lambda: pickle.dumps(x(2)),
    "multiprocessing": lambda: multiprocessing.Queue().put([x(2)]),
    "Module.to with a sparse parameter": lambda: sparse().to("mydev"),
    "A storage's byteswap and is_shared": lambda: x(2).untyped_storage().byteswap(torch.float),
    "Chunked linear_cross_entropy": loss,
    "Fake tensors": lambda: torch._subclasses.FakeTensorMode().from_tensor(x(2)),
    "Capturing an optimizer's step": capture,
    "DataParallel's threads": lambda: nn.DataParallel(nn.Linear(2, 2).mydev())(x(2, 2)),
    "torch.compile": lambda: torch.compile(torch.sin)(x(2)),
    "The sanitizer in torch.save": sanitize,
}

def check(patch, target):
    resolve = pkgutil.resolve_name
    pkgutil.resolve_name = lambda name: resolve(name + "_is_gone" * (name == target))
    torch_mydev.activate()
    model = nn.Linear(2, 2).to("mydev")
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.bias.cpu()
    model(x(1, 2)).sum().backward()
    optimizer.step()
    assert torch.equal(model.bias.cpu(), before - 1)
    if patch.refuses or patch.when != "activation":
        try:
            FEATURES[patch.feature]()
        except RuntimeError as error:
            assert f"{patch.feature} can't run on torch" in str(error), error
        else:
            raise AssertionError("the feature ran unpatched")
    assert "_is_gone" in patches.outcomes[patch]

for patch in patches.PATCHES:
    for target in (*patch.replaces, *patch.needs):
        child = multiprocessing.get_context("fork").Process(target=check, args=(patch, target))
        child.start()
        child.join()
        print(child.exitcode, target)
"""


def test_without_any_one_target_the_device_trains_and_the_feature_raises():
    result = run_python(WITHOUT, MYDEV_ACTIVATE=0)
    assert result.stdout.splitlines() == [
        f"0 {t}" for p in PATCHES for t in (*p.replaces, *p.needs)
    ], result.stderr


def test_names_that_are_really_deleted_spare_the_device():
    run_python("""
        import pytest, torch, torch.nn.modules.linear_cross_entropy as loss
        del torch._subclasses.fake_impls.op_implementations_dict, torch._C._swap_tensor_impl
        del loss._linear_cross_entropy_batch_chunked_accumulator
        del torch.nn.functional.linear_cross_entropy
        del torch.utils.dlpack.DLDeviceType, torch.distributed.Backend.backend_capability["fake"]
        del torch.autograd._get_sequence_nr, torch._C._parse_dispatch_key
        import torch_mydev
        model = torch.nn.Linear(2, 2).mydev()
        model(torch.ones(2).mydev()).sum().backward()
        assert model.bias.grad.tolist() == [1, 1]
        assert "cpu" in torch.distributed.BackendConfig("undefined").device_backend_map
        sparse = torch.nn.ParameterList([torch.eye(2).to_sparse()]).to(torch.double)
        with pytest.raises(RuntimeError, match="sparse parameter can't run on torch"):
            sparse.mydev()
        with pytest.raises(ImportError, match="DLDeviceType"):
            torch.from_dlpack(model.bias.grad)
    """)
