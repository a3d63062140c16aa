#include "aten/distributed/process_group.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <map>
#include <mutex>

#include "aten/device/device.h"
#include "aten/distributed/collective.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

using c10d::ReduceOp;
using Gloo = c10d::Backend;
using WorkRef = c10::intrusive_ptr<c10d::Work>;
using Lists = std::vector<Tensors>;
using Sizes = std::vector<int64_t>;

// What is recorded later runs later, so there is nothing to wait for, as on a CUDA stream. Waiting
// for a send or a receive records its end.
class Recorded final : public c10d::Work {
 public:
  Recorded(Tensors result, std::function<void()> end)
      : result_(std::move(result)), end_(std::move(end)) {}

  bool isCompleted() override { return !end_; }
  Tensors result() override { return result_; }

  bool wait(std::chrono::milliseconds) override {
    if (end_) std::exchange(end_, nullptr)();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait({});
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result_);
    return future;
  }

 private:
  Tensors result_;
  std::function<void()> end_;
};

WorkRef done(Tensors result, std::function<void()> end = nullptr) {
  return c10::make_intrusive<Recorded>(std::move(result), std::move(end));
}

// Cached programs refer to this, and may outlive the group.
class Link {
 public:
  explicit Link(c10::intrusive_ptr<Gloo> gloo) : gloo_(std::move(gloo)) {}

  c10::intrusive_ptr<Gloo> gloo() {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(gloo_, "Its process group has been destroyed");
    return gloo_;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    transfers_.clear();
    gloo_.reset();
  }

  // A transfer outlasts the call that starts it, so its tensor is its own.
  int64_t begin(WorkRef work, at::Tensor tensor) {
    const std::scoped_lock lock(mutex_);
    transfers_[next_] = {std::move(work), std::move(tensor)};
    return next_++;
  }

  at::Tensor end(int64_t ticket) {
    std::unique_lock lock(mutex_);
    const auto transfer = transfers_.extract(ticket);
    lock.unlock();
    TORCH_CHECK(transfer, "The transfer never began, or its process group has been destroyed");
    transfer.mapped().first->wait();
    return transfer.mapped().second;
  }

 private:
  std::mutex mutex_;
  c10::intrusive_ptr<Gloo> gloo_;
  std::map<int64_t, std::pair<WorkRef, at::Tensor>> transfers_;
  int64_t next_ = 0;
};

const at::Tensor& only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "Expected one tensor, but got ", tensors.size());
  return tensors[0];
}

at::Tensor flattened(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.scalar_type() == tensors[0].scalar_type(), "Expected tensors of one dtype, ",
                "but got ", tensors[0].scalar_type(), " and ", tensor.scalar_type());
  }
  return at::cat(c10::fmap(tensors, [](const at::Tensor& t) { return t.reshape({-1}); }));
}

Sizes element_counts(const Tensors& tensors) {
  return c10::fmap(tensors, [](const at::Tensor& t) { return t.numel(); });
}

void unflatten(const at::Tensor& flat, const Tensors& tensors) {
  const Tensors parts = flat.split_with_sizes(element_counts(tensors));
  for (size_t i = 0; i < parts.size(); ++i) tensors[i].copy_(parts[i].view(tensors[i].sizes()));
}

// Scaling is left to the device, where it fuses with its neighbours.
class Reduction {
 public:
  Reduction(ReduceOp op, int ranks) : op_(std::move(op)), ranks_(ranks) {}

  ReduceOp::RedOpType kind() const {
    return op_.op_ == ReduceOp::AVG || op_.op_ == ReduceOp::PREMUL_SUM ? ReduceOp::SUM : op_.op_;
  }

  std::string setting() const {
    constexpr std::array kNames{"sum", "avg", "product", "min", "max", "and", "or", "xor"};
    return concat("op=", kNames.at(kind()));
  }

