#include "ops/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include "memory/transfer.h"
#include "ops/native.h"
#include "torch/generator.h"

namespace mydev {
namespace {

using MaybeGenerator = std::optional<at::Generator>;

// The number that key.random_() would draw.
void draw_key(const at::Generator& generator, c10::Stream stream, void* key) {
  launch(
      [&] {
        return Launch{Launch::Kind::kKernel, "random key", stream, {}, {{{key, sizeof(int64_t)}}}};
      },
      [&](Launch* described) {
        const uint64_t bits =
            next_host_generator(generator, stream).get<at::CPUGeneratorImpl>()->random64() &
            INT64_MAX;
        fill(stream, Region{{key, sizeof(bits)}}, &bits, sizeof(bits));
        if (wants_replay(described))
          described->replay = [=](c10::Stream on) { draw_key(generator, on, key); };
      });
}

Maybe fill_randomly(const char* name, const at::Tensor& self, const MaybeGenerator& generator,
                    Scalars scalars) {
  const Kernel kernel(name, self);
  if (!kernel || !is_plain_operand(self, self) || !self.is_non_overlapping_and_dense())
    return std::nullopt;
  const at::Tensor in_memory_order = self.as_strided({self.numel()}, {1});
  return kernel.launch({random_key(self.device(), generator)}, {in_memory_order}, scalars)
             ? Maybe(self)
             : std::nullopt;
}

Maybe fill_uniform(const at::Tensor& self, double low, double high, MaybeGenerator generator) {
  const double most = self.scalar_type() == at::kHalf ? 65504 : FLT_MAX / 2;
  if (!self.is_floating_point() || !(low < high && std::max({high, -low, high - low}) <= most))
    return std::nullopt;
  return fill_randomly(MYDEV_UNIFORM, self, generator, {{.real = low}, {.real = high}});
}

Maybe fill_integers(const at::Tensor& self, int64_t low, std::optional<int64_t> high,
                    MaybeGenerator generator) {
  if (self.scalar_type() != at::kLong || !high || low >= *high) return std::nullopt;
  return fill_randomly(MYDEV_UNIFORM, self, generator, {{.integer = low}, {.integer = *high}});
}

Maybe fill_normal(const at::Tensor& self, double mean, double std, MaybeGenerator generator) {
  if (!self.is_floating_point() || !(std >= 0) || !is_ordinary(mean) || !is_ordinary(std))
    return std::nullopt;
  return fill_randomly(MYDEV_NORMAL, self, generator, {{.real = mean}, {.real = std}});
}

MYDEV_NATIVE("uniform_", fill_uniform, MYDEV_UNIFORM);
MYDEV_NATIVE("random_.from", fill_integers, MYDEV_UNIFORM);
MYDEV_NATIVE("normal_", fill_normal, MYDEV_NORMAL);

}  // namespace

at::Tensor random_key(c10::Device device, const MaybeGenerator& generator) {
  const at::Tensor key = at::empty({}, at::device(device).dtype(at::kLong));
  if (driver().fill == nullptr) return key.random_(generator);
  draw_key(generator ? *generator : default_generator(device.index()),
           current_stream(device.index()), key.mutable_data_ptr());
  return key;
}

}  // namespace mydev
