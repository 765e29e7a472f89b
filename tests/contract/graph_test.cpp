// The defining feature: one captured graph stays right for any batch within its plan's capacities.
#include "src/verify/random_case.h"
#include "tests/contract/new_tokens.h"

#include <deque>

#include "tests/contract/test.h"

namespace attn::test {
namespace {

constexpr int32_t kRequests = 24;
constexpr int32_t kTokens = 400;
constexpr int32_t kLongestKv = 3000;
constexpr int32_t kKeys = 6000;  // In a batch.
constexpr int32_t kPrefixes = 3;

// From one request to all, from decode alone to prefill alone, with unused requests anywhere.
std::vector<Request> random_batch(const attn_plan_desc& plan, Random& random) {
  std::vector<Request> requests(kRequests);
  const double prefill_share = random.pick({0.0, 0.15, 0.5, 1.0});
  const std::vector<int32_t> order = random.permutation(kRequests);
  int32_t tokens = kTokens;
  int32_t keys = kKeys;
  for (int32_t i = random.chance(0.2) ? kRequests : random.length(kRequests); i > 0; --i) {
    const int32_t wanted =
        random.chance(prefill_share) ? random.between(1, 300) : random.pick({1, 1, 1, 2, 4});
    const int32_t q_len = std::min({wanted, plan.max_query_len, tokens});
    Request& request = requests[order[i - 1]];
    request = random_request(plan, q_len, std::clamp(keys, 1, kLongestKv), random);
    tokens -= q_len;
    keys -= request.kv_len;
  }
  return requests;
}

// Captures schedule, cache write and run once, before the device has seen any real batch.
void expect_replays_right(Target& target, Case c, int32_t max_query_len, int replays) {
  c.plan.max_tokens = kTokens;
  c.plan.max_query_len = max_query_len;
  c.requests.resize(kRequests);
  c.requests[0].kv_len = kLongestKv;
  c.layout.rows_after = kTokens;
  c.layout.spare_pages = (kKeys - kLongestKv) / c.plan.page_size + 2 * kRequests;
  c.prefixes.resize(c.plan.shared_prefixes != 0 ? kPrefixes : 0);
  c.multiprocessors = 132;
  Layer layer(target, c);
  NewTokens fresh(layer);
  Graph graph(target, [&](void* stream) {
    attn_status status = layer.schedule(stream);
    if (status == ATTN_OK) status = fresh.write(stream);
    return status == ATTN_OK ? layer.run(stream) : status;
  });

  for (int replay = 0; replay < replays; ++replay) {
    variant(std::format("replay {}", replay), [&] {
      Random random(replay);
      const std::vector<Request> requests = random_batch(layer.desc, random);
      const auto groups = static_cast<int32_t>(c.prefixes.size());
      layer.load(requests, random_prefixes(requests, groups, c.plan.page_size, random), replay);
      fresh.hold_back();
      graph.replay();
      layer.download_outputs();
      expect_right(layer, {.effort = 0.25});
    });
  }
}

ATTN_TEST(one_graph_serves_any_lengths_and_any_mix) {
  expect_replays_right(target, {}, kTokens, repetitions(target, 300, 200));
}

ATTN_TEST(decode_only_with_window_and_sinks) {
  Case c{.layout = {.table = Table::kRows}, .sinks = ATTN_DTYPE_BF16};
  c.plan.q_heads = 16;
  c.plan.dim_qk = 64;
  c.plan.page_size = 1;
  c.plan.window = 128;
  expect_replays_right(target, c, 1, repetitions(target, 40, 20));
}

ATTN_TEST(drafts_over_an_fp8_cache) {
  Case c{.layout = {.kv = KvLayout::kHnd, .table = Table::kCsr}, .tree_positions = true};
  c.plan.kv_dtype = target.fp8();
  c.plan.max_tree_len = 20;
  expect_replays_right(target, c, 16, repetitions(target, 40, 20));
}

ATTN_TEST(sparse_indices_change_between_replays) {
  Case c{.layout = {.kv = KvLayout::kPackedRows}};
  c.plan.q_heads = 32;
  c.plan.kv_dtype = target.fp8();
  c.plan.page_size = 128;
  c.plan.top_k = 6;
  for (const int32_t queries : {1, 4}) {
    expect_replays_right(target, c, queries, repetitions(target, 20, 10));
  }
  c.plan.q_heads = 4;
  expect_replays_right(target, c, kTokens, repetitions(target, 40, 4));
}

ATTN_TEST(prefix_groups_change_between_replays) {
  Case c;
  c.plan.shared_prefixes = 1;
  expect_replays_right(target, c, 4, repetitions(target, 40, 20));
  expect_replays_right(target, c, kTokens, repetitions(target, 20, 10));
}

ATTN_TEST(mla_decode) {
  Case c;
  use_mla(c, 16);
  c.plan.page_size = 64;
  expect_replays_right(target, c, 4, repetitions(target, 20, 10));
}

// Layers in a chain: each takes its Q, and its new K and V, from the output of the one before.
// Pairs of layers share a plan and a schedule, and all share one workspace. Every output starts as
// NaN, so a kernel that starts too early reads NaN.
class Chain {
 public:
  Chain(Target& target, Case c) {
    for (int l = 0; l < kLayers; ++l) {
      c.seed = l + 1;
      c.plan.window = l / 2 % 2 == 0 ? 0 : 100;
      Layer& layer = layers_.emplace_back(target, c);
      NewTokens& fresh = fresh_.emplace_back(layer);
      fresh.hold_back();
      if (l % 2 == 1) layer.plan = layers_[l - 1].plan;
      if (l == 0) continue;
      layer.q = fresh.k = fresh.v = layers_[l - 1].out;
      fresh.k.packed = fresh.v.packed = false;
      fresh.v.offset = fresh.v.head_stride * c.plan.kv_heads;
      ATTN_BIND(layer.args, q, layer.q);
      ATTN_BIND(fresh.args, k, fresh.k);
      ATTN_BIND(fresh.args, v, fresh.v);
    }
    const Layer& roomiest =
        layers_[layers_[0].args.workspace_bytes < layers_[2].args.workspace_bytes ? 2 : 0];
    for (Layer& layer : layers_) {
      layer.args.workspace = roomiest.args.workspace;
      layer.args.workspace_bytes = roomiest.args.workspace_bytes;
    }
  }

