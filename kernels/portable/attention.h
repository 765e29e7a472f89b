// The portable attention kernel: one body for decode and prefill, on NVIDIA and AMD.
//
// A block takes an item of the schedule, keeps its queries in shared memory, and streams K and V
// through one or two stages beside them. All waves both copy and multiply. Prefill is bound by the
// matrix instructions, and gives each wave its own rows. Decode is bound by memory and has few
// rows, so its waves share the keys of a stage. Several blocks run on a multiprocessor and cover
// each other's waits. shapes.h has the tile sizes, and wave/ all that differs between the vendors.
//
//   wave      the lanes that run in step: a warp of 32 on NVIDIA, a wavefront of 64 on AMD
//   stage     shared memory for one tile of K and V
//   step      the keys of a stage that one wave multiplies at once
//   fragment  16 x 16 values, the unit of the matrix instructions
//   plain     an instance without the rarer options: see is_plain
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/portable/epilogue.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/loader.h"
#include "kernels/portable/scores.h"
#include "kernels/portable/softmax.h"

namespace attn::portable {

// A decode item of up to this many keys is bound by latency, and asks for all of them at once.
constexpr int32_t kShortItemKeys = 256;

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
    rules.apply(scores, keys.begin + key);
    softmax.weigh(scores);
    softmax.add_values(scores, stage.v().from(key, task.first_value()),
                       keys.begin - task.item.keys.begin);
    if constexpr (!C::kDecodes) break;
  }
}

// Runs the item's keys through `softmax`, and leaves shared memory free.
template <class C>
ATTN_DEVICE void attend_to_keys(const Task<C>& task, const KeyMap<C>& map, KeyLoader<C>& loader,
                                const QueryLoader<C>& queries, const ScoreRules<C>& rules,
                                int32_t stages, Softmax<C>& softmax) {
  using Wave = typename C::Wave;
  const int32_t begin = task.item.keys.begin;
  const int32_t ahead = (stages - 1) * C::kKeys;
  const bool has_rows = task.first_row() < task.item.row_count;
  // Waiting for one stage before starting the next saves a barrier. Decode wants both in flight.
  const bool waits_first = C::kPlain && !C::kDecodes && stages == 2;

  // Each turn starts the copy of one stage and then works on the other, if there are two.
  Stage<C> stage{0};
#pragma unroll 1
  for (int32_t first = begin - ahead; first < map.end(); first += C::kKeys) {
    if (waits_first && first >= begin) {
      Wave::template wait_for_copies<0>();
      Wave::barrier();  // One stage has landed, and the other has been read.
    }
    if (first + ahead < map.end()) loader.copy(stage);
    Wave::commit_copies();
    loader.look_up(first + ahead + C::kKeys);
    stage.index ^= stages - 1;
    if (first < begin) continue;

    if (!waits_first) {
      if (stages == 1) Wave::template wait_for_copies<0>();
      Wave::template wait_for_copies<1>();
      if (first == begin) queries.widen();
      loader.widen(stage);
      Wave::barrier();  // Every lane's copies into the stage have landed.
    }
    const Range keys{first, lesser(first + C::kKeys, map.end())};
    if (has_rows) attend_to_stage(task, rules, queries.tile(), stage, keys, softmax);
    if (!waits_first) Wave::barrier();  // The stage has been read.
  }

  // An item with no keys has not waited for its queries.
  Wave::commit_copies();
  Wave::template wait_for_copies<0>();
  Wave::barrier();  // Nothing more lands, and every stage has been read.
}

