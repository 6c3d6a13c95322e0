// Gathers, scatters and indexing. Each is one view of its tensor, with a stride of 0 wherever an
// index takes a dimension's place, and the indexed dimensions at the end.

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/full.h>

#include "ops/native.h"

namespace mydev {
namespace {

using OptionalTensors = std::vector<std::optional<at::Tensor>>;

struct Indexed {
  // `self` with this shape and these strides, and then its dimensions `dims`, each with an index.
  at::DimVector shape, strides, dims;
  Tensors indices;  // They broadcast to the shape.
  bool wraps = false;

  bool fits(const at::Tensor& self) const {
    return is_plain_operand(self, self) && shape.size() + dims.size() <= MYDEV_MAX_DIMS &&
           std::ranges::all_of(indices, [&](const at::Tensor& index) {
             return is_plain_operand(index, self) &&
                    (index.dtype() == at::kLong || index.dtype() == at::kInt);
           });
  }

  // The operands are `first`, the indices and `last`. One of the two is `self`.
  bool launch(const char* name, const at::Tensor& first, const at::Tensor& last,
              bool writes_self) const {
    using enum Region::Needs;
    const bool adds = std::string_view(name) == MYDEV_SCATTER_ADD;
    const auto typed = [&](const at::Tensor& tensor) { return adds ? tensor : as_bits(tensor); };
    const at::Tensor self = typed(writes_self ? last : first),
                     other = typed(writes_self ? first : last);
    const Kernel kernel(name, self);
    if (!kernel) return false;
    at::DimVector all_sizes = shape, all_strides = strides;
    for (const int64_t dim : dims) {
      all_sizes.push_back(self.size(dim));
      all_strides.push_back(self.stride(dim));
    }
    Region table =
        region_of(self.as_strided(all_sizes, all_strides), writes_self && !adds ? kNothing : kSome);
    table.may_keep_values = writes_self;

    Tensors longs;
    std::vector<Region> operands{writes_self ? region_of(other, kAll) : table};
    for (const at::Tensor& index : indices) {
      operands.push_back(region_of(longs.emplace_back(index.to(at::kLong).expand(shape)), kAll));
    }
    operands.push_back(writes_self ? table : region_of(other));
    return kernel.launch(operands, operands.size() - 1, {{.integer = wraps}});
  }

  Maybe read(const at::Tensor& self, const at::Tensor& output) const {
    return launch(MYDEV_GATHER, self, output, false) ? Maybe(output) : std::nullopt;
  }

