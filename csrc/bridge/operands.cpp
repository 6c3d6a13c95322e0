#include "bridge/operands.h"

#include <set>

#include "bridge/sparse.h"
#include "bridge/values.h"
#include "runtime/kernel.h"

namespace mydev {
namespace {

using Needs = Region::Needs;
using Names = std::set<std::string_view>;

// Ops that pick among the values of an operand, or ignore a part of it.
const Names kPickers = {
    "aten::_embedding_bag",
    "aten::_embedding_bag_forward_only",
    "aten::_linalg_eigh",
    "aten::cholesky_inverse",
    "aten::gather",
    "aten::index",
    "aten::index_select",
    "aten::linalg_cholesky_ex",
    "aten::linalg_solve_triangular",
    "aten::masked_select",
    "aten::take",
    "aten::triangular_solve",
    "aten::tril",
    "aten::triu",
};

// Ops that move values without looking at them, or that replace some.
const Names kMovers = {
    "aten::cat",         "aten::copy_",        "aten::flip", "aten::index_copy", "aten::index_fill",
    "aten::masked_fill", "aten::masked_fill_", "aten::roll", "aten::scatter",    "aten::where",
};

// In-place ops that add to what is there, beside the elementwise ones.
const Names kAccumulators = {
    "aten::addbmm_",       "aten::addmm_",          "aten::addmv_",
    "aten::baddbmm_",      "aten::cumsum_",         "aten::index_add_",
    "aten::index_reduce_", "aten::scatter_reduce_", "aten::scatter_add_",
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values)
      : op_(op), schema_(op.schema()), values_(values) {}

  Needs needs(size_t i, bool writes) const {
    const std::string& name = schema_.name();
    const bool is_left_out = i == 0 && (is_zero("beta") || is_zero("include_self"));
    // A backward takes some of the forward's tensors only for their shapes.
    const bool may_be_a_shape = i != 0 && name.find("_backward") != std::string::npos;
    if (schema_.arguments()[i].is_out() || is_left_out || may_be_a_shape ||
        kMovers.contains(name)) {
      return Needs::kNothing;
    }
    if (!writes) {
      return kPickers.contains(name) || !name.starts_with("aten::") ? Needs::kSome : Needs::kAll;
    }
    if (op_.hasTag(at::Tag::pointwise) || is_running_statistic(i)) return Needs::kAll;
    const bool accumulates = name == "aten::_index_put_impl_" && !is_zero("accumulate");
    return accumulates || kAccumulators.contains(name) ? Needs::kSome : Needs::kNothing;
  }

  bool overwrites(size_t i) const {
    return schema_.arguments()[i].is_out() || schema_.name() == "aten::copy_";
  }

  // Batch norm writes its running statistics only in training.
  bool only_reads(size_t i) const { return is_running_statistic(i) && is_zero("training"); }

 private:
  bool is_running_statistic(size_t i) const {
    return schema_.arguments()[i].name().starts_with("running_");
  }

  bool is_zero(const char* argument) const {
    const std::optional<int> i = schema_.argumentIndexWithName(argument);
    return i && values_[*i].isScalar() && values_[*i].toScalar().toComplexDouble() == 0.0;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> values_;
};

void add_regions(const c10::IValue& value, Needs needs, std::vector<Region>& regions) {
  for_each_tensor(value, [&](const at::Tensor& tensor) {
    if (is_sparse(tensor)) {
      for (const at::Tensor& member : members_of(tensor)) regions.push_back(region_of(member));
    } else if (tensor.has_storage()) {
      regions.push_back(region_of(tensor, tensor.is_nested() ? Needs::kNothing : needs));
    }
  });
}

}  // namespace

void describe_arguments(const c10::OperatorHandle& op, const Signature& signature,
                        c10::ArrayRef<c10::IValue> arguments, Launch& launch) {
  const Call call(op, arguments);
  // It keeps a table of log-probabilities for backward, in which most are -inf.
  launch.means_non_finite = op.schema().name() == "aten::_ctc_loss";
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isDouble()) launch.means_non_finite |= !std::isfinite(value.toDouble());
    bool has_tensors = false;
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      has_tensors = true;
      if (!tensor.is_cpu()) launch.dtypes.push_back(tensor.scalar_type());
    });
    if (!has_tensors || signature.is_view) continue;
    const bool writes = signature.arguments[i].writes && !call.only_reads(i);
    std::vector<Region>& regions = writes ? launch.writes : launch.reads;
    const size_t first = regions.size();
    add_regions(value, call.needs(i, writes), regions);
    for (size_t j = first; writes && j < regions.size(); ++j) {
      regions[j].may_keep_values = !call.overwrites(i);
    }
  }
}

void describe_results(const Signature& signature, c10::ArrayRef<c10::IValue> results,
                      Launch& launch) {
  if (signature.is_view) return;
  for (const c10::IValue& result : results) add_regions(result, Needs::kNothing, launch.writes);
}

}  // namespace mydev
