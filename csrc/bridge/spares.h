#pragma once

#include <vector>

namespace mydev {

// This thread's aliases from earlier calls. Making and destroying them would be a third of the
// bridge's cost. T is at::Tensor or c10::Storage.
template <class T>
class Spares {
 public:
  // Null if there is none.
  static T take() {
    std::vector<T>& spares = all();
    if (spares.empty()) return T();
    T spare = std::move(spares.back());
    spares.pop_back();
    return spare;
  }

  static void give(T&& spare) {
    std::vector<T>& spares = all();
    if (spares.size() < kMost) spares.push_back(std::move(spare));
  }

 private:
  static constexpr size_t kMost = 16;

  static std::vector<T>& all() {
    thread_local std::vector<T> spares;
    return spares;
  }
};

}  // namespace mydev
