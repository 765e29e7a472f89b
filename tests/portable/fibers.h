// Runs a GPU kernel on the calling thread, a block at a time, with a fiber for each lane.
//
// Each 64 lanes run alone from one barrier to the next, in an order that alternates between blocks.
// So a missing barrier shows as a wrong result, not as a rare race.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace attn::emulation {

struct Dim3 {
  uint32_t x, y, z;
  constexpr Dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

// Shared memory starts as NaN. Returns the rule of the hardware that the kernel broke, or NULL.
const char* run(Dim3 grid, Dim3 block, size_t shared_bytes, const std::function<void()>& kernel);

// ---- For the running lane ----

struct Block {
  Dim3 grid;
  Dim3 index;
  Dim3 size;
  std::span<char> shared;
};

const Block& current_block();
uint32_t current_thread();  // Counts through the block.
Dim3 current_thread_index();

// Records that the kernel broke `rule`, unless `holds`.
void require(bool holds, const char* rule);

void barrier();

// Waits for an aligned group of `lanes`, and has `instruction` called once with all their operands.
using Instruction = void (*)(std::span<void* const> operands);
void execute(Instruction instruction, int lanes, void* operands);

template <class Operands>
Operands& of_lane(std::span<void* const> operands, size_t lane) {
  return *static_cast<Operands*>(operands[lane]);
}

template <class T>
T shuffle(T value, uint32_t lane, int lanes) {
  struct Operands {
    T value;
    uint32_t lane;
    T result;
  } own{value, lane, {}};
  const Instruction instruction = [](std::span<void* const> all) {
    for (size_t l = 0; l < all.size(); ++l) {
      auto& to = of_lane<Operands>(all, l);
      to.result = of_lane<Operands>(all, to.lane % all.size()).value;
    }
  };
  execute(instruction, lanes, &own);
  return own.result;
}

}  // namespace attn::emulation
