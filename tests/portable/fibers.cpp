#include "tests/portable/fibers.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <memory>
#include <vector>

namespace attn::emulation {
namespace {

constexpr uint32_t kMaxThreads = 1024;
constexpr uint32_t kMaxLanes = 64;
constexpr size_t kStackBytes = size_t{64} << 10;
constexpr char kNanByte = -1;

enum class State : uint8_t { kReady, kAtInstruction, kAtBarrier, kDone };

// A fiber starts with setcontext, and then switches with _longjmp, which makes no system call.
struct Fiber {
  State state;
  Instruction instruction;
  uint32_t lanes;
  std::jmp_buf context;
  std::unique_ptr<char[]> stack;
};

struct Machine {
  Block block;
  const std::function<void()>* kernel;
  const char* broken_rule;
  uint32_t thread;
  std::jmp_buf scheduler;
  std::array<Fiber, kMaxThreads> fibers;
  std::array<void*, kMaxThreads> operands;
};

Machine machine;

[[gnu::noinline]] void jump(std::jmp_buf from, std::jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

void suspend(State state) {
  Fiber& fiber = machine.fibers[machine.thread];
  fiber.state = state;
  jump(fiber.context, machine.scheduler);
}

[[noreturn]] void fiber_main() {
  while (true) {
    (*machine.kernel)();
    suspend(State::kDone);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  // Stacks of different sizes keep the fibers' frames from sharing cache sets.
  const size_t bytes = kStackBytes + size_t{320} * machine.thread;
  fiber.stack = std::make_unique_for_overwrite<char[]>(bytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = bytes};
  makecontext(&context, fiber_main, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}

void resume(uint32_t thread) {
  machine.thread = thread;
  Fiber& fiber = machine.fibers[thread];
  if (fiber.stack == nullptr) return start(fiber);
  jump(machine.scheduler, fiber.context);
}

// Executes the instruction that lane `first` waits at, and so readies its group.
void execute_group(uint32_t first) {
  const Fiber& leader = machine.fibers[first];
  bool together = first % leader.lanes == 0;
  for (Fiber& fiber : std::span(machine.fibers).subspan(first, together ? leader.lanes : 0)) {
    together &= fiber.state == State::kAtInstruction && fiber.instruction == leader.instruction;
    fiber.state = State::kReady;
  }
  require(together, "all of a wave must execute a collective instruction");
  if (together) leader.instruction(std::span(machine.operands).subspan(first, leader.lanes));
}

// Until each of these threads is at a barrier or done.
void run_lanes(uint32_t begin, uint32_t end) {
  for (uint32_t t = begin; t < end; ++t) machine.fibers[t].state = State::kReady;
  for (bool moved = true; moved && machine.broken_rule == nullptr;) {
    moved = false;
    for (uint32_t t = begin; t < end; ++t) {
      if (machine.fibers[t].state == State::kReady) resume(t);
    }
    for (uint32_t t = begin; t < end; ++t) {
      if (machine.fibers[t].state != State::kAtInstruction) continue;
      execute_group(t);
      moved = true;
    }
  }
}

void run_block(uint32_t threads, bool backwards) {
  const uint32_t groups = (threads + kMaxLanes - 1) / kMaxLanes;
  const auto fibers = std::span(machine.fibers).first(threads);
  for (uint32_t waiting = threads; waiting > 0 && machine.broken_rule == nullptr;) {
    for (uint32_t i = 0; i < groups; ++i) {
      const uint32_t begin = (backwards ? groups - 1 - i : i) * kMaxLanes;
      run_lanes(begin, std::min(begin + kMaxLanes, threads));
    }
    waiting = std::ranges::count(fibers, State::kAtBarrier, &Fiber::state);
    require(waiting % threads == 0, "all of a block must reach a barrier");
  }
}

}  // namespace

const char* run(Dim3 grid, Dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  const uint32_t threads = block.x * block.y * block.z;
  const uint32_t blocks = grid.x * grid.y * grid.z;
  if (threads == 0 || threads > kMaxThreads || blocks == 0)
    return "a launch must have a valid size";

  std::vector<char> memory(2 * shared_bytes);  // The second half is a guard.
  const auto guard = std::span(memory).last(shared_bytes);
  machine.kernel = &kernel;
  machine.broken_rule = nullptr;
  for (uint32_t b = 0; b < blocks && machine.broken_rule == nullptr; ++b) {
    const Dim3 index(b % grid.x, b / grid.x % grid.y, b / grid.x / grid.y);
    machine.block = {grid, index, block, std::span(memory).first(shared_bytes)};
    std::ranges::fill(memory, kNanByte);
    run_block(threads, b % 2 != 0);
    require(std::ranges::count(guard, kNanByte) == std::ssize(guard),
            "stores must stay in shared memory");
  }
  // Fibers that stopped in the middle of the kernel must start afresh.
  if (machine.broken_rule != nullptr) machine.fibers = {};
  return machine.broken_rule;
}

const Block& current_block() { return machine.block; }
uint32_t current_thread() { return machine.thread; }

Dim3 current_thread_index() {
  const Dim3 size = machine.block.size;
  return {machine.thread % size.x, machine.thread / size.x % size.y,
          machine.thread / size.x / size.y};
}

void require(bool holds, const char* rule) {
  if (!holds && machine.broken_rule == nullptr) machine.broken_rule = rule;
}

void barrier() { suspend(State::kAtBarrier); }

void execute(Instruction instruction, int lanes, void* operands) {
  machine.fibers[machine.thread].instruction = instruction;
  machine.fibers[machine.thread].lanes = lanes;
  machine.operands[machine.thread] = operands;
  suspend(State::kAtInstruction);
}

}  // namespace attn::emulation
