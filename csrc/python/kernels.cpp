// Kernels and decompositions that are written in Python, and their launches of a driver's kernels.

#include <ATen/core/LegacyTypeDispatch.h>

#include "ops/comparison.h"
#include "ops/native.h"
#include "ops/random.h"
#include "python/bindings.h"
#include "python/values.h"

namespace mydev {
namespace {

bool is_declined(py::handle results) {
  return results.ptr() == Py_NotImplemented;
}

// Python's functions are never released.
py::handle python_decompose;

bool decompose_in_python(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const py::gil_scoped_acquire gil;
  const auto arguments =
      arguments_to_python(schema, torch::jit::last(stack, schema.arguments().size()));
  if (!arguments) return false;
  const std::string name = c10::toString(op.operator_name());
  const Comparison compare =
      start_comparison(name, torch::jit::last(stack, schema.arguments().size()), {});
  const py::object results = python_decompose(name, *arguments);
  if (is_declined(results)) return false;
  torch::jit::drop(stack, schema.arguments().size());
  std::vector<c10::IValue> values = results_from_python(schema, results);
  if (compare) compare(one_or_all(values));
  std::ranges::move(values, std::back_inserter(stack));
  return true;
}

void add_python_kernel(const std::string& name, const std::string& overload, py::function forward,
                       std::optional<py::function> backward) {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  const auto run = [op, function = forward.release()](Arguments all) -> std::optional<Forward> {
    const py::gil_scoped_acquire gil;
    const auto arguments = arguments_to_python(op.schema(), all);
    if (!arguments) return std::nullopt;
    const py::object results = function(*arguments);
    if (is_declined(results)) return std::nullopt;
    return Forward{results_from_python(op.schema(), results)};
  };
  BackwardFunction differentiate;
  if (backward) {
    differentiate = [op, function = backward->release()](const Backward& call,
                                                         Arguments all) -> std::optional<Tensors> {
      const py::gil_scoped_acquire gil;
      const py::object results =
          function(call.grads, arguments_to_python(op.schema(), all).value());
      if (is_declined(results)) return std::nullopt;
      Tensors grads;
      for (const py::handle grad : results)
        grads.push_back(grad.is_none() ? at::Tensor() : grad.cast<at::Tensor>());
      for (size_t i = 0; i < grads.size(); ++i) {
        if (!call.wanted.at(i)) grads[i].reset();
      }
      return grads;
    };
  }
  add_package_kernel(c10::toString(op.operator_name()), run, differentiate);
}

bool launch_from_python(const std::string& name, const std::vector<Maybe>& inputs,
                        const std::vector<Maybe>& outputs,
                        const std::vector<std::variant<int64_t, double, std::string>>& numbers) {
  const auto or_absent = [](const Maybe& tensor) { return tensor.value_or(at::Tensor()); };
  const Tensors reads = c10::fmap(inputs, or_absent), writes = c10::fmap(outputs, or_absent);
  std::vector<MydevScalar> scalars;
  for (const auto& number : numbers) {
    scalars.push_back(number.index() == 0   ? MydevScalar{.integer = std::get<0>(number)}
                      : number.index() == 1 ? MydevScalar{.real = std::get<1>(number)}
                                            : MydevScalar{.text = lasting(std::get<2>(number))});
  }
  Tensors all = reads;
  all.insert(all.end(), writes.begin(), writes.end());
  const auto first = std::ranges::find_if(all, &at::Tensor::defined);
  TORCH_CHECK_VALUE(first != all.end(), "a launch of ", name, " needs a tensor among its operands");
  return Kernel(lasting(name), *first).launch(reads, writes, scalars);
}

}  // namespace

void bind_kernels(py::module_& m) {
  m.def("decompose_with", [](py::function decompose) {
    python_decompose = decompose.release();
    callbacks::decompose = decompose_in_python;
  });
  m.def("add_kernel", add_python_kernel);
  m.def("launch", launch_from_python, py::call_guard<py::gil_scoped_release>());
  m.def("random_key", random_key, py::call_guard<py::gil_scoped_release>());
  m.def("kernel_names", kernel_names);
}

}  // namespace mydev
