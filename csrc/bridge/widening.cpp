#include "bridge/widening.h"

#include <ATen/Context.h>

#include <set>
#include <span>

#include "bridge/values.h"

namespace mydev {
namespace {

const std::set<std::string_view> kSummers = {
    "aten::_adaptive_avg_pool3d",
    "aten::_coalesce",
    "aten::_embedding_bag_backward",
    "aten::_embedding_bag_dense_backward",
    "aten::_fused_sgd_",  // It also skips most of a half-precision tensor.
    "aten::_index_put_impl_",
    "aten::_log_softmax_backward_data",
    "aten::addbmm",
    "aten::addbmm_",
    "aten::col2im",
    "aten::embedding_dense_backward",
    "aten::native_layer_norm_backward",
    "aten::prod",
};

// Arguments that may be float32 beside halves.
const std::set<std::string_view> kOfAnotherDtype = {"attn_mask", "found_inf", "grad_scale",
                                                    "logsumexp", "lr",        "mask"};

// These do so for sparse tensors alone, and have no kernel at all for float16.
const std::set<std::string_view> kSparseSummers = {"aten::add", "aten::add_", "aten::sub",
                                                   "aten::sub_"};

// Where the processor has no instructions for it, these multiply halves up to 50 times slower than
// their float32 copies. Some convolutions then sum in half precision too.
const std::set<std::string_view> kMultipliers = {
    "aten::_addmm_activation",
    "aten::_convolution",
    "aten::_native_multi_head_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward",
    "aten::_transformer_encoder_layer_fwd",
    "aten::addmm",
    "aten::addmm_",
    "aten::baddbmm",
    "aten::baddbmm_",
    "aten::bmm",
    "aten::convolution",
    "aten::convolution_backward",
    "aten::linalg_matrix_exp",
    "aten::mm",
};

// oneDNN sums in float32. It also emulates bfloat16 on plain AVX-512, which is slower than copies.
bool multiplies_fast(at::ScalarType dtype) {
  static const bool has_bfloat16 = [] {
    const auto op =
        c10::Dispatcher::singleton().findSchema({"mkldnn::_is_mkldnn_bf16_supported", ""});
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx512bf16")) return false;
#endif
    return op && op->typed<bool()>().call();
  }();
  return dtype == at::kBFloat16 && has_bfloat16 && at::globalContext().userEnabledMkldnn();
}

// For the calls that are not of halves, which must not be slowed.
bool starts_with_halves(std::span<const c10::IValue> values) {
  bool has_halves = false;
  for (const c10::IValue& value : values.first(std::min<size_t>(3, values.size()))) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      has_halves |= at::isReducedFloatingType(tensor.scalar_type());
    });
  }
  return has_halves;
}

// The dtype to round the results to, or none if the call is right as it is.
std::optional<at::ScalarType> dtype_to_widen(const c10::FunctionSchema& schema,
                                             std::span<const c10::IValue> values) {
  if (!starts_with_halves(values)) return std::nullopt;
  const auto argument = [&](const char* name) {
    const std::optional<int> i = schema.argumentIndexWithName(name);
    return i ? values[*i] : c10::IValue();
  };
  if (!argument("dtype").isNone() || argument("accumulate").is(false)) return std::nullopt;

  if (schema.name() == "aten::_log_softmax_backward_data" &&
      (argument("dim").toInt() == -1 ||
       argument("dim").toInt() >= values[0].toTensor().dim() - 1)) {
    return std::nullopt;
  }

  std::set<at::ScalarType> dtypes;
  bool has_sparse = false;
  int64_t largest = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (kOfAnotherDtype.contains(name)) continue;
    for_each_tensor(values[i], [&](const at::Tensor& tensor) {
      if (tensor.is_floating_point() || tensor.is_complex()) dtypes.insert(tensor.scalar_type());
      has_sparse |= tensor.layout() != at::kStrided;
      largest = std::max(largest, tensor.numel());
    });
  }
  if (dtypes.size() != 1) return std::nullopt;
  const at::ScalarType dtype = *dtypes.begin();
  if (dtype != at::kHalf && dtype != at::kBFloat16) return std::nullopt;
  if (kMultipliers.contains(schema.name())) {
    // On a few values the copies take longer than the slow product. Convolutions still need them
    // for their sums, which stall unless they are oneDNN's. Its transposed ones stall too, or read
    // out of bounds, and with AMX so do those of volumes that are tall or one column wide.
    constexpr int64_t kFewValues = 256;
    const bool convolves = schema.name().find("convolution") != std::string::npos;
    const bool trips_onednn =
        convolves && (argument("transposed").is(true) || values[0].toTensor().dim() == 5);
    if (has_sparse || (multiplies_fast(dtype) && !trips_onednn) ||
        (largest <= kFewValues && !convolves)) {
      return std::nullopt;
    }
  }
  if (kSparseSummers.contains(schema.name())) {
    // A step of a dense table by a few rows must not copy the table.
    if (!has_sparse || values[0].toTensor().layout() == at::kStrided) return std::nullopt;
  }
  return dtype;
}

}  // namespace

bool may_need_widening(const c10::FunctionSchema& schema) {
  if (schema.overload_name().starts_with("dtype")) return false;
  return kMultipliers.contains(schema.name()) ||
         ((kSummers.contains(schema.name()) || kSparseSummers.contains(schema.name())) &&
          std::ranges::none_of(schema.arguments(), &c10::Argument::is_out));
}

void call_widened(const c10::OperatorHandle& op, const Signature& signature,
                  c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const std::span<c10::IValue> values = std::span(stack).last(signature.arguments.size());
  const std::optional<at::ScalarType> dtype = dtype_to_widen(op.schema(), values);
  if (!dtype) return op.redispatchBoxed(keys, &stack);

  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // Each with its copy.
  for (size_t i = 0; i < values.size(); ++i) {
    if (signature.arguments[i].name == "input_dtype") values[i] = at::kFloat;
    convert_tensors(values[i], [&](at::Tensor tensor) {
      if (tensor.scalar_type() != *dtype) return tensor;
      at::Tensor wide = tensor.to(at::kFloat);
      if (signature.arguments[i].writes) written.emplace_back(std::move(tensor), wide);
      return wide;
    });
  }
  op.redispatchBoxed(keys, &stack);
  for (const auto& [tensor, wide] : written) {
    if (wide.layout() == at::kStrided && tensor.sizes() != wide.sizes())
      tensor.resize_(wide.sizes());
    tensor.copy_(wide.layout() == at::kStrided ? wide : wide.to(*dtype));
  }
  const c10::Argument* described = op.schema().returns().data();
  for (c10::IValue& value : std::span(stack).last(signature.result_count)) {
    if (kOfAnotherDtype.contains((described++)->name())) continue;
    convert_tensors(value, [&](at::Tensor result) {
      for (const auto& [tensor, wide] : written) {
        if (result.is_same(wide)) return tensor;
      }
      return result.scalar_type() == at::kFloat ? result.to(*dtype) : result;
    });
  }
}

}  // namespace mydev