  at::Tensor before(const at::Tensor& x) const {
    TORCH_CHECK(kind() == op_.op_ || x.is_floating_point() || x.is_complex(),
                "An average or a scaled sum needs floating-point tensors, but got ",
                x.scalar_type());
    if (op_.op_ != ReduceOp::PREMUL_SUM) return x;
    const auto& scale = dynamic_cast<const c10d::PreMulSumSupplement&>(*op_.supplement_);
    return scale.tensor_factor.defined() ? x * scale.tensor_factor.reshape({})
                                         : x * scale.double_factor;
  }

  void after(const at::Tensor& x) const {
    if (op_.op_ == ReduceOp::AVG) x.div_(ranks_);
  }

 private:
  ReduceOp op_;
  int ranks_;
};

// Its own ops on the caller's tensors are no part of the caller's computation.
using Unseen = at::AutoDispatchBelowADInplaceOrView;

class Group final : public c10d::Backend {
 public:
  explicit Group(const c10::intrusive_ptr<Gloo>& gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), link_(std::make_shared<Link>(gloo)) {}
  ~Group() override { link_->close(); }

  const std::string getBackendName() const override { return "xla"; }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo()->setTimeout(timeout); }
  void setSequenceNumberForGroup() override { gloo()->setSequenceNumberForGroup(); }
  uint64_t getSequenceNumberForGroup() override { return gloo()->getSequenceNumberForGroup(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo()->getBackendOptions(); }
  void abort() override { link_->close(); }

  void shutdown() override {
    finish_collectives();
    link_->close();
  }

  WorkRef barrier(const c10d::BarrierOptions& options) override {
    finish_collectives();
    gloo()->barrier(options)->wait();
    return done({});
  }

  WorkRef broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const int64_t root = checked(options.rootRank);
    in_place("broadcast", {concat("root=", root)}, only(tensors),
             [root](Gloo& gloo, Tensors& x, Tensors&) { return gloo.broadcast(x, {root}); });
    return done(tensors);
  }

  WorkRef allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const Unseen unseen;
    const Reduction how(options.reduceOp, size_);
    tensors[0].copy_(how.before(only(tensors)));
    in_place(
        "all_reduce", {how.setting()}, tensors[0],
        [op = how.kind()](Gloo& gloo, Tensors& x, Tensors&) { return gloo.allreduce(x, {op}); });
    how.after(tensors[0]);
    return done(tensors);
  }

  WorkRef allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    const Unseen unseen;
    Tensors flat{flattened(tensors)};
    allreduce(flat, options);
    unflatten(flat[0], tensors);
    return done(tensors);
  }

  WorkRef reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Unseen unseen;
    const Reduction how(options.reduceOp, size_);
    const int64_t root = checked(options.rootRank);
    // Gloo leaves partial sums on the other ranks.
    const at::Tensor sum = how.before(only(tensors)).clone();
    in_place("reduce", {how.setting(), concat("root=", root)}, sum,
             [op = how.kind(), root](Gloo& gloo, Tensors& x, Tensors&) {
               return gloo.reduce(x, {op, root});
             });
    if (root == rank_) how.after(tensors[0].copy_(sum));
    return done(tensors);
  }

  WorkRef allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    run("all_gather", {}, inputs, one_for_each_rank(outputs, only(inputs)),
        [](Gloo& gloo, Tensors& in, Tensors& out) {
          Lists lists{out};
          return gloo.allgather(lists, in);
        });
    return done(outputs[0]);
  }

  WorkRef _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions&) override {
    require_share(output, input);
    run("all_gather_into_tensor", {}, {input}, {output}, [](Gloo& gloo, Tensors& in, Tensors& out) {
      at::Tensor whole = out[0].view({-1});
      at::Tensor share = in[0].view({-1});
      return gloo._allgather_base(whole, share);
    });
    return done({output});
  }

  WorkRef allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i) _allgather_base(outputs.at(i), inputs[i], options);
    return done(outputs);
  }

  WorkRef gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const int64_t root = checked(options.rootRank);
    const Tensors targets = root == rank_ ? one_for_each_rank(outputs, only(inputs)) : Tensors();
    run("gather", {concat("root=", root)}, inputs, targets,
        [root](Gloo& gloo, Tensors& in, Tensors& out) {
          Lists lists(out.empty() ? 0 : 1, out);
          return gloo.gather(lists, in, {root});
        });
    return done(targets);
  }

  WorkRef scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    const int64_t root = checked(options.rootRank);
    const Tensors sources = root == rank_ ? one_for_each_rank(inputs, only(outputs)) : Tensors();
    run("scatter", {concat("root=", root)}, sources, outputs,
        [root](Gloo& gloo, Tensors& in, Tensors& out) {
          Lists lists(in.empty() ? 0 : 1, in);
          return gloo.scatter(out, lists, {root});
        });
    return done(outputs);
  }

  WorkRef reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    const Unseen unseen;
    at::Tensor whole = flattened(one_for_each_rank(inputs, only(outputs)));
    return _reduce_scatter_base(outputs[0], whole, options);
  }

  WorkRef _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    const Unseen unseen;
    require_share(input, output);
    const Reduction how(options.reduceOp, size_);
    run("reduce_scatter", {how.setting()}, {how.before(input)}, {output},
        [op = how.kind()](Gloo& gloo, Tensors& in, Tensors& out) {
          at::Tensor whole = in[0].view({-1});
          at::Tensor share = out[0].view({-1});
          return gloo._reduce_scatter_base(share, whole, {op});
        });
    how.after(output);
    return done({output});
  }

  WorkRef reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i)
      _reduce_scatter_base(outputs.at(i), inputs[i], options);
    return done(outputs);
  }

  WorkRef alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_splits,
                        Sizes& input_splits, const c10d::AllToAllOptions&) override {
    require_same_dtype(output, input);
    c10d::checkSplitSizes(input_splits, input, size_);
    c10d::checkSplitSizes(output_splits, output, size_);
    run("all_to_all",
        {concat("sent=(", join(input_splits, ", "), ')'),
         concat("received=(", join(output_splits, ", "), ')')},
        {input}, {output}, [output_splits, input_splits](Gloo& gloo, Tensors& in, Tensors& out) {
          Sizes received = output_splits;
          Sizes sent = input_splits;
          return gloo.alltoall_base(out[0], in[0], received, sent);
        });
    return done({output});
  }

  WorkRef alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    const Unseen unseen;
    Sizes received = element_counts(outputs);
    Sizes sent = element_counts(inputs);
    at::Tensor input = flattened(inputs);
    at::Tensor output = at::empty_like(flattened(outputs));
    alltoall_base(output, input, received, sent, options);
    unflatten(output, outputs);
    return done(outputs);
  }

  WorkRef send(Tensors& tensors, int peer, int tag) override {
    if (only(tensors).is_cpu()) return idle_gloo()->send(tensors, peer, tag);
    const at::Tensor ticket = begin("send", tensors, tensors[0], peer, tag, &Gloo::send);
    return done(tensors, [link = link_, id = id_, ticket] {
      const auto end = [link](Tensors& in, Tensors&) { link->end(in[0].item<int64_t>()); };
      communicate({"c10d::wait_send", id, {}, {ticket}, {}, false, end});
    });
  }

  WorkRef recv(Tensors& tensors, int peer, int tag) override {
    if (only(tensors).is_cpu()) return idle_gloo()->recv(tensors, peer, tag);
    const at::Tensor ticket = begin("recv", {}, tensors[0], peer, tag, &Gloo::recv);
    return done(tensors, [link = link_, id = id_, ticket, tensors] {
      const auto end = [link](Tensors& in, Tensors& out) {
        out[0].copy_(link->end(in[0].item<int64_t>()));
      };
      communicate({"c10d::wait_recv", id, {}, {ticket}, tensors, false, end});
    });
  }

  // The caller is told who sent it, so this one cannot wait.
  WorkRef recvAnysource(Tensors& tensors, int tag) override {
    if (only(tensors).is_cpu()) return idle_gloo()->recvAnysource(tensors, tag);
    const Unseen unseen;
    Tensors host{at::empty(tensors[0].sizes(), tensors[0].scalar_type())};
    const WorkRef work = idle_gloo()->recvAnysource(host, tag);
    work->wait();
    tensors[0].copy_(host[0]);
    return c10::make_intrusive<Received>(work->sourceRank());
  }

 private:
  using Start = std::function<WorkRef(Gloo& gloo, Tensors& inputs, Tensors& outputs)>;

  struct Received final : c10d::Work {
    explicit Received(int source) : source(source) { finish(); }
    int sourceRank() const override { return source; }
    int source;
  };

  c10::intrusive_ptr<Gloo> gloo() const { return link_->gloo(); }

  c10::intrusive_ptr<Gloo> idle_gloo() const {
    finish_collectives();
    return gloo();
  }

  void run(const char* name, std::vector<std::string> settings, Tensors inputs, Tensors outputs,
           Start start, bool writes_input = false) const {
    communicate({concat("c10d::", name), id_, std::move(settings), std::move(inputs),
                 std::move(outputs), writes_input,
                 [link = link_, start = std::move(start)](Tensors& in, Tensors& out) {
                   start(*link->gloo(), in, out)->wait();
                 }});
  }

  void in_place(const char* name, std::vector<std::string> settings, const at::Tensor& tensor,
                Start start) const {
    run(name, std::move(settings), {tensor}, {}, std::move(start), true);
  }

  // Two ranks may both send before they receive, so a transfer's start must not wait.
  at::Tensor begin(const char* name, const Tensors& sent, const at::Tensor& like, int peer, int tag,
                   WorkRef (Gloo::*start)(Tensors&, int, int)) const {
    TORCH_CHECK(checked(peer) != rank_, "Rank ", rank_, " cannot ", name, " with itself");
    at::Tensor ticket = at::empty({}, like.options().dtype(at::kLong));
    const auto action = [link = link_, sizes = like.sizes().vec(), dtype = like.scalar_type(), peer,
                         tag, start](Tensors& in, Tensors& out) {
      Tensors own{in.empty() ? at::empty(sizes, dtype) : in[0].clone()};
      out[0].fill_(link->begin((*link->gloo().*start)(own, peer, tag), own[0]));
    };
    std::vector<std::string> settings{concat("peer=", peer), concat("tag=", tag),
                                      c10::str("data=", like.scalar_type(), like.sizes())};
    communicate({concat("c10d::", name), id_, std::move(settings), sent, {ticket}, false, action});
    return ticket;
  }

  int64_t checked(int64_t rank) const {
    TORCH_CHECK(0 <= rank && rank < size_, "There is no rank ", rank, " in a group of ", size_);
    return rank;
  }

  static void require_same_dtype(const at::Tensor& a, const at::Tensor& b) {
    TORCH_CHECK(a.scalar_type() == b.scalar_type(), "Expected tensors of one dtype, but got ",
                a.scalar_type(), " and ", b.scalar_type());
  }

  void require_share(const at::Tensor& whole, const at::Tensor& share) const {
    require_same_dtype(whole, share);
    TORCH_CHECK(whole.numel() == share.numel() * size_, "Expected ", size_, " times ",
                share.numel(), " elements, one share for each rank, but got ", whole.numel());
  }

  const Tensors& one_for_each_rank(const Lists& lists, const at::Tensor& like) const {
    TORCH_CHECK(lists.size() == 1 && std::ssize(lists[0]) == size_, "Expected a list of ", size_,
                " tensors, one for each rank");
    for (const at::Tensor& tensor : lists[0]) {
      require_same_dtype(tensor, like);
      TORCH_CHECK(tensor.sizes() == like.sizes(), "Expected tensors of one shape, but got ",
                  tensor.sizes(), " and ", like.sizes());
    }
    return lists[0];
  }

  static inline std::atomic<int64_t> next_id_ = 0;
  int64_t id_ = next_id_++;
  std::shared_ptr<Link> link_;
};

// DDP warns of a device without a timer. The phases of its step only record, so they have no times.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_process_group(const c10::intrusive_ptr<Gloo>& gloo) {
  return c10::make_intrusive<Group>(gloo);
}

void register_ddp_timer() {
  c10d::TimerRegistry()->Register(kDeviceType,
                                  [](c10::Device) { return std::make_unique<NoTimer>(); });
}

}  // namespace tarry::aten
