#include "aot/compiler.h"

#include <set>

#include "aot/code_builder.h"
#include "aot/regions.h"
#include "aot/weight_packer.h"
#include "cpu/link.h"
#include "cpu/steps/inspect.h"

namespace tarry::aot {
namespace {

using namespace compiled;

// A variant, with what its build has yet to make of it.
struct Draft {
  Variant variant;
  std::vector<int64_t> words;
  Sizes start;
  std::vector<std::optional<WeightsKey>>
      weights;  // by routine call, if they are the same at every size
};

class Compiler {
 public:
  Compiler(ExportedModel model, const Toolchain& tools, int descriptor)
      : model_(std::move(model)),
        manifest_(model_.manifest),
        tools_(tools),
        space_(manifest_, model_.hints, model_.example),
        arrays_(model_.state),
        file_(descriptor) {}

  std::vector<std::string> run() && {
    std::vector<std::vector<Draft>> drafts;
    for (const Toolchain::Target& target : tools_.targets)
      drafts.push_back(draft(target.named.target()));
    for (size_t i = 0; i < arrays_.all().size(); ++i) {
      const std::span<const std::byte> bytes = arrays_.all()[i];
      const bool is_zeros =
          std::ranges::all_of(bytes, [](std::byte x) { return x == std::byte{0}; });
      manifest_.arrays.push_back(
          {std::ssize(bytes), written_arrays_.contains(static_cast<int>(i)), is_zeros});
    }
    for (size_t t = 0; t < drafts.size(); ++t)
      manifest_.builds.push_back(build(tools_.targets[t], drafts[t]));
    file_.finish(std::move(manifest_));
    return {warnings_.begin(), warnings_.end()};
  }

 private:
  Plan plan_at(const Sizes& sizes, const cpu::Target& target) {
    return make_plan(model_.record(sizes), target, tools_.threads, tools_.frontend, arrays_);
  }

  std::vector<Draft> draft(const cpu::Target& target) {
    note_results(plan_at(model_.example, target));
    std::map<Sizes, Refusal> refusals;
    const auto plan = [&](const Sizes& sizes) {
      try {
        return encode(plan_at(sizes, target));
      } catch (const Refusal& refusal) {
        refusals.emplace(sizes, refusal);
        ArchiveWriter kind;
        kind(refusal.is_eagers);
        return kind;
      }
    };
    std::vector<Draft> drafts;
    const auto add = [&](const Region& region) {
      Draft& draft =
          drafts.emplace_back(Draft{.words = region.fit.words(), .start = region.fit.sizes()[0]});
      std::ranges::copy_if(region.box, std::back_inserter(draft.variant.bounds),
                           [](const Bound& x) { return x.least != SizeSpace::kUndefined; });
      const auto refusal = refusals.find(draft.start);
      refusal != refusals.end() ? note_refusal(draft, refusal->second)
                                : note_plans(draft, region.fit);
    };
    const Coverage coverage = divide_into_regions(space_, plan, add);
    if (coverage == Coverage::UsualSizes)
      warnings_.insert(
          concat("those of ", kUnusualSize, " or more need too many different programs"));
    if (coverage == Coverage::TooManyRegions) {
      throw Refusal(
          concat(
              "its dynamic sizes need more than ", kMaxRegions,
              " different programs. Export it with narrower ranges, or fewer dynamic dimensions"),
          false);
    }
    return drafts;
  }

  void note_refusal(Draft& draft, const Refusal& refusal) {
    draft.variant.refusal = concat("if ", model_.describe(draft.start), ", then ", refusal.what());
    const auto [least, most] = std::ranges::minmax(draft.start);
    if (refusal.is_eagers || least == 0) return;
    if (least > 1 && most < kUnusualSize) throw Refusal(draft.variant.refusal, false);
    warnings_.insert(draft.variant.refusal);
  }

  void note_plans(Draft& draft, const Fit& fit) {
    draft.variant.formulas = fit.formulas().all();
    draft.variant.patches = fit.patches();
    draft.variant.refusal = "they are too large";
    for (const Sizes& sizes : fit.sizes()) {
      Plan plan;
      try {
        plan = decode_plan(draft.words, draft.variant, sizes);
      } catch (const Error& error) {
        if (error.cause != Error::Argument) throw;
        continue;  // A temporary would pass the limit of an array's size.
      }
      if (!std::exchange(draft.variant.refusal, {}).empty()) draft.start = sizes;
      note_results(plan);
      const std::vector<cpu::RoutineCall*> calls = actions_of<cpu::RoutineCall>(plan);
      for (size_t i = 0; i < calls.size(); ++i) {
        std::optional<WeightsKey> key = key_of_weights(plan, *calls[i]);
        if (i == draft.weights.size()) draft.weights.push_back(key);
        if (draft.weights[i] != key) draft.weights[i].reset();
      }
    }
  }

