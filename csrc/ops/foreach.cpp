// The _foreach ops that optimizers are made of, each as one launch. torch's own kernel for them
// calls an op per tensor.

#include <ATen/ops/empty_like.h>

#include "ops/native.h"

namespace mydev {
namespace {

struct Formula {
  const char *op, *overload, *kernel;
};

constexpr Formula kFormulas[] = {
    {"add", ".Scalar", MYDEV_FOREACH_ADD},
    {"add", ".ScalarList", MYDEV_FOREACH_ADD},
    {"add", ".List", MYDEV_FOREACH_ADD_SCALED},
    {"mul", ".Scalar", MYDEV_FOREACH_MUL},
    {"mul", ".ScalarList", MYDEV_FOREACH_MUL},
    {"div", ".Scalar", MYDEV_FOREACH_DIV},
    {"div", ".ScalarList", MYDEV_FOREACH_DIV},
    {"sqrt", "", MYDEV_FOREACH_SQRT},
    {"lerp", ".Scalar", MYDEV_FOREACH_LERP},
    {"addcmul", ".Scalar", MYDEV_FOREACH_ADDCMUL},
    {"addcmul", ".ScalarList", MYDEV_FOREACH_ADDCMUL},
    {"addcdiv", ".Scalar", MYDEV_FOREACH_ADDCDIV},
    {"addcdiv", ".ScalarList", MYDEV_FOREACH_ADDCDIV},
};

// In the order of memory.
Region flat_region(const at::Tensor& dense, Region::Needs needs) {
  Region region{range_of(dense), dense.scalar_type(), {dense.numel()}, {1}};
  region.needs = needs;
  return region;
}

// The first `count` operands are written. Tensors that share memory need their turns in order.
bool writes_overlap(c10::ArrayRef<Region> operands, size_t count) {
  std::vector<Range> written(operands.begin(), operands.begin() + count);
  std::ranges::sort(written, {}, &Range::begin);
  if (std::ranges::adjacent_find(written, &Range::meets) != written.end()) return true;
  for (size_t i = count; i < operands.size(); ++i) {
    if (operands[i].address == operands[i % count].address) continue;
    const auto next = std::ranges::upper_bound(written, operands[i].begin(), {}, &Range::end);
    if (next != written.end() && next->meets(operands[i])) return true;
  }
  return false;
}

// The arguments are lists of tensors, and then perhaps a number or a list of them.
std::optional<Forward> run_formula(const char* name, bool is_in_place, Arguments arguments) {
  const c10::ArrayRef<c10::IValue> selves = arguments[0].toListRef();
  if (selves.empty()) return std::nullopt;
  const at::Tensor& first = selves[0].toTensor();
  const Kernel kernel(name, first);
  if (!kernel || !first.is_floating_point()) return std::nullopt;

  std::vector<Region> operands;
  operands.reserve((arguments.size() + 1) * selves.size());
  std::vector<MydevScalar> scalars(selves.size());
  for (const c10::IValue& argument : arguments) {
    if (argument.isList() && argument.toListRef().size() != selves.size()) return std::nullopt;
    for (size_t i = 0; i < selves.size(); ++i) {
      const c10::IValue& value = argument.isList() ? argument.toListRef()[i] : argument;
      if (!value.isTensor()) {
        const at::Scalar number = value.toScalar();
        if (!is_ordinary(number)) return std::nullopt;
        scalars[i].real = number.toDouble();
        continue;
      }
      const at::Tensor &tensor = value.toTensor(), &self = selves[i].toTensor();
      if (!is_plain_operand(tensor, first) || tensor.dtype() != first.dtype() ||
          !self.is_non_overlapping_and_dense() || tensor.sizes() != self.sizes() ||
          !(tensor.strides() == self.strides() ||
            (tensor.is_contiguous() && self.is_contiguous()))) {
        return std::nullopt;
      }
      operands.push_back(flat_region(tensor, Region::Needs::kAll));
    }
  }
  if (is_in_place && writes_overlap(operands, selves.size())) return std::nullopt;

  const size_t input_count = operands.size();
  c10::List<at::Tensor> results;
  for (const c10::IValue& value : selves) {
    const at::Tensor& self = value.toTensor();
    if (is_in_place) {
      self.unsafeGetTensorImpl()->bump_version();  // Autograd leaves that to these kernels.
      operands.push_back(flat_region(self, Region::Needs::kNothing));
    } else {
      results.push_back(at::empty_like(self));
      operands.push_back(flat_region(results.get(results.size() - 1), Region::Needs::kNothing));
    }
  }
  if (!kernel.launch(operands, input_count, scalars)) return std::nullopt;
  return is_in_place ? Forward{} : Forward{{std::move(results)}};
}

MYDEV_ON_ACTIVATE(kKernels) {
  for (const Formula& formula : kFormulas) {
    for (const bool is_in_place : {false, true}) {
      register_native(
          std::string("_foreach_") + formula.op + (is_in_place ? "_" : "") + formula.overload,
          [=](Arguments all) { return run_formula(formula.kernel, is_in_place, all); },
          formula.kernel, {.is_made_of_other_ops = true});
    }
  }
}

}  // namespace
}  // namespace mydev
