#include "bridge/unboxed.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "bridge/bridge.h"
#include "bridge/host_call.h"
#include "core/stand_in.h"
#include "core/stream.h"
#include "core/stream_lock.h"
#include "memory/allocator.h"
#include "memory/regions.h"
#include "memory/snapshot.h"

namespace mydev {
namespace {

using at::Scalar;
using at::Tensor;

// The predicate keeps it a loop; for so few numbers, a call of memcmp costs more.
bool are_equal(at::IntArrayRef a, at::IntArrayRef b) {
  return std::ranges::equal(a, b, [](int64_t x, int64_t y) { return x == y; });
}

// A thread's CPU tensors, each with a storage of its own, which every call points at its operands.
class Aliases {
 public:
  Aliases() {
    const c10::InferenceMode normal_tensors(false);
    for (Tensor& alias : aliases_) {
      alias = at::detail::make_tensor<c10::TensorImpl>(
          c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr()),
          c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>());
    }
  }

  const Tensor& host_alias(size_t position, const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    const Range range = range_of(tensor);
    const c10::DataPtr& data = tensor.storage().data_ptr();
    char* const host = locate(data, range.size).on_host() +
                       (static_cast<const char*>(range.address) - static_cast<char*>(data.get()));

    const Tensor& alias = aliases_[position];
    c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
    c10::StorageImpl& storage = *impl.unsafe_storage().unsafeGetStorageImpl();
    storage.set_data_ptr_noswap({host, c10::DeviceType::CPU});
    storage.set_nbytes(range.size);
    if (impl.dtype() != tensor.dtype()) impl.set_storage_and_dtype(impl.storage(), tensor.dtype());
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    if (!are_equal(impl.sizes(), sizes) || !are_equal(impl.strides(), strides)) {
      impl.set_sizes_and_strides(sizes, strides);
    }
    return alias;
  }

  const Scalar& host_alias(size_t, const Scalar& number) { return number; }

  bool are_in_use = false;  // A finalizer may run an op in the middle of another.

 private:
  std::array<Tensor, 3> aliases_;
};

Aliases& thread_aliases() {
  thread_local Aliases aliases;
  return aliases;
}

bool fits(const Tensor& tensor, c10::Device device) {
  if (tensor.is_cpu()) return tensor.dim() == 0;
  return tensor.device() == device && tensor.numel() != 0 && is_plain(tensor);
}

bool fits(const Scalar&, c10::Device) {
  return true;
}

// Whether the CPU would convert an operand into a temporary; see Note [A card's memory].
bool is_converted(const Tensor& tensor, const Tensor& self) {
  return tensor.dim() != 0 && tensor.dtype() != self.dtype();
}

bool is_converted(const Scalar&, const Tensor&) {
  return false;
}

// The CPU's check for overlap needs the two aliases to have one storage.
bool shares_memory(const Tensor& tensor, const Tensor& self) {
  return tensor.storage().is_alias_of(self.storage());
}

bool shares_memory(const Scalar&, const Tensor&) {
  return false;
}

template <bool kInPlace, class... Others>
class Unboxed {
 public:
  using Self = std::conditional_t<kInPlace, Tensor&, const Tensor&>;
  using Result = std::conditional_t<kInPlace, Tensor&, Tensor>;

  static torch::CppFunction make(const c10::OperatorHandle& op) {
    return torch::CppFunction([kernel = Unboxed(op)](Self self, const Others&... others) -> Result {
      return kernel.run(std::index_sequence_for<Others...>(), self, others...);
    });
  }

 private:
  explicit Unboxed(const c10::OperatorHandle& op)
      : op_(op.typed<Result(Self, const Others&...)>()) {}

  template <size_t... kIndex>
  Result run(std::index_sequence<kIndex...>, Self self, const Others&... others) const {
    Aliases& aliases = thread_aliases();
    const c10::Device device = self.device();
    // Errors and observers are the boxed path's business.
    if (launches_are_observed() || aliases.are_in_use || !self.is_privateuseone() ||
        !fits(self, device) || !(fits(others, device) && ...) ||
        (kInPlace && (shares_memory(others, self) || ...)) ||
        (counts_as_card && (!self.is_floating_point() || (is_converted(others, self) || ...))))
        [[unlikely]] {
      return run_boxed(self, others...);
    }

    if (kInPlace && snapshots_exist()) before_write(range_of(self));
    const c10::Stream stream = current_stream(device.index());
    const StreamLock lock(stream, StreamLock::When::kStreamIsIdle);
    aliases.are_in_use = true;
    const auto done = c10::make_scope_exit([&] { aliases.are_in_use = false; });
    const Redirect redirect(stream);
    Result result = op_.redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   const_cast<Tensor&>(aliases.host_alias(0, self)),
                                   aliases.host_alias(1 + kIndex, others)...);
    if constexpr (kInPlace) {
      return self;
    } else {
      if (relabel(result, device)) return result;
      return HostCall(stream).as_device_tensor(std::move(result));
    }
  }

  [[gnu::noinline]] Result run_boxed(Self self, const Others&... others) const {
    torch::jit::Stack stack;
    torch::jit::push(stack, self, others...);
    run_bridged(op_, signature_->of(op_), stack);
    if constexpr (kInPlace) {
      return self;
    } else {
      return std::move(stack[0]).toTensor();
    }
  }

  c10::TypedOperatorHandle<Result(Self, const Others&...)> op_;
  std::shared_ptr<LazySignature> signature_ = std::make_shared<LazySignature>();
};

template <class... Others>
torch::CppFunction make(const c10::OperatorHandle& op) {
  return op.schema().is_mutable() ? Unboxed<true, Others...>::make(op)
                                  : Unboxed<false, Others...>::make(op);
}

}  // namespace

std::optional<torch::CppFunction> unboxed_kernel(const c10::OperatorHandle& op) {
  // The boxed path stages operands, tries decompositions, and reports fallbacks.
  if (!driver_maps_memory() || callbacks::decompose != nullptr ||
      settings().fallback != Fallback::kAllow || !op.hasTag(at::Tag::pointwise) ||
      op.schema().returns().size() != 1 ||
      op.schema().returns()[0].type()->kind() != c10::TypeKind::TensorType) {
    return std::nullopt;
  }
  std::string kinds;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const c10::TypeKind kind = argument.type()->kind();
    const c10::AliasInfo* alias = argument.alias_info();
    if (alias != nullptr && !(kinds.empty() && alias->isWrite())) return std::nullopt;
    kinds += kind == c10::TypeKind::TensorType   ? 'T'
             : kind == c10::TypeKind::NumberType ? 'n'
                                                 : '?';
  }
  if (kinds == "T") return make<>(op);
  if (kinds == "Tn") return make<Scalar>(op);
  if (kinds == "TT") return make<Tensor>(op);
  if (kinds == "TTn") return make<Tensor, Scalar>(op);
  if (kinds == "TTTn") return make<Tensor, Tensor, Scalar>(op);
  return std::nullopt;
}

}  // namespace mydev
