#include "cpu/steps/actions.h"

namespace tarry::cpu {
namespace {

// Puts a call's addresses in `run.pointers`. Unless the results are given to the call, it leaves
// them in `run.results`.
template <class Body>
void call_with(const CallBuffers& buffers, bool gives_results, Run& run, const Body& body) {
  run.pointers.clear();
  for (const Address& address : buffers.operands) run.pointers.push_back(address.in(run));
  run.results.resize(gives_results ? 0 : buffers.results.size());
  for (size_t i = 0; i < buffers.results.size() && gives_results; ++i)
    run.pointers.push_back(run.addresses[buffers.results[i]]);
  body();
  for (size_t i = 0; i < run.results.size(); ++i)
    run.adopt(buffers.results[i], std::move(run.results[i]));
}

void call_routine(const RoutineCall& call, Run& run, JointWork* joint_work) {
  const Routine& routine = run.code.routines[call.routine];
  const CallBuffers& buffers = call.buffers;
  const bool gives_results = !buffers.results_are_dynamic || !routine.uses_library;
  for (size_t i = 0; i < buffers.results.size() && buffers.results_are_dynamic && gives_results;
       ++i)
    run.adopt(buffers.results[i], runtime::allocate(run.allocations[buffers.results[i]].bytes));
  call_with(buffers, gives_results, run, [&] {
    const std::span pointers(run.pointers);
    Routine::Frame frame{pointers.first(buffers.operands.size()),
                         pointers.subspan(buffers.operands.size()), run.results};
    frame.joint_work = joint_work;
    if (call.is_undoable) frame.undo = &run.undo;
    if (!call.weights) return routine.run(frame);
    RunWeights weights(*call.weights, run, [&call, &run] {
      for (const Action& action : call.preparation) action.run(run);
    });
    if (routine.uses_library) weights.load();
    frame.weights = &weights;
    std::optional<LaunchedEpilogue> epilogue;
    if (call.epilogue) frame.epilogue = &epilogue.emplace(*call.epilogue, run);
    routine.run(frame);
    if (epilogue && !epilogue->has_run()) (*call.epilogue)(run);
    if (call.weights->is_last_use) run.packed.erase(call.weights->shared);
  });
}

}  // namespace

void Action::run(Run& run) const {
  const std::vector<std::byte*>& at = run.addresses;
  match(
      *this, [&](const Launcher& x) { x(run); }, [&](const CopyUnwritten& x) { x(run); },
      [](const Undefined&) {},
      [&](const Copy& x) { copy_bytes(run.threads, at[x.from], at[x.to], x.bytes); },
      [&](const Paste& x) { x.region.in(run).paste(at[x.from], at[x.to]); },
      [&](const SaveRegion& x) { x.region.in(run).save(at[x.array], run.undo); },
      [&](const SaveOperand& x) {
        ByteRanges(x.callee->bytes_of(x.operand, run.runtime_scalars[x.scalar]).value(), 1)
            .save(at[x.array], run.undo);
      },
      [&](const Check& x) {
        if (*x.ok.in(run) == std::byte{0}) throw runtime::CheckFailed(x.origin);
      },
      [&](const HostCall& x) {
        call_with(x.buffers, false, run, [&] {
          run.given.call(*x.op, x.origin, run.pointers, x.first_runtime_scalar, run.results);
        });
      },
      [&](const RoutineCall& x) { call_routine(x, run, nullptr); },
      [&](const HorizontalFusion& x) {
        for (const Action& part : x.parts)
          call_routine(std::get<RoutineCall>(part), run, &run.joint_work);
        run.joint_work.finish(run.threads);
      },
      [&](const Wavefront& x) {
        std::vector<RowLoop> loops;
        for (const Action& part : x.parts) {
          const auto* const copy = std::get_if<CopyUnwritten>(&part);
          loops.push_back(copy != nullptr ? copy->row_loop(run)
                                          : std::get<Launcher>(part).row_loop(run));
        }
        run_wavefronts(run.threads, loops);
      });
}

std::span<const Action> Action::parts() const {
  using Parts = std::span<const Action>;
  return match(
      *this, [](const RoutineCall& x) { return Parts(x.preparation); },
      [](const HorizontalFusion& x) { return Parts(x.parts); },
      [](const Wavefront& x) { return Parts(x.parts); }, [](const auto&) { return Parts(); });
}

}  // namespace tarry::cpu
