// The one way to give an op a kernel of the device's own. docs/forking.md has examples.
//
//   static Maybe cumsum(const at::Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype);
//   MYDEV_NATIVE("cumsum", cumsum, "cumsum");
//
// The macro takes the op (like add.Tensor, or with its namespace if that is not aten), a function,
// a kernel without which the driver does not get the op (or nullptr), and then any members of
// NativeOptions.
//
// The function takes the schema's arguments, with std::vector for a list, and an undefined tensor
// for a missing one. It returns an optional of the op's result, which is a tuple if there are
// several. It returns std::nullopt to decline, also for invalid arguments. The call then takes the
// bridge, or torch's decomposition if the op is composite, and these raise torch's own errors.
#pragma once

#include <cfloat>
#include <cmath>

#include "autograd/override.h"
#include "core/activation.h"
#include "ops/kernel.h"

namespace mydev {

using Maybe = std::optional<at::Tensor>;

// What a function returns in place of its Result, to keep more than its inputs for backward.
template <class Result>
struct Saving {
  Result result;
  Tensors saved;
};

// Whether a number is real and within float32's range. For others, the CPU's kernel may raise,
// compute in another dtype, or see a zero.
inline bool is_ordinary(const at::Scalar& number) {
  if (number.isBoolean() || number.isComplex() || number.isSymbolic()) return false;
  const double size = std::abs(number.toDouble());
  return !std::isnormal(size) || (size >= FLT_MIN && size <= FLT_MAX);
}

namespace detail {

template <class T>
decltype(auto) unbox(const c10::IValue& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    static const at::Tensor missing;
    return value.isNone() ? missing : value.toTensor();
  } else {
    return value.to<T>();
  }
}

template <class... Parameters>
auto call_unboxed(auto function, Arguments arguments, const auto&... first) {
  TORCH_CHECK(arguments.size() == sizeof...(Parameters), "a native op's function takes ",
              sizeof...(Parameters), " arguments, but its schema has ", arguments.size());
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return function(first..., unbox<std::decay_t<Parameters>>(arguments[kIndex])...);
  }(std::index_sequence_for<Parameters...>());
}

template <class Result>
std::optional<Forward> box(Result result) {
  if constexpr (requires { result.has_value(); }) {
    return result ? box(*std::move(result)) : std::nullopt;
  } else if constexpr (requires { result.saved; }) {
    return Forward{box(std::move(result.result))->results, std::move(result.saved)};
  } else if constexpr (requires { std::tuple_size<Result>::value; }) {
    return std::apply([](auto&... items) { return Forward{{c10::IValue(items)...}}; }, result);
  } else {
    return Forward{{c10::IValue(std::move(result))}};
  }
}

}  // namespace detail

struct ForwardFunction : std::function<std::optional<Forward>(Arguments)> {
  using function::function;
  template <class Result, class... Parameters>
  ForwardFunction(Result (*f)(Parameters...))
      : function([f](Arguments all) {
          return detail::box(detail::call_unboxed<Parameters...>(f, all));
        }) {}
};

struct BackwardFunction : std::function<std::optional<Tensors>(const Backward&, Arguments)> {
  using function::function;
  template <class... Parameters>
  BackwardFunction(std::optional<Tensors> (*f)(const Backward&, Parameters...))
      : function([f](const Backward& call, Arguments all) {
          return detail::call_unboxed<Parameters...>(f, all, call);
        }) {}
};

struct NativeOptions {
  // Takes the declined calls in place of the bridge or the decomposition. It can't decline.
  ForwardFunction otherwise{};
  // If torch's kernel only calls other ops, the declined calls take it with the device's tensors.
  bool is_made_of_other_ops = false;

  // The rest are for a composite op. Without a backward, its calls that need a gradient decompose.
  // It takes a Backward and then the schema's arguments, and returns a gradient for each input
  // (undefined where it is not wanted). If it declines, autograd differentiates the decomposition.
  BackwardFunction backward{};
  // What backward gets for the inputs: tensors with which the op has the same derivatives.
  // `has_hooks` if saved-tensor hooks get them, which may round them.
  Tensors (*inputs_for_backward)(const Tensors& inputs, bool has_hooks) = nullptr;
  Node node = nullptr;  // node<Name>, of autograd/node.h.
};

void register_native(const std::string& op, ForwardFunction forward, const char* needs,
                     NativeOptions options = {});
// A vendor's package calls this before activation, with the op's full name. Its kernel is tried
// before that of this folder, and replaces it if the op is composite.
void add_package_kernel(const std::string& op, ForwardFunction forward, BackwardFunction backward);
// Their full names, like aten::add.Tensor.
const std::vector<std::string>& native_ops();

}  // namespace mydev

#define MYDEV_NATIVE(op, function, needs, ...)           \
  MYDEV_ON_ACTIVATE(kKernels) {                          \
    register_native(op, function, needs, {__VA_ARGS__}); \
  }                                                      \
  static_assert(true)
