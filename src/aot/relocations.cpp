#include "aot/relocations.h"

#include <elf.h>

#include <cstring>

#include "ir/text.h"

namespace tarry::aot {
namespace {

using namespace std::string_view_literals;

// `adrp` counts in these whatever the system's page size is, which is never smaller.
constexpr int kPageBits = 12;

uint32_t low_bits(int64_t x, int count) {
  return static_cast<uint32_t>(x & ((int64_t{1} << count) - 1));
}

uint32_t signed_field(int64_t x, int bits) {
  const int64_t limit = int64_t{1} << (bits - 1);
  ensure(x >= -limit && x < limit, "a model has too much code to link");
  return low_bits(x, bits);
}

}  // namespace

std::string_view jump_to_import(int machine) {
  return machine == EM_X86_64 ? "\xff\x25\xf2\xff\xff\xff"sv           // jmp *-14(%rip)
                              : "\xd0\xff\xff\x58\x00\x02\x1f\xd6"sv;  // ldr x16, .-8; br x16
}

void Relocation::apply(std::span<std::byte> image, int64_t place, int64_t target) const {
  const auto field = [&] {
    if (encoding == Distance) return signed_field(target - place, 32);
    if (encoding == Branch) return signed_field((target - place) / 4, 26);
    if (encoding == InPage) return low_bits(target, kPageBits) >> scale << 10;
    const uint32_t pages = signed_field((target >> kPageBits) - (place >> kPageBits), 21);
    return (pages & 3) << 29 | pages >> 2 << 5;
  };
  uint32_t word = 0;
  std::memcpy(&word, &image[place], sizeof word);
  word |= field();
  std::memcpy(&image[place], &word, sizeof word);
}

Relocation relocation_of(uint32_t type) {
  using enum Relocation::Referent;
  using enum Relocation::Encoding;
  // The two architectures' numbers do not overlap.
  switch (type) {
    case R_X86_64_PC32:
    case R_AARCH64_PREL32: return {Data, Distance};
    case R_X86_64_PLT32: return {Function, Distance};
    case R_X86_64_GOTPCREL:
    case R_X86_64_GOTPCRELX:
    case R_X86_64_REX_GOTPCRELX: return {Address, Distance};
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26: return {Function, Branch};
    case R_AARCH64_ADR_PREL_PG_HI21: return {Data, Page};
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC: return {Data, InPage};
    case R_AARCH64_LDST16_ABS_LO12_NC: return {Data, InPage, 1};
    case R_AARCH64_LDST32_ABS_LO12_NC: return {Data, InPage, 2};
    case R_AARCH64_LDST64_ABS_LO12_NC: return {Data, InPage, 3};
    case R_AARCH64_LDST128_ABS_LO12_NC: return {Data, InPage, 4};
    case R_AARCH64_ADR_GOT_PAGE: return {Address, Page};
    case R_AARCH64_LD64_GOT_LO12_NC: return {Address, InPage, 3};
    default: throw InternalError(concat("generated code has a relocation of type ", type));
  }
}

}  // namespace tarry::aot
