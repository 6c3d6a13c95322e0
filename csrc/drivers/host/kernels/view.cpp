#include "drivers/host/kernels/view.h"

namespace host::MYDEV_ISA {
namespace {

// Lane i of the result is lane pick(i) of a and b, side by side.
template <auto kPick>
[[gnu::always_inline]] inline Floats shuffle(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) HOST_INLINE {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
    return __builtin_shuffle(a, b, Vec<int32_t>{kPick(kLane)...});
#endif
  }(std::make_integer_sequence<int, kWidth>());
}

// Interleaves the first or the second halves of each four lanes, which is one instruction.
template <int kHalf>
[[gnu::always_inline]] inline Floats interleave(Floats a, Floats b) {
  return shuffle<[](int i) { return i / 4 * 4 + 2 * kHalf + i % 4 / 2 + i % 2 * kWidth; }>(a, b);
}

// Swaps the two squares of this side that are off the diagonal, in each square of twice the side.
template <int kSide>
[[gnu::always_inline]] inline void swap_squares(Floats (&v)[kWidth]) {
  if constexpr (kSide < kWidth) {
    unrolled<kWidth>([&](int i) HOST_INLINE {
      if (i & kSide) return;
      const Floats a = v[i], b = v[i | kSide];
      v[i] = shuffle<[](int l) { return l & kSide ? kWidth + l - kSide : l; }>(a, b);
      v[i | kSide] = shuffle<[](int l) { return l & kSide ? kWidth + l : l + kSide; }>(a, b);
    });
    swap_squares<2 * kSide>(v);
  }
}

[[gnu::always_inline]] inline void transpose(Floats (&v)[kWidth]) {
  unrolled<kWidth / 4>([&](int i) HOST_INLINE {
    Floats* r = v + 4 * i;
    const Floats a = interleave<0>(r[0], r[2]), b = interleave<1>(r[0], r[2]);
    const Floats c = interleave<0>(r[1], r[3]), d = interleave<1>(r[1], r[3]);
    r[0] = interleave<0>(a, c), r[1] = interleave<1>(a, c);
    r[2] = interleave<0>(b, d), r[3] = interleave<1>(b, d);
  });
  swap_squares<4>(v);
}

constexpr uint32_t kBeyond = 1u << kFlagBits;  // The flag of lanes past the last index.

// Moves vectors whose lanes are indices of `across`, in one index of `lines` at a time.
template <class T>
struct Access {
  Access(const View& view, const Lines& lines, const Lines& across)
      : data(reinterpret_cast<T*>(view.data)),
        origin(view.origin),
        extent(view.extent),
        lines(lines),
        across(across) {}

  int64_t start(int line, int vector = 0) const {
    return origin + lines.offsets[line] + across.offsets[vector * kWidth];
  }

  bool holds_vector_at(int64_t first) const { return first >= 0 && first + kWidth <= extent; }

  [[gnu::always_inline]] Floats load(int line, int vector) const {
    const int64_t first = start(line, vector);
    Words flags;
    std::memcpy(&flags, across.flags + vector * kWidth, sizeof(flags));
    const auto is_real = (flags & (lines.flags[line] | kBeyond)) == 0;
    const bool is_one_run = across.splits[vector] == kWidth && holds_vector_at(first);
    const Floats values = is_one_run ? load_vector<float>(data + first) : collect(line, vector);
    return is_real ? values : Floats{};
  }

  // The lanes that are padding get any value.
  [[gnu::noinline]] Floats collect(int line, int vector) const {
    const int64_t base = origin + lines.offsets[line], *offsets = across.offsets + vector * kWidth;
    const int split = across.splits[vector];
    const bool skips = split == Lines::kEveryOther;
    const int64_t first = base + offsets[0],
                  second = skips ? first + kWidth : base + offsets[split] - split;
    if (split != Lines::kManyRuns && holds_vector_at(first) && holds_vector_at(second)) {
      const Floats a = load_vector<float>(data + first), b = load_vector<float>(data + second);
      if (skips) return shuffle<[](int i) { return 2 * i; }>(a, b);
      return from_lanes<int32_t>([](int i) { return i; }) < split ? a : b;
    }
    return gather<float, T>(
        [&](int i) HOST_INLINE { return data[std::min<uint64_t>(base + offsets[i], extent - 1)]; });
  }