  void note_results(const Plan& plan) {
    for (const Plan::Update& update : plan.updates) {
      if (update.target.is_argument) manifest_.parameters[update.target.index].is_written = true;
      if (!update.target.is_argument) written_arrays_.insert(update.target.index);
    }
    const bool is_first = !std::exchange(has_results_, true);
    for (size_t i = 0; i < plan.outputs.size(); ++i) {
      Result& result = manifest_.results.at(i);
      const ir::Type& type = plan.outputs[i].type;
      if (is_first) result = {result.name, type.dtype, type.shape};
      if (type.dtype != result.dtype || type.shape.size() != result.shape.size())
        throw Refusal(
            concat("the dtype or rank of its output '", result.name, "' depends on the sizes"),
            false);
      for (int d = 0; d < type.rank(); ++d)
        result.shape[d] = result.shape[d] == type.shape[d] ? type.shape[d] : -1;
    }
  }

  Build build(const Toolchain::Target& target, std::vector<Draft>& drafts) {
    const cpu::Target processor = target.named.target();
    Build build{.target = std::string(target.named.name),
                .arrays = std::vector(arrays_.all().size(), kNoBlob)};
    CodeBuilder code(processor, target.jit, tools_.disk);
    WeightPacker packer(processor, tools_.host, tools_.disk, tools_.threads, arrays_, file_);
    std::map<WeightsKey, int> numbers;
    for (Draft& draft : drafts) {
      Variant& variant = build.variants.emplace_back(std::move(draft.variant));
      if (!variant.refusal.empty()) continue;
      variant.plan = file_.add(std::as_bytes(std::span(draft.words)));
      Plan plan = decode_plan(draft.words, variant, draft.start);
      complete_launchers(plan, processor, tools_.threads);
      add_code(plan, variant, code);
      const std::vector<cpu::RoutineCall*> calls = actions_of<cpu::RoutineCall>(plan);
      std::set<const cpu::RoutineCall*> only_packed;
      for (size_t i = 0; i < calls.size(); ++i) {
        tools_.frontend.raise_if_interrupted();
        const auto is_written = [&](int input) {
          return written_arrays_.contains(plan.inputs[input].index);
        };
        if (!draft.weights[i] || std::ranges::any_of(calls[i]->weights->inputs, is_written)) {
          variant.weights.push_back(-1);
          continue;
        }
        const auto [entry, is_new] = numbers.try_emplace(*draft.weights[i], build.weights.size());
        StoredWeights& stored =
            is_new ? build.weights.emplace_back() : build.weights[entry->second];
        if (!stored.serve_every_size) packer.pack(plan, *calls[i], stored);
        if (stored.serve_every_size) only_packed.insert(calls[i]);
        variant.weights.push_back(entry->second);
      }
      add_arrays(plan, only_packed, build);
    }
    build.code = file_.add(code.linker.image);
    build.imports = std::move(code.linker.imports);
    build.routines = std::move(code.routine_symbols);
    return build;
  }

  void add_code(const Plan& plan, Variant& variant, CodeBuilder& code) const {
    const bool sizes_vary = !variant.patches.empty();
    for (cpu::Kernel kernel : plan.list.kernels) {
      KernelEntry& entry = variant.kernels.emplace_back(KernelEntry{code.add(kernel)});
      if (sizes_vary && std::exchange(kernel.has_scratch, false))
        entry.without_scratch = code.add(kernel);
    }
    prepare_routines(plan.list.routines, sizes_vary, tools_.threads, nullptr, code);
  }

  // Those that the plan reads as they are.
  void add_arrays(const Plan& plan, const std::set<const cpu::RoutineCall*>& only_packed,
                  Build& build) {
    const auto add = [&](cpu::AllocationId id) {
      const cpu::Allocation& x = plan.allocations[id];
      if (x.kind != cpu::Allocation::Input || plan.inputs[x.input].is_argument) return;
      const int array = plan.inputs[x.input].index;
      if (build.arrays[array] == kNoBlob && !manifest_.arrays[array].is_zeros)
        build.arrays[array] = file_.add(arrays_.all()[array]);
    };
    const auto visit = [&](const auto& self, const cpu::Action& action) -> void {
      const auto* const call = std::get_if<cpu::RoutineCall>(&action);
      auto [reads, writes] = accesses_of(action);
      if (only_packed.contains(call)) {
        reads.erase(reads.begin() + 1, reads.begin() + 1 + std::ssize(call->weights->operands));
      } else {
        for (const cpu::Action& part : action.parts()) self(self, part);
      }
      std::ranges::for_each(reads, add);
      std::ranges::for_each(writes, add);
      if (call == nullptr || !call->epilogue) return;
      for (const cpu::Address& address : call->epilogue->addresses) add(address.allocation);
    };
    for (const cpu::ProgramStep& step : plan.list.steps) {
      for (const cpu::Action& action : step.actions) visit(visit, action);
    }
    std::ranges::for_each(plan.results, add);
  }

  ExportedModel model_;
  Manifest& manifest_;
  const Toolchain& tools_;
  const SizeSpace space_;
  Arrays arrays_;
  FileWriter file_;
  std::set<int> written_arrays_;
  bool has_results_ = false;
  std::set<std::string> warnings_;
};

}  // namespace

std::vector<std::string> compile(ExportedModel model, const Toolchain& tools, int descriptor) {
  return Compiler(std::move(model), tools, descriptor).run();
}

}  // namespace tarry::aot
