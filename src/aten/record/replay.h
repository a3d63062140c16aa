// A function that is captured once for each layout of its arguments, and afterwards only launched.
#pragma once

#include <functional>
#include <mutex>

#include "aten/device/storage.h"
#include "trace/debug/listing.h"
#include "trace/program_cache.h"

namespace tarry::aten {

// The tensors of one call, by the storages that they share.
class Storages {
 public:
  struct Storage {
    const at::Tensor* first;
    int64_t start;  // in bytes: the capture sees offsets from here
    int64_t reach;  // from there: all that the capture may touch
    int64_t bytes;  // of its slot
  };

  // Unless `absolute`, a slice is the same argument wherever in its storage it lies.
  Storages(std::span<const at::Tensor> tensors, bool absolute);

  void add_to(std::vector<int64_t>& key) const;
  // In elements, as the capture sees it.
  int64_t offset(size_t tensor) const;

  std::span<const at::Tensor> tensors;
  c10::SmallVector<Storage, 8> all;
  c10::SmallVector<int, 8> of;  // by tensor
};

// What one capture left. The first slots of its tape are the arguments' storages.
class Replay {
 public:
  // Is given stand-ins for the tensors, and returns tensors, which may be undefined.
  using Trace = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

  // `device` is -1 if every tensor is the CPU's. Otherwise `on_host` says which results are.
  Replay(const Storages& arguments, const Trace& trace, int device,
         const std::vector<bool>& on_host);

  std::vector<at::Tensor> run(const Storages& arguments, const std::string& name);
  // The results, and then the new value of each argument that is written.
  trace::Listing stablehlo(std::vector<int>& written) const;

 private:
  struct Result {
    int slot = -1;      // -1 if undefined
    int argument = -1;  // that it is
    int repeats = -1;   // an earlier result that it is
    Meta meta;
    int64_t offset = 0;
    bool on_host = false;
  };

  class Call;

  std::shared_ptr<const trace::Tape> tape_;
  std::vector<bool> wanted_;
  std::vector<trace::Root> inputs_;
  std::vector<Result> results_;
  std::vector<int> draw_words_;
  int64_t draws_ = 0;
  // By storage: the words that are offsets into it, with their elements' sizes.
  std::vector<std::vector<std::pair<int, int>>> offset_words_;
  int device_;

  std::mutex mutex_;
  trace::VariantRef variant_;
  uint64_t hash_ = 0;
};

}  // namespace tarry::aten
