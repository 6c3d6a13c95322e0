// Matrix products. What CLBlast does not take has one work-group per square tile of the output,
// through local memory.

#include "drivers/opencl/clblast.h"

namespace opencl {
namespace {

constexpr int64_t kTile = 8;
static_assert(kTile * kTile == kGroup);

const std::string kMatmulSource = "#define TILE " + std::to_string(kTile) + R"(
#define IN_BATCH(view, i, j) \
  (view.offset + batch * view.strides[0] + (i) * view.strides[1] + (j) * view.strides[2])

KERNEL(IN(T, a), IN(T, b), IN(T, addend), OUT(T, out), T alpha, T beta) {
  local T a_tile[TILE][TILE], b_tile[TILE][TILE];
  const long rows = out_view.sizes[1], columns = out_view.sizes[2], depth = a_view.sizes[2];
  const long across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
  const long tile = get_group_id(0), batch = tile / (across * down);
  const int y = get_local_id(0) / TILE, x = get_local_id(0) % TILE;
  const long row = tile / across % down * TILE + y, column = tile % across * TILE + x;

  T total = 0;
  for (long k = 0; k < depth; k += TILE) {
    a_tile[y][x] = row < rows && k + x < depth ? a[IN_BATCH(a_view, row, k + x)] : 0;
    b_tile[y][x] = column < columns && k + y < depth ? b[IN_BATCH(b_view, k + y, column)] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    T part = 0;
    for (int i = 0; i < TILE; ++i) part += a_tile[y][i] * b_tile[i][x];
    total += part;
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  if (row < rows && column < columns) {
    const T rest = addend_view.dtype ? beta * addend[IN_BATCH(addend_view, row, column)] : 0;
    out[IN_BATCH(out_view, row, column)] = alpha * total + rest;
  }
}
)";

const Offer kMatmul(MYDEV_MATMUL, kFloats, [](Call& call) {
  if (multiply_in_clblast(call)) return;
  const std::vector<Operand>& all = call.operands;
  const auto tiles = [&](int dim) { return (all[3].sizes[dim] + kTile - 1) / kTile; };
  call.run(kMatmulSource, all[3].sizes[0] * tiles(1) * tiles(2),
           {all[0], all[1], all[2], all[3], call.real(0), call.real(1)});
});

}  // namespace
}  // namespace opencl