// Does one item. In prefill it returns the index of the block's next work: only the first `workers`
// are taken without a ticket.
template <class C>
ATTN_DEVICE int32_t attend(const Task<C>& task, const Launch& launch, bool decode) {
  using Wave = typename C::Wave;
  const QueryLoader<C> queries(task, Stage<C>{static_cast<uint32_t>(launch.stages)}.k());
  // A plain instance sets up from the schedule alone, so it can wait later.
  if constexpr (!C::kPlain) wait_for_prior_kernel();
  const KeyMap<C> map(task);
  const ScoreRules<C> rules(task, map);
  Softmax<C> softmax(task);
  if constexpr (C::kPlain && C::kDecodes) {
    queries.prefetch();
    if (task.item.keys.size() <= kShortItemKeys) prefetch_keys(task);
  }
  if constexpr (C::kPlain) wait_for_prior_kernel();
  allow_next_kernel();
  KeyLoader<C> loader(task, map);
  loader.look_up(task.item.keys.begin);
  queries.copy();
  attend_to_keys(task, map, loader, queries, rules, launch.stages, softmax);

  // The next ticket is drawn first, so that the atomic's latency overlaps the epilogue.
  const bool asks = !decode && Wave::thread() == 0;
  const int32_t ticket = asks ? Wave::increment(&task.p.workspace.header->prefill_ticket) : 0;
  Epilogue<C>(task).store(softmax);
  if (decode) return 0;

  if (asks) store_as(Wave::shared(), launch.workers + ticket);
  Wave::barrier();  // The ticket is written.
  const auto next = load_as<int32_t>(Wave::shared());
  Wave::barrier();  // It has been read.
  return next;
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    attention_kernel(const ATTN_GRID_CONSTANT RunParams p, const Launch launch) {
  using Wave = typename C::Wave;
  const Workspace& workspace = p.workspace;
  const Header& header = *workspace.header;
  const bool decode = C::kDecodes && launch.phase == ATTN_PHASE_DECODE;
  const int32_t team = Wave::block() / workspace.team_size;
  const auto wave = static_cast<int32_t>(Wave::uniform(Wave::thread() / Wave::kLanes));

  // Reading the team's items together with the header saves a trip to memory.
  Range work = decode ? workspace.team_items[team] : Range{};
  const bool usable = p.can_follow(header);
  if (!decode && usable) work = {Wave::block(), header.prefill_items * p.problem.kv_heads};
  if (!usable || (decode && team >= header.decode_teams) || work.empty()) {
    if (Wave::block() == 0) wait_for_prior_kernel();
    return;
  }
  // Where prefill has work, decode must wait before it lets that start: see dependent_launch.h.
  if (!decode || header.prefill_items == 0) allow_next_kernel();

#pragma unroll 1
  while (!work.empty()) {
    const Workspace& lists = Wave::reread(&p)->workspace;
    const Item* item = nullptr;
    int32_t head = 0;
    if (decode) {
      item = &lists.decode_items[work.begin];
      head = item->head_begin + Wave::block() - team * lists.team_size;
    } else {
      const PrefillWork next =
          prefill_work(lists.header->prefill_items, lists.header->section_heads, work.begin);
      item = &lists.prefill_items[next.item];
      head = next.head;
    }
    const Task<C> task{*Wave::reread(&p), *item, head, Wave::reread(wave)};
    const int32_t ticket = attend(task, launch, decode);
    // Every work draws one ticket, so this is the run's last. It resets the counter for the next.
    if (!decode && ticket == launch.workers + work.end - 1) {
      Wave::reread(&p)->workspace.header->prefill_ticket = 0;
    }
    work.begin = decode ? work.begin + 1 : ticket;
  }
}

template <class Wave, int kFirst = 0>
Instance instance_for_wave(ShapeId shape, bool plain) {
  if constexpr (kFirst + 1 < kShapeCount) {
    if (shape != kFirst) return instance_for_wave<Wave, kFirst + 1>(shape, plain);
  }
  constexpr auto kId = static_cast<ShapeId>(kFirst);
  constexpr bool kNvidia = Wave::kLanes == 32;
  if constexpr (kNvidia || (kId != kWideDecode128 && kId != kPrefill512)) {
    using General = Config<Wave, kId, false>;
    using Plain = Config<Wave, kId, kNvidia && has_plain_instance(kId)>;
    return {plain ? attention_kernel<Plain> : attention_kernel<General>, General::kThreads};
  } else {
    return {};  // No AMD card has the shared memory for it.
  }
}

}  // namespace attn::portable
