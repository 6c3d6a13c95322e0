"""Every change that the package makes to torch, beyond the official calls for adding a device.

`mydev info` prints the list. Tests hold it to what activation really changes, and to the table in
docs/install.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Patch:
    feature: str
    source: str  # The file that makes the change, in the package or in csrc/.
    why: str
    replaces: Sequence[str] = ()  # Without one of these, or of `needs`, the patch is not applied.
    needs: Sequence[str] = ()
    also: Sequence[str] = ()  # What it adds, or changes where it is there. These may be globs.
    # What then raises for the device's tensors, where torch would run on and be wrong.
    refuses: str | None = None
    refuses_if: Callable[[Sequence[Any]], bool] | None = None
    waits_for: str | None = None  # A module that torch imports late.
    when: str = "activation"
    releases: str = "all"


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


_LOSS, _DIST = "torch.nn.modules.linear_cross_entropy", "torch.distributed"
_AS_CUDA, _SANITIZER, _FIT = "--as-cuda", "the sanitizer's first use", "mydev fit"

PATCHES = [
    Patch(
        "Results of CPU kernels",
        "csrc/bridge/redirect.cpp",
        "The CPU's allocator is wrapped, so that kernels that run for the device get its memory.",
        also=["c10::GetCPUAllocator()"],
    ),
    Patch(
        "Random numbers in custom ops",
        "csrc/bridge/draws.cpp",
        "A spare dispatch key gives their CPU kernels the device's generator.",
        also=["aten::* under TESTING_ONLY_GenericMode"],
    ),
    Patch(
        "Collectives",
        "csrc/distributed/collectives.cpp",
        "Gloo gets the device's tensors on the host, and a barrier waits for the current stream.",
        also=["c10d::* under PrivateUse1", "c10d::barrier under CPU"],
    ),
    Patch(
        "The backward thread",
        "_compat/threads.py",
        "Backward runs on the calling thread, unless the device displaces a GPU.",
        needs=["torch.autograd.set_multithreading_enabled"],
    ),
    Patch(
        "A backward that fails",
        "_compat/failed_backward.py",
        "It frees its graph at once, so that a program can recover from running out of memory.",
        replaces=["torch.autograd._engine_run_backward"],
    ),
    Patch(
        "Exit",
        "_compat/exit.py",
        "It finishes queued work, and fails if that does.",
        also=["atexit", "multiprocessing.util.Finalize"],
    ),
    Patch(
        "pickle",
        "_compat/pickling.py",
        "Views of one device storage still share memory after it.",
        needs=["torch.TypedStorage.__reduce__"],
        also=["copyreg.dispatch_table"],
        refuses="torch.Tensor.__reduce_ex__",
    ),
    Patch(
        "multiprocessing",
        "_compat/sharing.py",
        "It passes device tensors between processes.",
        needs=[
            "torch.multiprocessing.reductions.reduce_storage",
            "torch.UntypedStorage._new_shared",
        ],
        also=["multiprocessing.reduction.ForkingPickler"],
        refuses="multiprocessing.queues.Queue.put",
    ),
    Patch(
        "Module.to with a sparse parameter",
        "_compat/sparse_parameters.py",
        "It moves the parameter whole, and keeps it the same object.",
        replaces=["torch.nn.Module._apply"],
        needs=["torch._C._swap_tensor_impl"],
        refuses="torch.nn.Parameter.to",
        refuses_if=lambda arguments: arguments[0].layout != torch.strided,
    ),
    Patch(
        "torch.from_dlpack",
        "_compat/dlpack.py",
        "It knows the device under its name.",
        replaces=["torch.Tensor.__dlpack_device__"],
        needs=["torch.utils.dlpack.DLDeviceType"],
    ),
    Patch(
        "A storage's byteswap and is_shared",
        "_compat/storages.py",
        "They no longer take the device for the CPU.",
        replaces=_under("torch.UntypedStorage", "_byteswap is_shared"),
        refuses="torch.UntypedStorage.byteswap",
    ),
    Patch(
        "Chunked linear_cross_entropy",
        "_compat/chunked_loss.py",
        "On the device it sums half precision in float32, as on CUDA.",
        replaces=[f"{_LOSS}._linear_cross_entropy_batch_chunked_accumulator"],
        refuses="torch.nn.functional.linear_cross_entropy",
        waits_for=_LOSS,
    ),
    Patch(
        "Fake tensors",
        "_compat/fake_tensors.py",
        "They predict the CPU's convolutions and embedding bags, and decompose RNNs.",
        needs=["torch._subclasses.fake_impls.op_implementations_dict"],
        refuses="torch._subclasses.FakeTensorMode.from_tensor",
    ),
    Patch(
        "Capturing an optimizer's step",
        "_compat/capturable.py",
        "It raises unless the optimizer is capturable, which torch checks only on CUDA.",
        needs=["torch.optim.optimizer.register_optimizer_step_pre_hook"],
        refuses="torch._C._acceleratorGraph.capture_begin",
    ),
    Patch(
        "Inductor after a late activation",
        "_compat/versions.py",
        "It looks for backends again.",
        also=["torch._inductor.codegen.common.init_backend_registration"],
        releases="before 2.15",
    ),
    Patch(
        "Default process groups",
        "_distributed/groups.py",
        "Gloo serves the device, and a group with no named backend still takes CPU tensors.",
        replaces=[f"{_DIST}.BackendConfig.__init__"],
        needs=_under(f"{_DIST}.Backend", "default_device_backend_map backend_capability"),
    ),
    Patch(
        "Coalescing",
        "_distributed/coalescing.py",
        "Gloo groups coalesce the device's collectives, as NCCL's do.",
        replaces=_under(f"{_DIST}.ProcessGroup", "_start_coalescing _end_coalescing"),
    ),
    Patch(
        "Subgroups",
        "_distributed/subgroups.py",
        "A Gloo group that is bound to a device splits, as NCCL's does.",
        replaces=[f"{_DIST}.ProcessGroup.split_group"],
        also=_under(f"{_DIST}.ProcessGroupGloo", "_Options.__deepcopy__ perform_nocolor_split"),
    ),
    Patch(
        "DataParallel's copies",
        "_distributed/data_parallel.py",
        "torch has them for CUDA alone. They are added unless the device displaces a GPU.",
        also=_under("torch._C", "_broadcast* _scatter* _gather*"),
    ),
    Patch(
        "DataParallel's threads",
        "_distributed/replica_threads.py",
        "They get the caller's autocast and save_policy.",
        replaces=[
            "torch.nn.parallel:parallel_apply",
            "torch.nn.parallel.parallel_apply:parallel_apply",
            "torch.nn.parallel.data_parallel:parallel_apply",
        ],
        refuses="torch.nn.DataParallel.forward",
    ),
    Patch(
        "torch.compile",
        "_compat/inductor.py",
        "Inductor plans for the device as it does for the CPU.",
        replaces=_under(
            "torch._inductor",
            "ir.get_device_type codegen.common.get_current_backend "
            "utils.get_current_backend scheduler.BaseSchedulerNode.is_cpu "
            "graph.SUPPORTED_MKLDNN_DEVICES",
        ),
        when="the first compilation",
    ),
    Patch(
        "The sanitizer on the host",
        "csrc/tools/sanitizer/host_ops.cpp",
        "The CPU's own ops have their tensors checked.",
        also=["aten::* and c10d::* under BackendSelect", "aten::resolve_conj"],
        when=_SANITIZER,
    ),
    Patch(
        "The sanitizer in torch.save",
        "_tools/checking/sanitizer.py",
        "Saving a tensor counts as reading it.",
        replaces=["torch.Tensor.__reduce_ex__"],
        when=_SANITIZER,
    ),
    Patch(
        "save_policy",
        "autograd/_op_stack.py",
        "A spare dispatch key tells which op is saving a tensor.",
        also=[
            "* under TESTING_ONLY_GenericWrapper",
            "torch.autograd.function.FunctionCtx.save_for_backward",
        ],
        when="its first use without the device",
    ),
    Patch(
        "torch.cuda",
        "_tools/as_cuda/namespace.py",
        "The program gets the device's functions from it.",
        also=_under(
            "torch",
            "cuda.* _C.__getattr__ _C._cuda_* set_default_tensor_type *Stream.native_handle "
            "*Stream.cuda_stream Event.cuda_event autograd._supported_activities "
            "autograd.profiler.* profiler.supported_activities profiler._KinetoProfile.*",
        ),
        when=_AS_CUDA,
    ),
    Patch(
        "Tensors on cuda",
        "_tools/as_cuda/tensors.py",
        "Each op with a device argument takes cuda, and tensors say that they are there.",
        also=[
            *_under("torch.Tensor", "cuda type device is_cuda numpy _reduce_ex_internal"),
            *_under(
                "torch",
                "*Storage.cuda *Storage.is_cuda *.FunctionalTensor.cuda *.PackedSequence.is_cuda "
                "_tensor_str._add_suffixes",
            ),
        ],
        when=_AS_CUDA,
    ),
    Patch(
        "Other functions that take a device",
        "_tools/as_cuda/entry_points.py",
        "They take cuda, and the devices that they return are equal to it.",
        also=_under(
            "torch",
            "device.* Generator.__new__ Stream.__new__ Event.__new__ StorageBase.__new__ "
            "TypedStorage.__*__ *Storage.to *Storage.type get_device_module get_default_device "
            "*_autocast_* accelerator.* amp.* random.fork_rng jit.load nested.*nested_tensor "
            "*from_dlpack utils.*.__init__ utils.checkpoint.set_device_states",
        ),
        when=_AS_CUDA,
    ),
    Patch(
        "CUDA's version and libraries",
        "_tools/as_cuda/backends.py",
        "torch.version and torch.backends describe a CUDA build.",
        also=["torch.version.cuda", "torch.backends.cuda.*", "torch.backends.cudnn.*"],
        when=_AS_CUDA,
    ),
    Patch(
        "NCCL",
        "_tools/as_cuda/nccl.py",
        "Gloo stands in for it, with its rules.",
        also=[
            *_under(
                _DIST,
                "*ProcessGroupNCCL *init_process_group *new_group *.__init__ "
                "DeviceMesh.device_type ProcessGroup.barrier ProcessGroup._*_backend "
                "ProcessGroup._device_types ProcessGroup.bound_device_id "
                "distributed_c10d._*device* *ShardedTensor._get_preferred_device",
            ),
            *_under("torch.nn.parallel.DistributedDataParallel", "__init__ _check_comm_hook"),
            "torch._C._distributed_c10d.ProcessGroupNCCL",
        ],
        when=_AS_CUDA,
    ),
    Patch(
        "Compiled code on cuda",
        "_tools/as_cuda/compiling.py",
        "It sees CUDA, as eager code does, and has flex attention and CUDA's graphs.",
        also=[
            *_under(
                "torch._dynamo",
                "*Variable.var_getattr *Variable.tp_getattro_impl "
                "*TensorVariable.method_attr_is_cuda "
                "*TensorVariable.method_type trace_rules.lookup_callable "
                "*InstructionTranslatorBase.push",
            ),
            *_under("torch._inductor", "*cudagraph* output_code.maybe_handle_backward_generation"),
            *_under("torch._export.serde", "schema.Device.__init__ serialize.deserialize_device"),
            *_under("torch.*.flex_attention", "_validate_device FlexAttentionHOP.__call__"),
        ],
        when=_AS_CUDA,
    ),
    Patch(
        "TorchScript on cuda",
        "_tools/as_cuda/scripting.py",
        "It sees CUDA, as eager code does.",
        also=_under("torch", "Script*.__call__ Script*.save* _C._freeze_module"),
        when=_AS_CUDA,
    ),
    Patch(
        "Custom ops for cuda",
        "_tools/as_cuda/custom_ops.py",
        "A kernel that Python registers for CUDA is the device's too.",
        also=["torch.library.Library.impl", "torch.*.register_autocast"],
        when=_AS_CUDA,
    ),
    Patch(
        "torch.mps",
        "_tools/as_cuda/mps.py",
        "The program gets the device's functions from it, and MPS's rules.",
        also=["torch.mps.*", "torch.backends.mps.*"],
        when=_AS_CUDA,
    ),
    Patch(
        "A GPU's kernels",
        "_tools/as_cuda/rules/arithmetic.py",
        "Ops take a GPU's dtypes, and round and fail as its kernels do.",
        when=_AS_CUDA,
    ),
    Patch(
        "A GPU's attention",
        "_tools/as_cuda/rules/attention.py",
        "Each backend takes the calls that it takes on a GPU.",
        also=["torch._C._can_use_*_attention", "aten::scaled_dot_product_attention"],
        when=_AS_CUDA,
    ),
    Patch(
        "cuDNN's recurrent layers",
        "_tools/as_cuda/rules/recurrent.py",
        "They keep cuDNN's rules.",
        when=_AS_CUDA,
    ),
    Patch(
        "Ops that only CUDA has",
        "_tools/as_cuda/kernels/__init__.py",
        "They run on the device.",
        when=_AS_CUDA,
    ),
    Patch(
        "Code for a real GPU",
        "_tools/as_cuda/refusals.py",
        "Triton and CUDA extensions raise an error that says so.",
        also=_under("torch.utils.cpp_extension", "load load_inline CUDAExtension"),
        when=_AS_CUDA,
    ),
    Patch(
        "The CPU in a dry run",
        "csrc/tools/dry_run/host.cpp",
        "Its ops skip tensors that have no values, and its large tensors take RAM only if written.",
        also=["c10::GetCPUAllocator()", "aten::* under CPU"],
        when=_FIT,
    ),
    Patch(
        "Collectives in a dry run",
        "csrc/tools/dry_run/collectives.cpp",
        "They are done at once, and their results count as made up.",
        also=["c10d::* under PrivateUse1"],
        when=_FIT,
    ),
    Patch(
        "What memory is for",
        "_tools/fit/roles.py",
        "Global hooks on modules and optimizers find parameters, gradients and state.",
        when=_FIT,
    ),
    Patch(
        "Counting steps",
        "_tools/fit/steps.py",
        "Global hooks on optimizers end the run.",
        when=_FIT,
    ),
    Patch(
        "Files in a dry run",
        "_tools/fit/files.py",
        "Weights are not read, and the run ends before any are saved or replaced.",
        also=[
            *_under("torch", "load save UntypedStorage.from_file Tensor.numpy Tensor.tolist"),
            "torch.nn.init._no_grad_trunc_normal_",
        ],
        when=_FIT,
    ),
    Patch(
        "One rank for all",
        "_tools/fit/ranks.py",
        "Process groups meet nobody and move nothing.",
        also=_under(f"{_DIST}.distributed_c10d", "rendezvous _new_process_group_helper"),
        when=_FIT,
    ),
    Patch(
        "Older cards",
        "_tools/fit/cards.py",
        "It notes attention that only capability 8.0 has.",
        when=_FIT,
    ),
    Patch(
        "accelerate",
        "_compat/libraries/accelerate.py",
        "It joins a launcher's ranks, and saves every generator.",
        when="the library's import",
    ),
    Patch(
        "safetensors",
        "_compat/libraries/safetensors.py",
        "It takes the device's name.",
        when="the library's import",
    ),
    Patch(
        "transformers",
        "_compat/libraries/transformers.py",
        "Trainer and pipeline choose the device.",
        when="the library's import",
    ),
    Patch(
        "Lightning",
        "libraries/lightning.py",
        "It trains on the device, with the user's scaler.",
        also=["torch.amp.GradScaler.__init__"],
        when="the adapter's import",
    ),
]
