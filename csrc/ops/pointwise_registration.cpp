// The driver is asked for each pointwise op by the op's own name, so a new one needs nothing here.

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "ops/pointwise.h"

namespace mydev {
namespace {

using Form = Pointwise::Form;

bool takes_tensors_and_numbers(const c10::FunctionSchema& schema) {
  return schema.returns().size() == 1 && !schema.is_mutable() &&
         std::ranges::all_of(schema.arguments(), [](const c10::Argument& argument) {
           const c10::TypeKind kind = argument.type()->kind();
           return kind == c10::TypeKind::TensorType || kind == c10::TypeKind::NumberType ||
                  kind == c10::TypeKind::FloatType;
         });
}

// An op's arguments but `out`, with T for a tensor and n for a number.
std::string kinds_of(const c10::OperatorHandle& op) {
  std::string kinds;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const c10::TypeKind kind = argument.type()->kind();
    const bool is_number = kind == c10::TypeKind::NumberType || kind == c10::TypeKind::FloatType;
    if (!argument.is_out())
      kinds += kind == c10::TypeKind::TensorType ? 'T' : is_number ? 'n' : '?';
  }
  return kinds;
}

Form form_of(const c10::FunctionSchema& schema) {
  return !schema.is_mutable()                 ? Form::kFunctional
         : schema.arguments().back().is_out() ? Form::kOut
                                              : Form::kInPlace;
}

// If not, it is composite, and a kernel serves only the calls that need no gradient.
bool has_own_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

std::string short_name(const c10::OperatorHandle& op) {
  return c10::toString(op.operator_name()).substr(std::strlen("aten::"));
}

// The overloads of one name, in place or not.
void register_family(const std::vector<c10::OperatorHandle>& family) {
  std::vector<std::pair<c10::OperatorHandle, const char*>> kernels;
  for (const c10::OperatorHandle& op : family) {
    const bool is_pointwise = op.hasTag(at::Tag::pointwise) || short_name(op) == "floor_divide";
    if (is_pointwise && takes_tensors_and_numbers(op.schema()) &&
        driver_has_kernel(short_name(op).c_str())) {
      kernels.emplace_back(op, lasting(short_name(op)));
    }
  }
  if (kernels.empty()) return;
  for (const c10::OperatorHandle& op : family) {
    const std::string kinds = kinds_of(op);
    const auto functional = std::ranges::find_if(family, [&](const c10::OperatorHandle& other) {
      return !other.schema().is_mutable() && kinds_of(other) == kinds;
    });
    if (functional == family.end() || op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1))
      continue;
    // The op's own kernel comes before one that takes a tensor for its number.
    std::vector<Pointwise> ways;
    for (const auto& [of_kernel, name] : kernels) {
      const auto serves = [](char taken, char given) {
        return taken == given || (taken == 'T' && given == 'n');
      };
      if (!std::ranges::equal(kinds_of(of_kernel), kinds, serves)) continue;
      if (!has_own_kernel(op) && has_own_kernel(of_kernel)) continue;  // It calls that op anyway.
      ways.insert(kinds_of(of_kernel) == kinds ? ways.begin() : ways.end(),
                  {name, of_kernel, *functional, form_of(op.schema())});
    }
    if (ways.empty()) continue;
    register_native(
        short_name(op),
        [ways](Arguments all) -> std::optional<Forward> {
          for (const Pointwise& way : ways) {
            if (Maybe result = way.run(all)) return detail::box(*std::move(result));
          }
          return std::nullopt;
        },
        nullptr);
  }
}

MYDEV_ON_ACTIVATE(kPointwise) {
  std::map<std::string, std::vector<c10::OperatorHandle>> families;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (name.getNamespace() != "aten" || !op) continue;
    const bool is_in_place = name.name.ends_with('_') && !name.name.ends_with("__");
    families[name.name.substr(0, name.name.size() - is_in_place)].push_back(*op);
  }
  for (const auto& [name, family] : families) register_family(family);
}

}  // namespace
}  // namespace mydev
