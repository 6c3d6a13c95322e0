#pragma once

#include <compare>
#include <string>

namespace mydev {

// A line of the user's program.
struct Site {
  const std::string* file = nullptr;  // Null if it is not known. The text is never freed.
  int line = 0;

  auto operator<=>(const Site&) const = default;
};

// The line that this thread is at. Python supplies it, and takes the GIL, so hold no lock.
inline Site (*user_site)() = [] { return Site{}; };

}  // namespace mydev
