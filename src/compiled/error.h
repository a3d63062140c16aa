// The errors of loading and running a compiled model.
#pragma once

#include "ir/text.h"

namespace tarry::compiled {

struct Error : std::runtime_error {
  enum Cause : uint8_t { File, Processor, Argument, Check, CustomOp };

  template <class... Parts>
  explicit Error(Cause cause, const Parts&... message)
      : std::runtime_error(concat(message...)), cause(cause) {}

  Cause cause;
};

// For what a file says of itself.
template <class... Parts>
void expect(bool holds, const Parts&... fault) {
  if (!holds) [[unlikely]] {
    throw Error(Error::File, "it is damaged: ", fault...);
  }
}

template <class Items>
void expect_index(int64_t index, const Items& items, std::string_view what) {
  expect(index >= 0 && index < std::ssize(items), "it names ", what, " that it does not have");
}

}  // namespace tarry::compiled
