#include "aten/record/signature.h"

#include <bit>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "aten/device/device.h"
#include "aten/device/host.h"
#include "aten/record/lowering.h"
#include "aten/record/probe.h"
#include "ir/hash.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

// Signatures that no tape or cached graph uses are dropped when there are this many.
constexpr size_t kFirstSweep = 1024;

class Table {
 public:
  static Table& instance() {
    static auto* const table = new Table;
    return *table;
  }
  static Table& of_meta_kernels() {
    static auto* const table = new Table;
    return *table;
  }

  std::shared_ptr<const Signature> find(const std::vector<int64_t>& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = signatures_.find(key);
    return found == signatures_.end() ? nullptr : found->second;
  }

  std::shared_ptr<const Signature> insert(const std::vector<int64_t>& key,
                                          const std::shared_ptr<Signature>& signature) {
    const std::scoped_lock lock(mutex_);
    if (signatures_.size() >= next_sweep_) {
      std::erase_if(signatures_, [](const auto& entry) { return entry.second.use_count() == 1; });
      next_sweep_ = signatures_.size() + kFirstSweep;
    }

    return signatures_.try_emplace(key, signature).first->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::vector<int64_t>, std::shared_ptr<const Signature>, WordsHash> signatures_;
  size_t next_sweep_ = kFirstSweep;
};

std::shared_ptr<Signature> immediate(const Arguments& arguments) {
  auto signature = std::make_shared<Signature>(arguments);
  signature->immediate = true;
  return signature;
}

}  // namespace

bool Guard::holds(const runtime::RuntimeScalar* scalars) const {
  const double value =
      is_float ? std::bit_cast<double>(scalars[scalar]) : static_cast<double>(scalars[scalar]);
  if (!std::isfinite(value)) return admits_non_finite;
  return value >= lowest && value <= highest && (!excludes_zero || value != 0);
}

Signature::Signature(const Arguments& arguments)
    : op(arguments.op), arguments(arguments), returns(op.returned_argument.size()) {
  op_name = op.name;
  op_id = op.id;
  draw_scalar = arguments.draw_scalar;
  has_fixed_scalars = arguments.has_fixed_scalars && !arguments.scalars.empty();
  fingerprint = WordsHash()(arguments.key);
  scalar_count = static_cast<int>(arguments.scalars.size());
  for (size_t i = 0; i < arguments.operands.size(); ++i) {
    operand_metas.push_back(Meta::of(*arguments.operands[i]));
    operands.push_back({operand_metas.back().type(), true, arguments.written[i]});
  }
}

int Signature::add_result(const Meta& meta) {
  result_metas.push_back(meta);
  results.push_back(meta.type());
  return static_cast<int>(results.size()) - 1;
}

void Signature::call(std::span<std::byte* const> storages,
                     const runtime::RuntimeScalar* runtime_scalars,
                     std::span<runtime::BufferRef> results) const {
  const HostScope scope;
  std::vector<at::Tensor> tensors;
  tensors.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    tensors.push_back(borrow(storages[i] + runtime_scalars[i] * operands[i].type.element_bytes,
                             operand_metas[i]));
  }
  torch::jit::Stack stack = arguments.fill(tensors, runtime_scalars + operands.size());
  op.call_on_host(stack);
  for (size_t r = 0; r < returns.size(); ++r) {
    if (returns[r].results.empty()) continue;
    std::vector<at::Tensor> values = tensors_in(std::move(stack[r]));
    for (size_t i = 0; i < returns[r].results.size(); ++i) {
      const int result = returns[r].results[i];
      if (result >= 0) results[result] = to_buffer(std::move(values.at(i)), result_metas[result]);
    }
  }
}

void Signature::rethrow(const std::exception_ptr& error, const std::string& note) const {
  try {
    std::rethrow_exception(error);
  } catch (c10::Error& eagers) {
    eagers.add_context(note);
    throw;
  } catch (const std::runtime_error& other) {
    throw std::runtime_error(other.what() + (' ' + note));
  }
}

std::shared_ptr<const Signature> signature_of(const Arguments& arguments,
                                              std::exception_ptr& refusal) {
  // A Meta kernel may give other strides than eager, so the device must not find its signatures.
  Table& table = trace::DryRun::plans_any_sizes() ? Table::of_meta_kernels() : Table::instance();
  if (auto known = table.find(arguments.key)) return known;
  const bool lowering_probes = arguments.op.rule != nullptr && arguments.op.rule->probes;
  if (lowering_probes && is_too_costly_to_probe(arguments)) return immediate(arguments);
  std::shared_ptr<Signature> signature;
  // A lowering may capture one of PyTorch's decompositions, which are Python.
  tracer().frontend().without_interruptions([&] { signature = try_lowering(arguments); });
  if (!signature && !lowering_probes && is_too_costly_to_probe(arguments))
    return immediate(arguments);
  if (!signature) signature = try_probe(arguments, refusal);
  if (!signature) return nullptr;
  if (arguments.op.checks_values) signature->index_ranges = index_ranges(arguments);
  return table.insert(arguments.key, signature);
}

void mark_immediate(const Arguments& arguments) {
  Table::instance().insert(arguments.key, immediate(arguments));
}

}  // namespace tarry::aten