  // Without `writes` the caches are already filled, and one run follows another directly.
  attn_status step(void* stream, bool writes) const {
    attn_status status = ATTN_OK;
    for (int l = 0; l < kLayers && status == ATTN_OK; ++l) {
      if (l % 2 == 0) status = layers_[l].schedule(stream);
      if (status == ATTN_OK && writes) status = fresh_[l].write(stream);
      if (status == ATTN_OK) status = layers_[l].run(stream);
    }
    return status;
  }

  // Also takes the new keys out of the caches, if the next step writes them.
  void poison(bool writes) const {
    for (const NewTokens& fresh : fresh_) {
      fresh.layer.poison_outputs();
      if (!writes) continue;
      const KvStore& kv = fresh.layer.kv;
      for_each_row(fresh, [&](int32_t, int32_t head, int32_t slot) {
        kv.k.poison(slot, head);
        kv.v.poison(slot, head);
      });
      kv.upload();
    }
  }

  void expect_each_right() {
    for (int l = 0; l < kLayers; ++l) {
      Layer& layer = layers_[l];
      const NewTokens& fresh = fresh_[l];
      for_each_row(fresh, [&](int32_t token, int32_t head, int32_t slot) {
        copy_row(layer.kv.k, slot, head, fresh.k, token);
        copy_row(layer.kv.v, slot, head, fresh.v, token);
      });
      layer.download_outputs();
      variant(std::format("layer {}", l), [&] { expect_right(layer, {.effort = 0.25}); });
    }
  }

  std::vector<uint8_t> last_bits() const {
    layers_.back().download_outputs();
    return layers_.back().out.array->bytes();
  }

 private:
  static constexpr int kLayers = 6;

  static void for_each_row(const NewTokens& fresh,
                           const std::function<void(int32_t, int32_t, int32_t)>& visit) {
    for (int32_t token = 0; token < fresh.k.shape.tokens; ++token) {
      for (int32_t head = 0; head < fresh.layer.desc.kv_heads; ++head) {
        visit(token, head, static_cast<int32_t>(fresh.slots.get(token)));
      }
    }
  }

  std::deque<Layer> layers_;
  std::deque<NewTokens> fresh_;
};

ATTN_TEST(each_layer_waits_for_the_one_before) {
  for (const auto& requests : std::initializer_list<std::vector<Request>>{
           {{1, 5}, {1, 60}, {1, 17}},
           {{1, 4000}, {1, 20}, {2, 900}},
           {{600, 600}, {130, 200}},
           {{300, 400}},
           {{1, 3000}, {300, 300}, {1, 9}, {20, 2500}, {4, 700}}}) {
    variant(std::format("first request {}:{}", requests[0].q_len, requests[0].kv_len), [&] {
      Chain chain(target, {.requests = requests, .multiprocessors = 132});
      Graph writing(target, [&](void* stream) { return chain.step(stream, true); });
      Graph running(target, [&](void* stream) { return chain.step(stream, false); });
      writing.replay();
      chain.expect_each_right();
      const std::vector<uint8_t> first = chain.last_bits();
      for (int repeat = 0; repeat < repetitions(target, 18, 2); ++repeat) {
        const bool writes = repeat % 2 == 1;
        chain.poison(writes);
        if (repeat % 3 == 2) {
          target.finish([&] { require(chain.step(target.stream(), writes)); });
        } else {
          (writes ? writing : running).replay(1 + repeat % 3);
        }
        expect(chain.last_bits() == first, std::format("repeat {} gave other bits", repeat));
      }
    });
  }
}

}  // namespace
}  // namespace attn::test
