#include "python/values.h"

#include <torch/csrc/DynamicTypes.h>

namespace mydev {
namespace {

c10::IValue from_python(const c10::TypePtr& type, py::handle value) {
  using enum c10::TypeKind;
  switch (type->kind()) {
    case TensorType:
      return value.is_none() ? at::Tensor() : value.cast<at::Tensor>();
    case OptionalType:
      return value.is_none() ? c10::IValue() : from_python(type->containedType(0), value);
    case ListType: {
      c10::impl::GenericList items(type->containedType(0));
      for (const py::handle item : value)
        items.push_back(from_python(type->containedType(0), item));
      return items;
    }
    default:
      if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
      if (type->kind() != FloatType && py::isinstance<py::int_>(value))
        return value.cast<int64_t>();
      return value.cast<double>();
  }
}

}  // namespace

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return py::none();
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_number ? to_python(tensor.item()) : py::cast(tensor);
  }
  if (value.isList()) {
    py::list items;
    for (const c10::IValue& item : value.toListRef()) items.append(to_python(item));
    return items;
  }
  if (value.isNone()) return py::none();
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isUnsigned()) return py::int_(value.toUInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isComplexDouble()) return py::cast(value.toComplexDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return py::cast(value.toDevice());
  if (value.isGenerator()) return py::cast(value.toGenerator());
  TORCH_CHECK_NOT_IMPLEMENTED(false, "Python can't be given an argument of type ", value.tagKind());
}

std::optional<py::list> arguments_to_python(const c10::FunctionSchema& schema,
                                            c10::ArrayRef<c10::IValue> arguments) {
  using enum c10::TypeKind;
  py::list items;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    c10::TypePtr type = schema.arguments()[i].real_type();
    if (type->kind() == OptionalType && !value.isNone()) type = type->containedType(0);
    if (type->kind() == ScalarTypeType) {
      items.append(
          py::handle(reinterpret_cast<PyObject*>(torch::getTHPDtype(value.toScalarType()))));
    } else if (type->kind() == LayoutType) {
      items.append(py::handle(reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout()))));
    } else if (type->kind() == MemoryFormatType) {
      items.append(value.toMemoryFormat());
    } else if (value.isStorage() || value.isStream() || value.isObject() || value.isTuple() ||
               value.isGenericDict()) {
      return std::nullopt;
    } else {
      items.append(to_python(value));
    }
  }
  return items;
}

std::vector<c10::IValue> results_from_python(const c10::FunctionSchema& schema,
                                             py::handle results) {
  const std::vector<c10::Argument>& returns = schema.returns();
  std::vector<c10::IValue> values;
  try {
    const bool are_several = returns.size() > 1;
    if (are_several && (!py::isinstance<py::tuple>(results) || py::len(results) != returns.size()))
      throw py::cast_error();
    for (size_t i = 0; i < returns.size(); ++i) {
      values.push_back(
          from_python(returns[i].type(), are_several ? results[py::int_(i)] : results));
    }
  } catch (const py::cast_error&) {
    TORCH_CHECK_TYPE(false, "a kernel returned a ", Py_TYPE(results.ptr())->tp_name,
                     " that does not fit ", schema);
  }
  return values;
}

}  // namespace mydev
