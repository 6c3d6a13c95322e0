// An optimizer's step is several foreach kernels over the same tensors, each of which would bring
// them in from memory. Those that wait in a queue together are a chain, which takes a small part of
// a tensor through all of its kernels while that part is in the cache.
#pragma once

#include "drivers/host/kernel_table.h"

namespace host {

struct Call {
  MydevKernel kernel;
  Arguments arguments;
};

class Chain {
 public:
  // Takes the arguments, unless their tensors have other sizes than the chain's.
  bool add(MydevKernel kernel, Arguments& arguments);
  void run() const;

 private:
  std::vector<Call> calls_;
};

}  // namespace host
