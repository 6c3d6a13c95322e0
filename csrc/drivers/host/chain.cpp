#include "drivers/host/chain.h"

#include <span>

#include "drivers/host/parallel.h"

namespace host {
namespace {

constexpr int64_t kPart = 512;  // Values of one tensor.

size_t tensors_in(const Arguments& arguments) {
  return arguments.scalars.size();
}

int64_t length_of(const Arguments& arguments, size_t tensor) {
  return arguments.operands[tensor].sizes[0];
}

// Whether operands that share memory share all of it, and are those of one tensor.
bool parts_are_independent(std::span<const Call> calls) {
  struct Bytes {
    const char *begin, *end;
    size_t tensor;
    auto operator<=>(const Bytes&) const = default;
  };
  std::vector<Bytes> all;
  for (const auto& [kernel, arguments] : calls) {
    for (size_t i = 0; i < arguments.operands.size(); ++i) {
      const Operand& operand = arguments.operands[i];
      const int64_t size = operand.sizes[0] * item_size(operand.dtype);
      all.push_back({operand.data, operand.data + size, i % tensors_in(arguments)});
    }
  }
  std::ranges::sort(all);
  const auto clash = [](const Bytes& a, const Bytes& b) { return a != b && b.begin < a.end; };
  return std::ranges::adjacent_find(all, clash) == all.end();
}

// The threads share out the parts, whichever tensors they are in.
void run_by_parts(std::span<const Call> calls) {
  const Arguments& first = calls[0].arguments;
  const auto parts_of = [&](size_t tensor) {
    return (length_of(first, tensor) + kPart - 1) / kPart;
  };
  int64_t parts = 0;
  for (size_t tensor = 0; tensor < tensors_in(first); ++tensor) parts += parts_of(tensor);
  parallel_for(parts, 32768 / kPart, [&](int64_t begin, int64_t end) {
    for (size_t tensor = 0; end > 0; ++tensor) {
      const int64_t stop = std::min(end * kPart, length_of(first, tensor));
      for (int64_t at = std::max<int64_t>(begin, 0) * kPart; at < stop; at += kPart) {
        for (const auto& [kernel, arguments] : calls) {
          kernel->run_part(arguments, tensor, at, std::min(kPart, stop - at));
        }
      }
      begin -= parts_of(tensor), end -= parts_of(tensor);
    }
  });
}

}  // namespace

bool Chain::add(MydevKernel kernel, Arguments& arguments) {
  if (!calls_.empty()) {
    const Arguments& first = calls_[0].arguments;
    if (tensors_in(arguments) != tensors_in(first)) return false;
    for (size_t tensor = 0; tensor < tensors_in(first); ++tensor) {
      if (length_of(arguments, tensor) != length_of(first, tensor)) return false;
    }
  }
  calls_.push_back({kernel, std::move(arguments)});
  return true;
}

void Chain::run() const {
  if (calls_.size() == 1 || parts_are_independent(calls_)) return run_by_parts(calls_);
  for (const Call& call : calls_) run_by_parts({&call, 1});
}

}  // namespace host
