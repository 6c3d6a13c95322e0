// Finds what is wrong on a GPU and shows only by bad luck; docs/finding-bugs.md says what that is.
#pragma once

namespace mydev::sanitizer {

enum class Level { kOff, kOn, kWithNonFinite };

// It is for the whole process. Turning it off forgets all that it has seen.
void set_level(Level level);

}  // namespace mydev::sanitizer
