// What the two printers spell alike.
#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <string>

#include "hlo/module.h"

namespace tarry::hlo {

// The shortest digits that read back as the same finite constant.
inline std::string digits_of(const Instruction& constant) {
  const double value = std::bit_cast<double>(constant.lists[0][0]);
  std::array<char, 32> text{};
  const auto print = [&](auto number) {
    return std::to_chars(text.begin(), text.end(), number, std::chars_format::scientific).ptr;
  };
  const bool single = constant.results[0].element == Element::F32;
  return {text.data(), single ? print(static_cast<float>(value)) : print(value)};
}

// Of a matmul. 16-bit floats have no bits to leave out, and the default is what takes the tensor
// cores.
inline ir::Precision precision_of(const Module& module, Element operands) {
  if (operands == Element::F16 || operands == Element::BF16) return ir::Precision::Default;
  return operands == Element::F32 ? module.precision : ir::Precision::Highest;
}

// Users' text as a string literal. Other bytes are escaped in the given base, 8 or 16.
inline std::string quoted(std::string_view text, unsigned base) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string out = "\"";
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\') {
      out += static_cast<char>(c);
      continue;
    }
    out += '\\';
    if (base == 8) out += kDigits[c / 64];
    out += kDigits[c / base % base];
    out += kDigits[c % base];
  }
  return out + '"';
}

}  // namespace tarry::hlo