  [[gnu::always_inline]] void store(int line, int vector, Floats v) const {
    const bool is_one_run =
        across.splits[vector] == kWidth && (vector + 1) * kWidth <= across.count;
    is_one_run ? store_vector<float>(data + start(line, vector), v) : scatter(line, vector, v);
  }

  [[gnu::noinline]] void scatter(int line, int vector, Floats v) const {
    T values[kWidth];
    store_vector<float>(values, v);
    T* const base = data + origin + lines.offsets[line];
    const int first = vector * kWidth, count = std::min(kWidth, across.count - first);
    for (int i = 0; i < count; ++i) base[across.offsets[first + i]] = values[i];
  }

  T* const data;
  const int64_t origin, extent;
  const Lines &lines, &across;
};

template <class T>
void read_along(const Access<T> from, const Block to) {
  constexpr int kAhead = 4;
  const int vectors = from.across.vectors(), paired = from.across.plain_vectors / 2 * 2;
  for (int row = 0, rows = from.lines.count; row < rows; ++row) {
    const T *source = from.data + from.start(row), *ahead = from.data + from.start(row + kAhead);
    float* target = to.at(row, 0);
    for (int i = 0; i < paired * kWidth; i += 2 * kWidth, target += to.pair_stride) {
      __builtin_prefetch(ahead + i);
      store_vector<float>(target, load_vector<float>(source + i));
      store_vector<float>(target + kWidth, load_vector<float>(source + i + kWidth));
    }
    for (int vector = paired; vector < vectors; ++vector) {
      store_vector<float>(to.at(row, vector), from.load(row, vector));
    }
  }
}

template <class T>
void read_turned(const Access<T> from, const Block to) {
  const int rows = from.across.count, plain = from.across.plain_vectors * kWidth;
  for (int vector = 0; vector < from.lines.vectors(); ++vector) {
    const int first = vector * kWidth;
    const int64_t ahead = from.start(first + kWidth) - from.start(first);
    const T* sources[kWidth];
    unrolled<kWidth>([&](int i) HOST_INLINE { sources[i] = from.data + from.start(first + i); });
    float* target = to.at(0, vector);
    int row = 0;
    for (; row < plain; row += kWidth) {
      Floats square[kWidth];
      unrolled<kWidth>([&](int i) HOST_INLINE {
        __builtin_prefetch(sources[i] + row + ahead);
        square[i] = load_vector<float>(sources[i] + row);
      });
      transpose(square);
      unrolled<kWidth>([&](int i) HOST_INLINE {
        store_vector<float>(target, square[i]);
        target += to.row_stride;
      });
    }
    for (; row < rows; row += kWidth) {
      Floats square[kWidth];
      for (int i = 0; i < kWidth; ++i) square[i] = from.load(first + i, row / kWidth);
      transpose(square);
      for (int i = 0; i < std::min(kWidth, rows - row); ++i, target += to.row_stride) {
        store_vector<float>(target, square[i]);
      }
    }
  }
}

template <class T>
void write_along(const Block from, const Access<T> to) {
  const int vectors = to.across.vectors(), plain = to.across.plain_vectors;
  for (int row = 0, rows = to.lines.count; row < rows; ++row) {
    T* const target = to.data + to.start(row);
    const float* const source = from.at(row, 0);
    for (int i = 0; i < plain * kWidth; i += kWidth) {
      store_vector<float>(target + i, load_vector<float>(source + i));
    }
    for (int vector = plain; vector < vectors; ++vector) {
      to.store(row, vector, load_vector<float>(source + vector * kWidth));
    }
  }
}

template <class T>
void write_turned(const Block from, const Access<T> to) {
  const int rows = to.across.count, columns = to.lines.count;
  for (int column = 0; column < columns; column += kWidth) {
    for (int row = 0; row < rows; row += kWidth) {
      Floats square[kWidth];
      unrolled<kWidth>([&](int i) HOST_INLINE {
        square[i] = load_vector<float>(from.at(std::min(row + i, rows - 1), column / kWidth));
      });
      transpose(square);
      unrolled<kWidth>([&](int i) HOST_INLINE {
        if (column + i < columns) to.store(column + i, row / kWidth, square[i]);
      });
    }
  }
}

}  // namespace

