#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <unordered_map>

namespace mydev {

// What one call has lent to the host, by the address of the device object. Most calls have a few
// entries, where a scan beats a hash table; cat and the fused optimizers can have thousands.
template <class Loan>
class Loans {
 public:
  Loan* find(const void* key) {
    if (index_) {
      const auto found = index_->find(key);
      return found == index_->end() ? nullptr : &loans_[found->second];
    }
    for (Loan& loan : loans_) {
      if (loan.key() == key) return &loan;
    }
    return nullptr;
  }

  // The reference lasts until the next add().
  Loan& add(Loan&& loan) {
    loans_.push_back(std::move(loan));
    if (loans_.size() > kLongestScan) {
      if (!index_) index_ = std::make_unique<std::unordered_map<const void*, size_t>>();
      for (size_t i = index_->size(); i < loans_.size(); ++i) index_->emplace(loans_[i].key(), i);
    }
    return loans_.back();
  }

  auto begin() { return loans_.begin(); }
  auto end() { return loans_.end(); }

 private:
  static constexpr size_t kLongestScan = 16;
  c10::SmallVector<Loan, 4> loans_;
  std::unique_ptr<std::unordered_map<const void*, size_t>> index_;
};

}  // namespace mydev
