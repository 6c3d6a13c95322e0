#include "bridge/signature.h"

#include <ATen/core/Tensor.h>

#include <map>
#include <set>
#include <string_view>

#include "bridge/python_number.h"
#include "bridge/values.h"
#include "bridge/widening.h"
#include "core/device.h"
#include "core/stand_in.h"

namespace mydev {
namespace {

using OpAndArgument = std::pair<std::string_view, std::string_view>;

// Arguments that CUDA takes from the CPU at any size. Ops are named without their overload.
const std::set<OpAndArgument> kAlwaysOnCpu = {
    {"aten::index", "indices"},
    {"aten::_index_put_impl_", "indices"},
    {"aten::_ctc_loss", "input_lengths"},
    {"aten::_ctc_loss", "target_lengths"},
    {"aten::_ctc_loss_backward", "input_lengths"},
    {"aten::_ctc_loss_backward", "target_lengths"},
    {"aten::_fused_adagrad_", "lr"},
    {"aten::_fused_adam_", "lr"},
    {"aten::_fused_adamw_", "lr"},
    {"aten::_fused_sgd_", "lr"},
    {"aten::_nested_from_padded", "cpu_nested_shape_example"},
    {"aten::_nested_view_from_buffer", "nested_size"},
    {"aten::_nested_view_from_buffer", "nested_strides"},
    {"aten::_nested_view_from_buffer", "offsets"},
};

// Ops that a 0-d tensor fits by shape, but that take none from the CPU on CUDA.
const std::set<std::string_view> kNoCpuScalars = {
    "aten::addbmm",
    "aten::addmm",
    "aten::addmv",
    "aten::addr",
    "aten::baddbmm",
    "aten::gather",
    "aten::index_add",
    "aten::index_add_",
    "aten::index_copy",
    "aten::index_copy_",
    "aten::index_reduce",
    "aten::index_reduce_",
    "aten::index_select",
    "aten::masked_scatter_",
    "aten::masked_select",
    "aten::nll_loss_forward",
    "aten::put_",
    "aten::scatter",
    "aten::scatter_",
    "aten::scatter_add",
    "aten::scatter_add_",
    "aten::scatter_reduce",
    "aten::scatter_reduce_",
    "aten::take",
};

// Arguments that the kernel writes although the schema does not say so.
const std::set<OpAndArgument> kUndeclaredWrites = {
    {"aten::native_batch_norm", "running_mean"},
    {"aten::native_batch_norm", "running_var"},
    {"aten::batch_norm_update_stats", "running_mean"},
    {"aten::batch_norm_update_stats", "running_var"},
};

// CUDA's kernels read something of these on the host: a number, or a check or status of their own.
const std::map<std::string_view, const char*> kReadByHost = {
    {"aten::_linalg_eigh", "A"},
    {"aten::_linalg_svd", "A"},
    {"aten::index_fill_", "value"},
    {"aten::linalg_eig", "self"},
    {"aten::linalg_matrix_exp", "self"},
    {"aten::masked_fill_", "value"},
    {"aten::normal", "std"},
};

bool is_generator(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return (optional ? optional->getElementType() : type)->kind() == c10::TypeKind::GeneratorType;
}

}  // namespace

Signature::Signature(const c10::OperatorHandle& op)
    : name(c10::toString(op.operator_name())),
      result_count(op.schema().returns().size()),
      asks_requires_grad(name == "aten::_sparse_mm_reduce_impl"),
      may_draw_unasked(!name.starts_with("aten::") || op.hasTag(at::Tag::nondeterministic_seeded)),
      may_widen(may_need_widening(op.schema())) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::index" || schema.name() == "aten::_index_put_impl_") {
    waits_ = Waits::kByIndices;
  } else if (schema.name() == "aten::repeat_interleave") {
    waits_ = Waits::kWithoutOutputSize;
  } else if (op.hasTag(at::Tag::dynamic_output_shape) ||
             op.hasTag(at::Tag::data_dependent_output)) {
    waits_ = Waits::kAlways;
  }

  if (const auto found = kReadByHost.find(schema.name()); found != kReadByHost.end()) {
    read_by_host_ = schema.argumentIndexWithName(found->second);
  }

  const bool takes_cpu_scalars = !kNoCpuScalars.contains(schema.name());
  for (const c10::Argument& argument : schema.arguments()) {
    const OpAndArgument key(schema.name(), argument.name());
    const bool writes = (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
                        kUndeclaredWrites.contains(key);
    is_view |= arguments.empty() && argument.alias_info() != nullptr && !writes;
    OnCpu on_cpu = takes_cpu_scalars && !writes ? OnCpu::kIfScalar : OnCpu::kNever;
    if (kAlwaysOnCpu.contains(key)) on_cpu = OnCpu::kAlways;
    may_draw_unasked &= !is_generator(argument.type());
    arguments.push_back({argument.name(), writes, is_generator(argument.type()), on_cpu});
  }
}