View::View(const Operand& operand, int64_t origin, const Axis& rows, const Axis& columns)
    : data(operand.data),
      dtype(operand.dtype),
      origin(origin),
      extent(1),
      rows(rows),
      columns(columns) {
  for (size_t i = 0; i < operand.sizes.size(); ++i) {
    extent += (operand.sizes[i] - 1) * operand.strides[i];
  }
}

void Lines::list(const Axis& axis, Span span) {
  count = span.count;
  const Axis::Dim inner = axis.dims[axis.count - 1];
  for (int done = 0; done < count;) {
    int64_t index = (span.first + done) % inner.size, rest = (span.first + done) / inner.size;
    int64_t offset = 0;
    uint32_t shared = 0;
    for (int i = axis.count - 1; i-- > 0; rest /= axis.dims[i].size) {
      offset += rest % axis.dims[i].size * axis.dims[i].stride;
      if (axis.dims[i].flags != nullptr) shared |= axis.dims[i].flags[rest % axis.dims[i].size];
    }
    // Whole vectors overshoot the end of a run, and the next run overwrites that.
    const int length = std::min<int64_t>(count - done, inner.size - index);
    auto next = from_lanes<int64_t>([&](int i) { return offset + (index + i) * inner.stride; });
    for (int i = 0; i < length; i += kLanes<int64_t>, next += kLanes<int64_t> * inner.stride) {
      std::memcpy(offsets + done + i, &next, sizeof(next));
    }
    const Words all = splat(shared);
    for (int i = 0; i < length; i += kWidth) std::memcpy(flags + done + i, &all, sizeof(all));
    for (int i = 0; inner.flags != nullptr && i < length; ++i) {
      flags[done + i] |= inner.flags[index + i];
    }
    done += length;
  }
  std::fill(offsets + count, offsets + (vectors() + 1) * kWidth, offsets[count - 1]);
  std::fill(flags + count, flags + vectors() * kWidth, flags[count - 1] | kBeyond);

  plain_vectors = axis.is_plain() && inner.stride == 1 ? count / kWidth : 0;
  std::fill_n(splits, vectors(), kWidth);
  if (axis.is_plain() && inner.stride > 2) return void(std::fill_n(splits, vectors(), kManyRuns));
  for (int vector = plain_vectors; vector < vectors(); ++vector) {
    const int first = vector * kWidth;
    uint32_t any = flags[first] | flags[first + kWidth - 1];
    int breaks = 0, last_break = kWidth, skips = 0;
    const int lanes = std::min(kWidth, count - first);
    for (int i = 1; i < lanes; ++i) {
      const int64_t step = offsets[first + i] - offsets[first + i - 1];
      any |= flags[first + i];
      breaks += step != 1, skips += step == 2;
      last_break = step != 1 ? i : last_break;
    }
    splits[vector] = breaks <= 1 ? last_break : skips == lanes - 1 ? kEveryOther : kManyRuns;
    plain_vectors += vector == plain_vectors && any == 0 && splits[vector] == kWidth &&
                     offsets[first] == offsets[0] + first;
  }
}

void read_block(const View& from, const Lines& rows, const Lines& columns, Block to) {
  with_single_or_half(from.dtype, [&]<class T>(T) {
    from.runs_along_rows() ? read_along<T>({from, rows, columns}, to)
                           : read_turned<T>({from, columns, rows}, to);
  });
}

void write_block(Block from, const View& to, const Lines& rows, const Lines& columns) {
  with_single_or_half(to.dtype, [&]<class T>(T) {
    to.runs_along_rows() ? write_along<T>(from, {to, rows, columns})
                         : write_turned<T>(from, {to, columns, rows});
  });
}

}  // namespace host::MYDEV_ISA
