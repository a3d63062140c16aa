#include "pjrt/proto.h"

#include "ir/text.h"
#include "runtime/backend.h"

namespace tarry::pjrt::proto {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string_view take(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) throw runtime::DeviceError("The PJRT plugin gave a malformed message");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

int64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take(bytes, 1)[0]);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return static_cast<int64_t>(value);
}

}  // namespace

std::string number_field(int field, uint64_t value) {
  return varint(field << 3 | kVarint) + varint(value);
}

std::string bytes_field(int field, std::string_view bytes) {
  return concat(varint(field << 3 | kBytes), varint(bytes.size()), bytes);
}

Message::Message(std::string_view bytes) {
  while (!bytes.empty()) {
    const int64_t tag = take_varint(bytes);
    const auto id = static_cast<int>(tag >> 3);
    switch (tag & 7) {
      case kVarint: fields_.push_back({id, true, take_varint(bytes), {}}); break;
      case kBytes: fields_.push_back({id, false, 0, take(bytes, take_varint(bytes))}); break;
      default: take(bytes, (tag & 7) == kFixed64 ? 8 : 4);
    }
  }
}

ir::Dims Message::numbers(int field) const {
  ir::Dims all;
  for (const Field& each : fields_) {
    if (each.id != field) continue;
    if (each.is_number) all.push_back(each.number);
    for (std::string_view packed = each.bytes; !packed.empty();) all.push_back(take_varint(packed));
  }
  return all;
}

std::vector<Message> Message::messages(int field) const {
  std::vector<Message> all;
  for (const Field& each : fields_) {
    if (each.id == field) all.emplace_back(each.bytes);
  }
  return all;
}

int64_t Message::number(int field) const {
  const ir::Dims all = numbers(field);
  return all.empty() ? 0 : all.back();
}

std::string_view Message::text(int field) const {
  for (const Field& each : fields_) {
    if (each.id == field) return each.bytes;
  }
  return {};
}

}  // namespace tarry::pjrt::proto
