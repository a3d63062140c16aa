// A map that forgets its least recently used entries.
#pragma once

#include <cstddef>
#include <list>
#include <unordered_map>
#include <utility>

namespace tarry::runtime {

template <class Key, class Value, class Hash = std::hash<Key>>
class Lru {
 public:
  explicit Lru(size_t capacity) : capacity_(capacity) {}

  Value* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    recency_.splice(recency_.begin(), recency_, found->second.place);
    return &found->second.value;
  }

  // Keeps the old value if `key` has one. An entry uses `weight` of the capacity; the newest
  // stays whatever it weighs.
  Value& insert(Key key, Value value, size_t weight = 1) {
    if (Value* old = find(key)) return *old;
    while (!entries_.empty() && weight_ + weight > capacity_) {
      const auto oldest = entries_.find(*recency_.back());
      weight_ -= oldest->second.weight;
      recency_.pop_back();
      entries_.erase(oldest);
    }
    auto& [stored, entry] =
        *entries_.emplace(std::move(key), Entry{std::move(value), weight}).first;
    entry.place = recency_.insert(recency_.begin(), &stored);
    weight_ += weight;
    return entry.value;
  }

  // The next to be forgotten. There must be an entry.
  const Value& oldest() const { return entries_.at(*recency_.back()).value; }
  size_t size() const { return entries_.size(); }

  void clear() {
    recency_.clear();
    entries_.clear();
    weight_ = 0;
  }

 private:
  struct Entry {
    Value value;
    size_t weight;
    typename std::list<const Key*>::iterator place;
  };

  size_t capacity_;
  size_t weight_ = 0;
  std::unordered_map<Key, Entry, Hash> entries_;
  std::list<const Key*> recency_;
};

}  // namespace tarry::runtime
