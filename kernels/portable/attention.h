// The portable attention kernel: one body for decode and prefill, on NVIDIA and AMD.
//
// A block takes an item of the schedule, keeps its queries in shared memory, and streams K and V
// through one or two stages beside them. All waves both copy and multiply. Prefill is bound by the
// matrix instructions, and gives each wave its own rows. Decode is bound by memory and has few
// rows, so its waves share the keys of a stage. Several blocks run on a multiprocessor and cover
// each other's waits. shapes.h has the tile sizes, and wave/ all that differs between the vendors.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/portable/epilogue.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/loader.h"
#include "kernels/portable/scores.h"
#include "kernels/portable/softmax.h"

namespace attn::portable {

// Takes this wave's steps through a stage that holds the keys from index `first` on.
template <class C>
ATTN_DEVICE void attend_to_stage(const Task<C>& task, const ScoreRules<C>& rules,
                                 typename C::KTile q, Stage<C> stage, Range keys,
                                 Softmax<C>& softmax) {
#pragma unroll 1
  for (int32_t key = task.key_wave() * C::kWaveKeys; key < keys.size();
       key += task.key_waves() * C::kWaveKeys) {
    typename C::Scores scores = {};
    add_scores<C>(scores, q.from(task.first_row()), stage.k().from(key));
    rules.apply(scores, keys.begin + key, softmax.scale2);
    softmax.weigh(scores);
    softmax.add_values(scores, stage.v().from(key, task.first_value()));
    if constexpr (!C::kDecodes) break;
  }
}

template <class C>
ATTN_DEVICE void attend(const Task<C>& task, int32_t stages) {
  using Wave = typename C::Wave;
  const typename C::KTile q = Stage<C>{static_cast<uint32_t>(stages)}.k();
  const int32_t begin = task.item.keys.begin;
  const int32_t ahead = (stages - 1) * C::kKeys;

  const KeyMap<C> map(task);
  KeyLoader<C> loader(task, map);
  const QueryLoader<C> queries(task, q);
  queries.copy();
  loader.look_up(begin);
  const ScoreRules<C> rules(task, map);
  Softmax<C> softmax(task);
  const bool has_rows = task.first_row() < task.item.row_count;

  // Each turn starts the copy of one stage and then works on the other, if there are two.
  Stage<C> stage{0};
#pragma unroll 1
  for (int32_t first = begin - ahead; first < map.end(); first += C::kKeys) {
    if (first + ahead < map.end()) loader.copy(stage);
    Wave::commit_copies();
    loader.look_up(first + ahead + C::kKeys);
    stage.index ^= stages - 1;
    if (first < begin) continue;

    if (stages == 1) Wave::template wait_for_copies<0>();
    Wave::template wait_for_copies<1>();
    if (first == begin) queries.widen();
    loader.widen(stage);
    Wave::barrier();  // Every lane's copies into the stage have landed.
    if (has_rows) {
      attend_to_stage(task, rules, q, stage, {first, lesser(first + C::kKeys, map.end())}, softmax);
    }
    Wave::barrier();  // The stage has been read.
  }

  // An item with no keys has not waited for its queries.
  Wave::commit_copies();
  Wave::template wait_for_copies<0>();
  Wave::barrier();
  Epilogue<C>(task).store(softmax);
}

// The block's next index of prefill work. The first `workers` are taken without asking.
template <class Wave>
ATTN_DEVICE int32_t next_ticket(Header& header, int32_t workers) {
  if (Wave::thread() == 0) {
    store_as(Wave::shared(), workers + Wave::increment(&header.prefill_ticket));
  }
  Wave::barrier();  // The ticket is written.
  const auto ticket = load_as<int32_t>(Wave::shared());
  Wave::barrier();  // It has been read.
  return ticket;
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    attention_kernel(const ATTN_GRID_CONSTANT RunParams p, const Launch launch) {
  using Wave = typename C::Wave;
  allow_next_kernel();
  const Workspace& workspace = p.workspace;
  Header& header = *workspace.header;
  const bool decode = C::kDecodes && launch.phase == ATTN_PHASE_DECODE;
  const int32_t team = Wave::block() / workspace.team_size;
  // The shuffle tells the compiler that all lanes agree.
  const auto wave = static_cast<int32_t>(Wave::shuffle(Wave::thread() / Wave::kLanes, 0));

  // Reading the team's items together with the header saves a trip to memory.
  Range work = decode ? workspace.team_items[team] : Range{};
  if (!p.can_follow(header) || (decode && team >= header.decode_teams)) return;
  if (!decode) work = {Wave::block(), header.prefill_items * p.problem.kv_heads};

#pragma unroll 1
  while (!work.empty()) {
    const Item* item = nullptr;
    int32_t head = 0;
    if (decode) {
      item = &workspace.decode_items[work.begin];
      head = item->head_begin + Wave::block() - team * workspace.team_size;
    } else {
      const PrefillWork next = prefill_work(header.prefill_items, header.section_heads, work.begin);
      item = &workspace.prefill_items[next.item];
      head = next.head;
    }
    attend(Task<C>{*Wave::reread(&p), *item, head, wave}, launch.stages);
    work.begin = decode ? work.begin + 1 : next_ticket<Wave>(header, launch.workers);
  }
}

template <class Wave, int kFirst = 0>
Instance instance_for_wave(ShapeId shape) {
  if constexpr (kFirst + 1 < kShapeCount) {
    if (shape != kFirst) return instance_for_wave<Wave, kFirst + 1>(shape);
  }
  using C = Config<Wave, static_cast<ShapeId>(kFirst)>;
  return {attention_kernel<C>, C::kThreads};
}

}  // namespace attn::portable
