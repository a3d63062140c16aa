// A vector of plain numbers that holds its first few in place. Planning a graph makes and drops
// shapes by the million, and the core depends on no library that has such a type.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iterator>
#include <stdexcept>
#include <vector>

namespace tarry::ir {

template <std::integral T, uint32_t kInPlace>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() = default;
  explicit SmallVector(size_t count, T value = 0) { resize(count, value); }
  SmallVector(std::initializer_list<T> values) : SmallVector(values.begin(), values.end()) {}
  SmallVector(const std::vector<T>& values) : SmallVector(values.begin(), values.end()) {}
  template <std::forward_iterator It>
  SmallVector(It first, It last) {
    assign(first, last);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { release(); }

  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    reserve(other.size_);
    size_ = other.size_;
    // Either has room for this many, and a fixed size needs no call.
    size_ <= kInPlace ? std::memcpy(data_, other.data_, sizeof(few_))
                      : std::memcpy(data_, other.data_, size_ * sizeof(T));
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this == &other) return *this;
    release();
    take(other);
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  auto rbegin() const { return std::reverse_iterator(end()); }
  auto rend() const { return std::reverse_iterator(begin()); }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }
  const T& at(size_t i) const {
    if (i >= size_) throw std::out_of_range("too few dimensions or operands");
    return data_[i];
  }
  const T& front() const { return data_[0]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  void reserve(size_t count) {
    if (count > capacity_) grow(count);
  }
  void clear() { size_ = 0; }
  void resize(size_t count, T value = 0) {
    reserve(count);
    if (count > size_) std::fill(end(), data_ + count, value);
    size_ = count;
  }
  void assign(size_t count, T value) {
    clear();
    resize(count, value);
  }
  template <std::forward_iterator It>
  void assign(It first, It last) {
    reserve(std::distance(first, last));
    for (size_ = 0; first != last; ++first) data_[size_++] = *first;
  }
  void push_back(T value) {
    reserve(size_ + size_t{1});
    data_[size_++] = value;
  }
  void pop_back() { --size_; }

  void insert(const T* at, T value) { insert(at, {value}); }
  void insert(const T* at, size_t count, T value) { insert(at, SmallVector(count, value)); }
  template <std::forward_iterator It>
  void insert(const T* at, It first, It last) {
    insert(at, SmallVector(first, last));
  }
  void insert(const T* at, std::initializer_list<T> values) { insert(at, SmallVector(values)); }
  void erase(const T* at) { erase(at, at + 1); }
  void erase(const T* first, const T* last) {
    std::memmove(data_ + (first - data_), last, (end() - last) * sizeof(T));
    size_ -= last - first;
  }

  template <class Predicate>
  void erase_if(const Predicate& unwanted) {
    erase(std::remove_if(begin(), end(), unwanted), end());
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), std::equal_to());
  }
  friend auto operator<=>(const SmallVector& a, const SmallVector& b) {
    return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  void insert(const T* at, const SmallVector& values) {
    const size_t index = at - data_;
    reserve(size_ + values.size());
    std::memmove(data_ + index + values.size(), data_ + index, (size_ - index) * sizeof(T));
    std::copy(values.begin(), values.end(), data_ + index);
    size_ += values.size_;
  }

  [[gnu::noinline]] void grow(size_t count) {
    count = std::max<size_t>(count, size_t{2} * capacity_);
    if (count > UINT32_MAX) throw std::length_error("too many dimensions or operands");
    T* const larger = new T[count];
    std::copy(begin(), end(), larger);
    release();
    data_ = larger;
    capacity_ = count;
  }

  void release() {
    if (data_ != few_.data()) delete[] data_;
  }

  void take(SmallVector& other) {
    few_ = other.few_;
    data_ = other.data_ == other.few_.data() ? few_.data() : other.data_;
    size_ = other.size_;
    capacity_ = other.capacity_;
    other.data_ = other.few_.data();
    other.size_ = 0;
    other.capacity_ = kInPlace;
  }

  std::array<T, kInPlace> few_{};
  T* data_ = few_.data();
  uint32_t size_ = 0;
  uint32_t capacity_ = kInPlace;
};

}  // namespace tarry::ir
