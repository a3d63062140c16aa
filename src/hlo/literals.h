// What the two printers spell alike.
#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <string>

#include "hlo/module.h"
#include "ir/text.h"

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

// Of a matmul or a convolution. Narrow types have no bits to leave out, and the default is what
// takes the tensor cores.
inline ir::Precision precision_of(const Module& module, Op op, Element operands) {
  if (operands == Element::F16 || operands == Element::BF16 || operands == Element::S8)
    return ir::Precision::Default;
  if (operands != Element::F32) return ir::Precision::Highest;
  return op == Op::Convolution && module.target.is_cuda ? module.numerics.cudnn_convolutions
                                                        : module.numerics.matmuls;
}

// Those of a collective, each between `open` and `close`, like `[0, 1], [2, 3]`.
inline std::string replica_groups(const Instruction& collective, char open, char close) {
  const Dims& replicas = collective.lists[0];
  const int64_t size = collective.lists[1][0];
  std::vector<std::string> groups;
  for (const int64_t* first = replicas.begin(); first != replicas.end(); first += size)
    groups.push_back(concat(open, join(Dims(first, first + size), ", "), close));
  return join(groups, ", ");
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
