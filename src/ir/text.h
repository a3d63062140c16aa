// String building, for messages, printers and emitters.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tarry {

template <class T>
void append_one(std::string& out, const T& part) {
  if constexpr (std::is_same_v<T, char>) {
    out += part;
  } else if constexpr (std::is_integral_v<T>) {
    out += std::to_string(part);
  } else {
    out += std::string_view(part);
  }
}

template <class... Parts>
void append(std::string& out, const Parts&... parts) {
  (append_one(out, parts), ...);
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string out;
  append(out, parts...);
  return out;
}

template <class Items>
std::string join(const Items& items, std::string_view separator) {
  std::string out;
  for (size_t i = 0; i < items.size(); ++i) append(out, i ? separator : "", items[i]);
  return out;
}

inline std::string hexadecimal(uint64_t value) {
  std::string digits(16, '0');
  for (size_t i = digits.size(); i-- > 0; value /= 16) digits[i] = "0123456789abcdef"[value % 16];
  return digits;
}

// A broken invariant of ours, as opposed to a caller's mistake.
struct InternalError : std::logic_error {
  explicit InternalError(const std::string& what)
      : std::logic_error("Tarry internal error: " + what) {}
};

template <class... Parts>
void ensure(bool holds, const Parts&... message) {
  if (!holds) [[unlikely]] {
    throw InternalError(concat(message...));
  }
}

}  // namespace tarry
