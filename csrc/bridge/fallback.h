// What the user allows the bridge to do: MYDEV_FALLBACK and MYDEV_FORCE_FALLBACK.
#pragma once

#include <ATen/core/ivalue.h>

#include <string>

namespace mydev {

// Asked of each native op at activation: whether its kernel is to be passed over. If so, its
// fallbacks go unreported. The name is like aten::add_.Tensor.
bool force_fallback_if_named(const std::string& op);
// Where there are decompositions, that is any op that is named.
bool is_forced_to_fall_back(const std::string& op);
bool pattern_matches(const std::string& pattern, const std::string& op);

// Warns or throws before the op goes over the bridge, where the setting is not `allow`.
void note_fallback(const std::string& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace mydev
