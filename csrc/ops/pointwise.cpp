// One call of a pointwise kernel: its dtypes, its broadcasting and its numbers.

#include "ops/pointwise.h"

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/full.h>

namespace mydev {
namespace {

bool is_on_device(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().is_privateuseone();
}

bool is_mask(const c10::Argument& argument) {
  return argument.name() == "condition" || argument.name() == "mask";
}

// Each op has rules of its own for the dtypes that it takes and gives, and for its numbers. The
// CPU's kernel applies them here, to tensors of one element. None if it refuses the call.
std::optional<at::ScalarType> result_dtype(const c10::OperatorHandle& op, Arguments inputs,
                                           bool as_if_floats = false) {
  torch::jit::Stack stack = inputs.vec();
  for (size_t i = 0; i < stack.size(); ++i) {
    if (!is_on_device(stack[i])) continue;
    const at::Tensor& tensor = inputs[i].toTensor();
    const bool changes = as_if_floats && !is_mask(op.schema().arguments()[i]);
    stack[i] = at::full(at::DimVector(tensor.dim() != 0, 1), 1,
                        at::dtype(changes ? at::kFloat : tensor.scalar_type()));
  }
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return stack[0].isTensor() ? std::optional(stack[0].toTensor().scalar_type()) : std::nullopt;
}

at::ScalarType common_dtype(Arguments inputs) {
  at::native::ResultTypeState state;
  for (const c10::IValue& value : inputs) {
    state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                             : at::native::update_result_type_state(value.toScalar(), state);
  }
  return at::native::result_type(state);
}

// Ops differ in what they do with a number that the dtype can't hold.
bool holds(at::ScalarType dtype, const at::Scalar& number) {
  if (number.isBoolean()) return true;
  if (c10::isFloatingType(dtype)) {
    return is_ordinary(number) &&
           !(dtype == at::kHalf && c10::overflows<at::Half>(number.toDouble()));
  }
  if (!number.isIntegral(false) || number.type() == at::kUInt64) return false;
  const int64_t value = number.toLong();
  if (dtype == at::kBool || dtype == at::kByte)
    return value >= 0 && value <= (dtype == at::kBool ? 1 : 255);
  const int64_t high_bits = value >> (8 * c10::elementSize(dtype) - 1);
  return high_bits == 0 || high_bits == -1;
}

// It broadcasts, checks for overlap, and lays a new output out as the CPU would.
at::TensorIterator iterate(const at::Tensor& output, at::ScalarType dtype, at::TensorList inputs) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).add_owned_output(output);
  if (!output.defined()) config.declare_static_dtype_and_device(dtype, inputs[0].device());
  for (const at::Tensor& input : inputs) config.add_owned_const_input(input);
  return config.build();
}

}  // namespace

Maybe Pointwise::run(Arguments arguments) const {
  const Arguments inputs = arguments.slice(0, arguments.size() - (form == Form::kOut));
  const auto first = std::ranges::find_if(inputs, is_on_device);
  if (first == inputs.end() || !std::ranges::all_of(arguments, [&](const c10::IValue& value) {
        return !is_on_device(value) || is_plain_operand(value.toTensor(), first->toTensor());
      })) {
    return std::nullopt;
  }
  const at::Tensor& like = first->toTensor();
  const std::optional<at::ScalarType> result = result_dtype(functional, inputs);
  if (!result || c10::isComplexType(*result) || abi_dtype(*result) == MYDEV_ABSENT)
    return std::nullopt;
  const at::Tensor output = form == Form::kFunctional ? at::Tensor()
                            : form == Form::kOut      ? arguments.back().toTensor()
                                                      : inputs[0].toTensor();
  if (output.defined() && output.scalar_type() != *result &&
      !(form == Form::kInPlace && output.is_floating_point() && can_cast(output, *result))) {
    return std::nullopt;
  }

  const std::vector<c10::Argument>& parameters = of_kernel.schema().arguments();
  const auto takes_tensor = [&](size_t i) {
    return parameters[i].type()->kind() == c10::TypeKind::TensorType;
  };
  const bool is_predicate =
      *result == at::kBool && result_dtype(functional, inputs, /*as_if_floats=*/true) == at::kBool;
  const at::ScalarType common = is_predicate ? common_dtype(inputs) : *result;

  // Halves are widened if the driver has no kernel for them, or if a number would be rounded to
  // one.
  bool widens = !Kernel(kernel, like.device(), common);
  const auto is_number = [&](size_t i) {
    if (!is_on_device(inputs[i])) return true;
    const at::Tensor& tensor = inputs[i].toTensor();
    return !is_predicate && tensor.dim() == 0 && tensor.itemsize() > 2;
  };
  for (size_t i = 0; i < inputs.size(); ++i) widens |= takes_tensor(i) && is_number(i);
  widens &= c10::isReducedFloatingType(common) && std::strcmp(kernel, "nextafter") != 0;
  const at::ScalarType dtype = widens ? at::kFloat : common;
  const Kernel found(kernel, like.device(), dtype);
  if (!found || !has_dtype(like.device().index(), dtype)) return std::nullopt;

  // A comparison rounds its number to the dtype, to infinity if need be.
  const at::ScalarType holder = is_predicate && widens ? dtype : common;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::IValue& value = inputs[i];
    const bool fits =
        is_mask(parameters[i]) ? is_on_device(value) && value.toTensor().dtype() == at::kBool
        : is_on_device(value)
            ? can_cast(value.toTensor(), common) && can_cast(value.toTensor(), dtype)
        : value.isTensor() ? value.toTensor().dim() == 0 && holds(holder, value.toTensor().item())
                           : holds(holder, value.toScalar());
    if (!fits) return std::nullopt;
  }

  c10::SmallVector<at::Tensor, 4> given, converted;
  c10::SmallVector<MydevScalar, 4> scalars;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::IValue& value = inputs[i];
    if (is_on_device(value)) {
      given.push_back(value.toTensor());
      const at::Tensor& x = given.back();
      converted.push_back(is_mask(parameters[i]) ? x : (is_number(i) ? x : x.to(common)).to(dtype));
      continue;
    }
    at::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
    if (is_predicate && widens) number = at::full({}, number, dtype).to(common).item();
    if (takes_tensor(i)) {  // So that drivers have one kind of input.
      converted.push_back(at::full({}, number, like.options().dtype(dtype)));
    } else if (c10::isFloatingType(dtype)) {
      scalars.push_back({.real = number.toDouble()});
    } else {
      scalars.push_back({.integer = number.toLong()});
    }
  }

  at::Tensor target = iterate(output, *result, given).output();
  // masked_fill alone makes a contiguous result.
  if (!output.defined() && std::strncmp(kernel, "masked_fill", 11) == 0)
    target = new_result(target.sizes(), target);
  const at::ScalarType computed = is_predicate ? at::kBool : dtype;
  const bool is_direct = target.scalar_type() == computed;
  const at::TensorIterator iterator =
      iterate(is_direct ? target : at::Tensor(), computed, converted);
  if (!found.launch(iterator, scalars)) return std::nullopt;
  return is_direct ? target : target.copy_(iterator.output());
}

}  // namespace mydev
