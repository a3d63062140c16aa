// The wire format of protocol buffers, in which a plugin takes options and describes programs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"

namespace tarry::pjrt::proto {

// A message is its fields, one after another.
std::string number_field(int field, uint64_t value);
std::string bytes_field(int field, std::string_view bytes);

// A view of bytes that the caller keeps. Throws runtime::DeviceError if they are malformed.
class Message {
 public:
  explicit Message(std::string_view bytes);

  // All of a repeated field, whether or not it is packed.
  ir::Dims numbers(int field) const;
  std::vector<Message> messages(int field) const;
  // These give zero, or what is empty, for a field that is absent.
  int64_t number(int field) const;
  std::string_view text(int field) const;
  Message message(int field) const { return Message(text(field)); }

 private:
  struct Field {
    int id;
    bool is_number;
    int64_t number;
    std::string_view bytes;
  };

  std::vector<Field> fields_;
};

}  // namespace tarry::pjrt::proto