  Maybe write(const at::Tensor& self, const at::Tensor& values, bool adds) const {
    const auto is_shared = [&](const at::Tensor& tensor) { return tensor.is_alias_of(self); };
    // The CPU's kernel has a fixed order.
    if (!are_plain_like(self, {values}) || is_shared(values) ||
        std::ranges::any_of(indices, is_shared) ||
        at::has_internal_overlap(self) == at::MemOverlap::Yes ||
        at::globalContext().deterministicAlgorithms() ||
        (adds && !self.is_floating_point() && self.dtype() != at::kLong)) {
      return std::nullopt;
    }
    return launch(adds ? MYDEV_SCATTER_ADD : MYDEV_SCATTER, values, self, true) ? Maybe(self)
                                                                                : std::nullopt;
  }
};

// As gather and scatter mean `dim` and `index`.
std::optional<Indexed> along(const at::Tensor& self, int64_t dim, const at::Tensor& index) {
  if (index.dim() != self.dim() || dim < -self.dim() || dim >= self.dim()) return std::nullopt;
  dim = (dim + self.dim()) % self.dim();
  for (int64_t other = 0; other < self.dim(); ++other) {
    if (other != dim && index.size(other) > self.size(other)) return std::nullopt;
  }
  Indexed indexed{at::DimVector(index.sizes()), at::DimVector(self.strides()), {dim}, {index}};
  indexed.strides[dim] = 0;
  return indexed.fits(self) ? std::optional(indexed) : std::nullopt;
}

// As self[indices] means them, if none is a mask.
std::optional<Indexed> advanced(const at::Tensor& self, const OptionalTensors& indices) {
  if (std::ssize(indices) > self.dim()) return std::nullopt;
  Indexed indexed{{}, {}, {}, {}, /*wraps=*/true};
  at::DimVector common;
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    if (dim >= std::ssize(indices) || !indices[dim] || !indices[dim]->defined()) {
      indexed.shape.push_back(self.size(dim));
      indexed.strides.push_back(self.stride(dim));
      continue;
    }
    if (!at::are_expandable(common, indices[dim]->sizes())) return std::nullopt;
    common = at::infer_size_dimvector(common, indices[dim]->sizes());
    indexed.dims.push_back(dim);
    // CUDA sends an index from the CPU too.
    const bool is_sent = indices[dim]->is_cpu() && indices[dim]->dtype() == at::kLong;
    indexed.indices.push_back(is_sent ? indices[dim]->to(self.device()) : *indices[dim]);
  }
  if (indexed.dims.empty()) return std::nullopt;
  // The indices' dimensions go where those of adjacent ones were, and else to the front.
  const bool are_adjacent = indexed.dims.back() - indexed.dims[0] + 1 == std::ssize(indexed.dims);
  const int64_t before = are_adjacent ? indexed.dims[0] : 0,
                after = std::ssize(indexed.shape) - before;
  indexed.shape.insert(indexed.shape.begin() + before, common.begin(), common.end());
  indexed.strides.insert(indexed.strides.begin() + before, common.size(), 0);
  if (!indexed.fits(self)) return std::nullopt;
  for (at::Tensor& index : indexed.indices) {
    for (int64_t i = 0; i < after; ++i) index = index.unsqueeze(-1);
  }
  return indexed;
}

Maybe gather_along(const at::Tensor& self, int64_t dim, const at::Tensor& index, bool) {
  const std::optional<Indexed> indexed = along(self, dim, index);
  return indexed ? indexed->read(self, new_result(index.sizes(), self)) : std::nullopt;
}

Maybe select_slices(const at::Tensor& self, int64_t dim, const at::Tensor& index) {
  if (index.dim() > 1 || dim < -self.dim() || dim >= self.dim()) return std::nullopt;
  at::DimVector shape(self.sizes()), strides(self.dim(), 0);
  dim = (dim + self.dim()) % self.dim();
  shape[dim] = index.numel();
  strides[dim] = index.dim() == 0 ? 0 : index.stride(0);
  return gather_along(self, dim, index.as_strided(shape, strides), false);
}

Maybe read_indexed(const at::Tensor& self, const OptionalTensors& indices) {
  const std::optional<Indexed> indexed = advanced(self, indices);
  if (!indexed) return std::nullopt;
  // The iterator lays the result out as the CPU would.
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).declare_static_dtype_and_device(self.scalar_type(),
                                                                     self.device());
  config.add_owned_output({}).add_owned_const_input(
      self.as_strided(indexed->shape, indexed->strides));
  for (const at::Tensor& index : indexed->indices) config.add_const_input(index);
  return indexed->read(self, config.build().output());
}

Maybe write_indexed(const at::Tensor& self, const OptionalTensors& indices,
                    const at::Tensor& values, bool accumulate, bool) {
  const std::optional<Indexed> indexed = advanced(self, indices);
  if (!indexed || !at::is_expandable_to(values.sizes(), indexed->shape)) return std::nullopt;
  const at::Tensor sent = values.is_cpu() && values.dim() == 0
                              ? at::full({}, values.item(), values.options().device(self.device()))
                              : values;
  return indexed->write(self, sent.expand(indexed->shape), accumulate);
}

template <bool kAdds>
Maybe scatter_along(const at::Tensor& self, int64_t dim, const at::Tensor& index,
                    const at::Tensor& source) {
  const std::optional<Indexed> indexed = along(self, dim, index);
  if (!indexed || !std::ranges::equal(index.sizes(), source.sizes(), std::less_equal()))
    return std::nullopt;
  return indexed->write(self, source.as_strided(index.sizes(), source.strides()), kAdds);
}

MYDEV_NATIVE("gather", gather_along, MYDEV_GATHER);
MYDEV_NATIVE("index_select", select_slices, MYDEV_GATHER);
MYDEV_NATIVE("index.Tensor", read_indexed, MYDEV_GATHER);
MYDEV_NATIVE("_index_put_impl_", write_indexed, any_kernel_of({MYDEV_SCATTER, MYDEV_SCATTER_ADD}));
MYDEV_NATIVE("scatter_.src", scatter_along<false>, MYDEV_SCATTER);
MYDEV_NATIVE("scatter_add_", scatter_along<true>, MYDEV_SCATTER_ADD);

}  // namespace
}  // namespace mydev
