#include "aten/distributed/connection.h"

#include <ATen/ops/empty.h>

#include "ir/text.h"

namespace tarry::aten {
namespace {

// For a transfer that Gloo has begun. The peer may first be waiting in a pending collective.
WorkRef started(const WorkRef& gloos, const at::Tensor& tensor, std::function<void()> end = [] {}) {
  const auto await = [gloos] {
    finish_collectives();
    gloos->wait();
  };
  return Work::of({tensor}, {await, std::move(end), false, gloos});
}

}  // namespace

// It outlasts the call that starts it, so its tensor is its own.
class Connection::Transfer {
 public:
  // Gloo's work may be waited for only once, and both a poller and the program want to.
  Transfer(WorkRef work, at::Tensor tensor)
      : tensor_(std::move(tensor)),
        done_(std::async(std::launch::deferred, [work = std::move(work)] { work->wait(); })) {}

  const at::Tensor& wait() const {
    std::shared_future(done_).get();
    return tensor_;
  }

 private:
  at::Tensor tensor_;
  std::shared_future<void> done_;
};

c10::intrusive_ptr<Gloo> Connection::gloo() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(gloo_, "Its process group has been destroyed");
  return gloo_;
}

c10::intrusive_ptr<Gloo> Connection::idle_gloo() {
  finish_collectives();
  return gloo();
}

void Connection::close() {
  const std::scoped_lock lock(mutex_);
  transfers_.clear();
  gloo_.reset();
}

WorkRef Connection::send(const at::Tensor& tensor, int peer, int tag) {
  Tensors tensors{tensor};
  if (tensor.is_cpu()) return started(idle_gloo()->send(tensors, peer, tag), tensor);
  const at::Tensor ticket = record_start("send", &Gloo::send, tensors, tensor, peer, tag);
  return work_of("c10d::wait_send", ticket, tensor, {});
}

WorkRef Connection::receive(const at::Tensor& tensor, int peer, int tag) {
  Tensors tensors{tensor};
  if (tensor.is_cpu()) return started(idle_gloo()->recv(tensors, peer, tag), tensor);
  const at::Tensor ticket = record_start("recv", &Gloo::recv, {}, tensor, peer, tag);
  return work_of("c10d::wait_recv", ticket, tensor, tensors);
}

// The caller is told who sent it, so this one cannot be recorded.
WorkRef Connection::receive_from_any(const at::Tensor& tensor, int tag) {
  Tensors host{tensor.is_cpu() ? tensor : at::empty(tensor.sizes(), tensor.scalar_type())};
  return started(idle_gloo()->recvAnysource(host, tag), tensor, [tensor, host] {
    const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
    if (!tensor.is_cpu()) tensor.copy_(host[0]);
  });
}

at::Tensor Connection::record_start(const char* name, Start start, const Tensors& sent,
                                    const at::Tensor& like, int peer, int tag) {
  TORCH_CHECK(peer != gloo()->getRank(), "Rank ", peer, " cannot ", name, " with itself");
  at::Tensor ticket = at::empty({}, like.options().dtype(at::kLong));
  const auto action = [self = shared_from_this(), sizes = like.sizes().vec(),
                       dtype = like.scalar_type(), peer, tag, start](Tensors& in, Tensors& out) {
    Tensors own{in.empty() ? at::empty(sizes, dtype) : in[0].clone()};
    WorkRef work = (*self->gloo().*start)(own, peer, tag);
    const std::scoped_lock lock(self->mutex_);
    self->transfers_[self->next_ticket_] = std::make_shared<Transfer>(std::move(work), own[0]);
    out[0].fill_(self->next_ticket_++);
  };
  std::vector<std::string> settings{concat("peer=", peer), concat("tag=", tag),
                                    c10::str("data=", like.scalar_type(), like.sizes())};
  communicate({concat("c10d::", name), id, std::move(settings), sent, {ticket}, false, action});
  return ticket;
}

WorkRef Connection::work_of(const char* name, const at::Tensor& ticket, const at::Tensor& tensor,
                            const Tensors& received) {
  const std::shared_ptr<Connection> self = shared_from_this();
  const auto await = [self, ticket] {
    // If it is not there, it has ended.
    if (const std::shared_ptr<Transfer> transfer = self->find(ticket)) transfer->wait();
  };
  const auto end = [self](Tensors& in, Tensors& out) {
    const std::shared_ptr<Transfer> transfer = self->find(in[0]);
    TORCH_CHECK(transfer, "The transfer never began, or its process group has been destroyed");
    const at::Tensor& arrived = transfer->wait();
    if (!out.empty()) out[0].copy_(arrived);
    const std::scoped_lock lock(self->mutex_);
    self->transfers_.erase(in[0].item<int64_t>());
  };
  const Collective ending{name, id, {}, {ticket}, received, false, end};
  return Work::of({tensor}, {await, [ending] { communicate(ending); }});
}

std::shared_ptr<Connection::Transfer> Connection::find(const at::Tensor& ticket) {
  const auto key = ticket.item<int64_t>();
  const std::scoped_lock lock(mutex_);
  const auto found = transfers_.find(key);
  return found == transfers_.end() ? nullptr : found->second;
}

}  // namespace tarry::aten