bool Signature::makes_host_wait(c10::ArrayRef<c10::IValue> values) const {
  if (waits_ == Waits::kWithoutOutputSize) return values[1].isNone();
  if (waits_ != Waits::kByIndices) return waits_ == Waits::kAlways;

  // CUDA turns `x[mask] = number` into masked_fill_, which needs no count of the mask.
  const bool fills = values.size() > 3 && values[2].isTensor() && values[2].toTensor().dim() == 0 &&
                     !values[3].toBool() && values[1].toListRef().size() == 1;
  bool waits = false;
  for_each_tensor(values[1], [&](const at::Tensor& index) {
    const bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    waits |= index.is_cpu() || (is_mask && !fills);
  });
  return waits;
}

bool Signature::makes_cuda_wait(c10::ArrayRef<c10::IValue> values) const {
  if (waits_ == Waits::kByIndices && values.size() > 3) {
    bool has_mask = false;
    for_each_tensor(values[1],
                    [&](const at::Tensor& index) { has_mask |= index.dtype() == at::kBool; });
    return !has_mask && is_python_number(values[2].toTensor());
  }
  if (!read_by_host_ || !values[*read_by_host_].isTensor()) return false;
  const at::Tensor& read = values[*read_by_host_].toTensor();
  return !read.is_cpu() && !is_python_number(read);
}

c10::DeviceIndex Signature::device_of(c10::ArrayRef<c10::IValue> values) const {
  std::optional<c10::Device> common;
  size_t first = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    for_each_tensor(values[i], [&](const at::Tensor& tensor) {
      const OnCpu on_cpu = arguments[i].on_cpu;
      if (tensor.is_cpu() &&
          (on_cpu == OnCpu::kAlways || (on_cpu == OnCpu::kIfScalar && tensor.dim() == 0))) {
        return;
      }
      if (!common) {
        common = tensor.device();
        first = i;
      }
      TORCH_CHECK(tensor.device() == *common || on_cpu != OnCpu::kAlways, name, ": ",
                  arguments[i].name,
                  " should be either on cpu or on the same device as the other tensors (",
                  shown(*common), "), not on ", shown(tensor.device()));
      TORCH_CHECK(tensor.device() == *common, name,
                  ": Expected all tensors to be on the same device, but found at least two "
                  "devices, ",
                  shown(*common), " and ", shown(tensor.device()), "! (arguments '",
                  arguments[first].name, "' and '", arguments[i].name, "')");
    });
  }
  if (common && common->type() == kDeviceType) return common->index();

  // No tensor brought the call here, so a device argument or a generator did.
  for (const c10::IValue& value : values) {
    if (value.isDevice() && value.toDevice().type() == kDeviceType)
      return resolve(value.toDevice());
    TORCH_CHECK(!value.isGenerator(), name, ": Expected a '",
                shown(common.value_or(at::kCPU).type()), "' device type for generator but found '",
                shown(value.toGenerator().device().type()), "'");
  }
  return current_device();
}

}  // namespace mydev
