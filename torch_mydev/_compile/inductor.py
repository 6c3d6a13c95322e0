"""Inductor's C++ backend, for the device's tensors.

The kernels are the CPU's own. What differs is the Python around them, which allocates on the
device and calls each kernel through the bridge.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.device_interface import CpuInterface, register_interface_for_device
from torch._functorch._aot_autograd.utils import register_graphsafe_rng_device_type
from torch._inductor.codegen import cpp, wrapper
from torch._inductor.codegen.common import register_backend_for_device, register_device_op_overrides
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch._inductor.virtualized import V

from torch_mydev import _backend
from torch_mydev._compat import inductor as plan_as_cpu
from torch_mydev._compat import patches
from torch_mydev._compile import launching


class _Interface(CpuInterface):
    """Inductor plans loops by the processor's properties, and the kernels run on the CPU."""

    class Worker(CpuInterface.Worker):
        current_device = staticmethod(torch.accelerator.current_device_index)

    synchronize = staticmethod(torch.accelerator.synchronize)  # type: ignore[assignment]
    current_device = staticmethod(torch.accelerator.current_device_index)


class _Scheduling(cpp.CppScheduling):
    def __init__(self, scheduler: Any) -> None:
        patches.require(plan_as_cpu.install)
        super().__init__(scheduler)
        self._waits = scheduler is not None and any(
            getattr(node.target, "namespace", "") == "streams"
            for module in V.graph.module.modules()
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
        )

    def ready_to_flush(self) -> bool:
        """Loops that wait to join a later kernel would come after an event or a synchronize()."""
        return self._waits or super().ready_to_flush()


class _Check(CustomGraphModulePass):
    def __call__(self, module: torch.fx.GraphModule) -> None:
        if any(node.meta.get("custom", {}).get("stream") for node in module.graph.nodes):
            raise NotImplementedError(
                f"{_backend.name}: a compiled function can't switch streams; enter the stream "
                "outside it"
            )

    def uuid(self) -> object:
        """Joins the key of Inductor's cache on disk, which torchrun's ranks share.

        Generated code has the index of the current device wherever the program gave none.
        """
        sources = tuple(map(str, (__file__, launching.__file__, plan_as_cpu.__file__)))
        return torch.accelerator.current_device_index(), get_hash_for_files(sources)


class _ThroughTheBridge(wrapper.PythonWrapperCodegen):
    def make_allocation(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        shape: Sequence[Any],
        stride: Sequence[Any],
        allocation_shape: Sequence[Any] | None = None,
        is_pinned: bool = False,
    ) -> Any:
        if device.type != _backend.name:
            return super().make_allocation(
                name, device, dtype, shape, stride, allocation_shape, is_pinned
            )
        # Inductor's own line would leave out the device's index.
        sizes, strides, padded = map(
            self.codegen_python_shape_tuple, (shape, stride, allocation_shape or shape)
        )
        index = -1 if device.index is None else device.index
        line = f"{name} = launching.empty_strided({padded}, {strides}, {dtype}, {index})"
        return line if padded == sizes else f"{line}.as_strided({sizes}, {strides})"

    def _generate_kernel_call_helper(
        self, kernel_name: str, call_args: Sequence[str], **options: Any
    ) -> None:
        if options["device"].type != _backend.name:
            super()._generate_kernel_call_helper(kernel_name, call_args, **options)
            return
        pointers = [kind for kind in options["arg_types"] if kind.endswith("*")]
        access = "".join("r" if kind.startswith("const ") else "w" for kind in pointers)
        tensors, sizes = (
            "".join(f"{argument}, " for argument in arguments)
            for arguments in (call_args[: len(pointers)], call_args[len(pointers) :])
        )
        self.writeline(
            f"launching.launch_compiled({kernel_name}, {kernel_name!r}, {access!r}, "
            f"({tensors}), ({sizes}))"
        )


class _Subgraph(_ThroughTheBridge, wrapper.SubgraphPythonWrapperCodegen):
    """A branch of torch.cond, for one."""


class _Wrapper(_ThroughTheBridge):
    @staticmethod
    def create(is_subgraph: bool, *arguments: Any) -> Any:
        return _Subgraph(*arguments) if is_subgraph else _Wrapper()

    def write_header(self) -> None:
        super().write_header()
        self.header.writeline(f"import {launching.__name__} as launching")
        self.header.writeline("launching.note_staging()")


class _Refused(wrapper.PythonWrapperCodegen):
    @staticmethod
    def create(*arguments: Any) -> NoReturn:
        raise NotImplementedError(
            f"{_backend.name}: Inductor's cpp_wrapper and fx_wrapper options, and so AOTInductor, "
            "are not supported: their code would read the device's pointers"
        )


patches.apply(plan_as_cpu.install)
register_interface_for_device(_backend.name, _Interface)
register_device_op_overrides(_backend.name, CpuDeviceOpOverrides())
register_backend_for_device(_backend.name, _Scheduling, _Wrapper, _Refused, _Refused, _Check())
# So that a compiled checkpoint can replay its random ops.
register_graphsafe_rng_device_type(_backend.name)
