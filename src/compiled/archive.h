// Records as lists of 64-bit words. One function, `fields(archive, record)`, lists the members of
// each kind of record for both directions, so any change to one is a change of the file's format.
//
// A member of 64 bits is a *number*, which may depend on a model's dynamic sizes. All else, such as
// an index or the length of a list, is *structure*.
#pragma once

#include <bit>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

#include "compiled/error.h"
#include "ir/small_vector.h"

namespace tarry::compiled {

static_assert(std::endian::native == std::endian::little);

template <class T>
concept Number = std::integral<T> && sizeof(T) == sizeof(int64_t);

template <class T>
concept List = requires(T list) { list.push_back(*list.begin()); };

class ArchiveWriter {
 public:
  static constexpr bool kReads = false;

  template <class... Members>
  void operator()(const Members&... members) {
    (add(members), ...);
  }
  template <class Enum>
  void enumerator(Enum value, Enum /*last*/) {
    add(static_cast<int>(value));
  }

  std::vector<int64_t> words;
  std::vector<bool> is_number;  // by word

 private:
  template <std::integral T>
  void add(const T& value) {
    words.push_back(static_cast<int64_t>(value));
    is_number.push_back(Number<T>);
  }
  void add(const std::string& text) {
    add(static_cast<int>(text.size()));
    const size_t start = words.size();
    words.resize(start + (text.size() + 7) / 8);
    is_number.resize(words.size());
    text.copy(reinterpret_cast<char*>(words.data() + start), text.size());
  }
  template <class T>
  void add(const std::optional<T>& value) {
    add(value.has_value());
    if (value) add(*value);
  }
  template <class T>
  void add(const T& value) {
    if constexpr (List<T>) {
      add(static_cast<int>(value.size()));
      for (const auto& item : value) add(item);
    } else {
      fields(*this, const_cast<T&>(value));
    }
  }
};

// Trusts nothing that it reads.
class ArchiveReader {
 public:
  static constexpr bool kReads = true;
  static constexpr int kMaxNesting = 16;

  explicit ArchiveReader(std::span<const int64_t> words) : words_(words) {}

  template <class... Members>
  void operator()(Members&... members) {
    (take(members), ...);
  }
  template <class Enum>
  void enumerator(Enum& value, Enum last) {
    const int64_t word = next();
    expect(word >= 0 && word <= static_cast<int64_t>(last), "a record is of an unknown kind");
    value = static_cast<Enum>(word);
  }
  void finish() const { expect(words_.empty(), "a record is too long"); }

 private:
  int64_t next() {
    expect(!words_.empty(), "a record is cut short");
    return std::exchange(words_, words_.subspan(1)).front();
  }
  // Each item takes a word at least, or each eight bytes of a text.
  size_t length(size_t items_in_a_word) {
    const auto count = static_cast<uint64_t>(next());
    expect(count <= words_.size() * items_in_a_word, "a list is longer than its record");
    return count;
  }

  template <std::integral T>
  void take(T& value) {
    const int64_t word = next();
    value = static_cast<T>(word);
    expect(static_cast<int64_t>(value) == word, "an integer is out of range");
  }
  void take(std::string& text) {
    const size_t bytes = length(8);
    text.assign(reinterpret_cast<const char*>(words_.data()), bytes);
    words_ = words_.subspan((bytes + 7) / 8);
  }
  template <class T>
  void take(std::optional<T>& value) {
    if (next() != 0) take(value.emplace());
  }
  template <class T>
  void take(T& value) {
    expect(++depth_ <= kMaxNesting, "its records nest too deeply");
    if constexpr (List<T>) {
      for (size_t left = length(1); left > 0; --left) {
        typename T::value_type item{};
        take(item);
        value.push_back(std::move(item));
      }
    } else {
      fields(*this, value);
    }
    --depth_;
  }

  std::span<const int64_t> words_;
  int depth_ = 0;
};

}  // namespace tarry::compiled
