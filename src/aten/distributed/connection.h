// One group's connection to its other ranks, and the transfers between two ranks over it.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <map>
#include <mutex>

#include "aten/distributed/work.h"

namespace tarry::aten {

using Gloo = c10d::Backend;

// Cached programs refer to this, and may outlive the group.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  explicit Connection(c10::intrusive_ptr<Gloo> gloo) : gloo_(std::move(gloo)) {}

  // These two throw after `close`. The second first runs the collectives that are pending.
  c10::intrusive_ptr<Gloo> gloo();
  c10::intrusive_ptr<Gloo> idle_gloo();
  void close();

  // None of these waits for the peer, since two ranks may both send before they receive.
  WorkRef send(const at::Tensor& tensor, int peer, int tag);
  WorkRef receive(const at::Tensor& tensor, int peer, int tag);
  WorkRef receive_from_any(const at::Tensor& tensor, int tag);

  const int64_t id = next_id_++;

 private:
  class Transfer;
  using Start = WorkRef (Gloo::*)(Tensors&, int peer, int tag);

  // Records the start of a transfer. The result will hold its ticket, a key of `transfers_`.
  at::Tensor record_start(const char* name, Start start, const Tensors& sent,
                          const at::Tensor& like, int peer, int tag);
  // Its `wait` records the transfer's end, which fills `received`.
  WorkRef work_of(const char* name, const at::Tensor& ticket, const at::Tensor& tensor,
                  const Tensors& received);
  std::shared_ptr<Transfer> find(const at::Tensor& ticket);

  static inline std::atomic<int64_t> next_id_ = 0;
  std::mutex mutex_;
  c10::intrusive_ptr<Gloo> gloo_;
  std::map<int64_t, std::shared_ptr<Transfer>> transfers_;  // started, and not yet ended
  int64_t next_ticket_ = 0;
};

}  // namespace tarry::aten
