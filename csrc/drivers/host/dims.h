#pragma once

#include <algorithm>
#include <cstdint>

#include "driver/mydev_driver.h"

namespace host {

// Sizes or strides. A std::vector's allocations would be much of a small kernel's time.
class Dims {
 public:
  Dims() = default;
  Dims(const int64_t* values, size_t count) : count_(count) { std::copy_n(values, count, values_); }

  size_t size() const { return count_; }
  int64_t& operator[](size_t i) { return values_[i]; }
  int64_t operator[](size_t i) const { return values_[i]; }
  int64_t back() const { return values_[count_ - 1]; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + count_; }

  void erase(size_t i) {
    for (--count_; i < count_; ++i) values_[i] = values_[i + 1];
    values_[count_] = 0;
  }

  // The new ones are 0.
  void extend_to(size_t count) { count_ = count; }

 private:
  int64_t values_[MYDEV_MAX_DIMS] = {};
  size_t count_ = 0;
};

}  // namespace host
