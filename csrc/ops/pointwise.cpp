// Pointwise ops. The driver is asked for each by the op's own name, so a new one needs nothing
// here.

#include <ATen/TensorIterator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>

#include <cfloat>

#include "ops/native.h"
#include "ops/pointwise.h"

namespace mydev {
namespace {

struct Inputs {
  c10::SmallVector<at::Tensor, 4> tensors;
  c10::SmallVector<MydevScalar, 4> scalars;
};

// The CPU's kernel raises for the others, or computes in another dtype.
bool is_ordinary(const at::Scalar& number) {
  if (number.isBoolean() || number.isComplex() || number.isSymbolic()) return false;
  return !std::isfinite(number.toDouble()) || std::abs(number.toDouble()) <= FLT_MAX;
}

// A number from the CPU becomes a 0-d tensor on the device, so that drivers have one kind of input.
Maybe as_input(const at::Tensor& tensor, const at::Tensor& like) {
  if (!tensor.is_cpu()) {
    const bool fits = is_plain_operand(tensor, like) && tensor.dtype() == like.dtype();
    return fits ? Maybe(tensor) : std::nullopt;
  }
  // In half precision it would be rounded, which on the CPU it is not.
  const bool keeps_dtype = like.dim() != 0 || tensor.unsafeGetTensorImpl()->is_wrapped_number();
  if (!keeps_dtype || like.itemsize() < 4 || !is_ordinary(tensor.item())) return std::nullopt;
  return at::full({}, tensor.item(), like.options());
}

std::optional<Inputs> inputs_of(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& like) {
  Inputs inputs;
  for (const c10::IValue& value : arguments) {
    if (!value.isTensor()) {
      if (!is_ordinary(value.toScalar())) return std::nullopt;
      inputs.scalars.push_back({.real = value.toScalar().toDouble()});
    } else if (const Maybe input = as_input(value.toTensor(), like)) {
      inputs.tensors.push_back(*input);
    } else {
      return std::nullopt;
    }
  }
  return inputs;
}

Maybe run(const char* name, bool in_place, c10::ArrayRef<c10::IValue> arguments) {
  const auto first = std::ranges::find_if(arguments, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_privateuseone();
  });
  const at::Tensor& like = first->toTensor();
  const Kernel kernel(name, like);
  if (!kernel || !like.is_floating_point()) return std::nullopt;
  const std::optional<Inputs> inputs = inputs_of(arguments, like);
  if (!inputs) return std::nullopt;

  // The iterator broadcasts, checks for overlap, and lays the result out as the CPU would.
  const at::Tensor given = in_place ? like : at::Tensor();
  at::TensorIteratorConfig config;
  config.add_output(given);
  for (const at::Tensor& input : inputs->tensors) config.add_const_input(input);
  const at::TensorIterator iterator = config.build();
  launch_pointwise(kernel, iterator, inputs->scalars);
  return iterator.output();
}

bool takes_tensors_and_numbers(const c10::FunctionSchema& schema) {
  return schema.returns().size() == 1 &&
         std::ranges::all_of(schema.arguments(), [](const c10::Argument& argument) {
           const c10::TypeKind kind = argument.type()->kind();
           return !argument.is_out() &&
                  (kind == c10::TypeKind::TensorType || kind == c10::TypeKind::NumberType ||
                   kind == c10::TypeKind::FloatType);
         });
}

// Whether it has a derivative formula of its own, and no kernel for the device yet.
bool is_free(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return (op.hasKernelForDispatchKey(CPU) ||
          op.hasKernelForDispatchKey(CompositeExplicitAutograd)) &&
         !op.hasKernelForDispatchKey(PrivateUse1);
}

MYDEV_ON_ACTIVATE(kPointwise) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& functional : dispatcher.getAllOpNames()) {
    if (functional.getNamespace() != "aten" || functional.name.ends_with('_')) continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(functional);
    if (!op || !op->hasTag(at::Tag::pointwise) || !takes_tensors_and_numbers(op->schema()))
      continue;
    const std::string name = c10::toString(functional).substr(std::strlen("aten::"));
    if (!driver_has_kernel(name.c_str())) continue;

    for (const bool in_place : {false, true}) {
      const c10::OperatorName form(functional.name + (in_place ? "_" : ""),
                                   functional.overload_name);
      const std::optional<c10::OperatorHandle> found = dispatcher.findSchema(form);
      if (!found || !is_free(*found)) continue;
      register_native(
          c10::toString(form).substr(std::strlen("aten::")),
          [=](auto arguments) { return run(name.c_str(), in_place, arguments); }, nullptr);
    }
  }
}

}  // namespace

void launch_pointwise(const Kernel& kernel, const at::TensorIteratorBase& iterator,
                      c10::ArrayRef<MydevScalar> scalars) {
  // The iterator has merged what dimensions it can, and has the fastest first.
  const std::vector<int64_t> sizes(iterator.shape().rbegin(), iterator.shape().rend());
  c10::SmallVector<at::Tensor, 4> operands;
  for (int i = 0; i < iterator.ntensors(); ++i) {
    std::vector<int64_t> strides(iterator.strides(i).rbegin(), iterator.strides(i).rend());
    for (int64_t& stride : strides) stride /= iterator.element_size(i);
    operands.push_back(iterator.tensor(i).as_strided(sizes, strides));
  }
  kernel.launch(at::TensorList(operands).slice(1), operands[0], scalars);
}

}  // namespace mydev
