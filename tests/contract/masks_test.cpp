// Which keys each query sees, against pictures worked out by hand. With equal scores and one-hot
// values, an output row is 1 / n at each of the n keys that its query sees.
#include "tests/contract/test.h"

namespace attn::test {
namespace {

// One string for each query of a single request: x for a key that it sees.
using Picture = std::vector<std::string>;

void expect_picture(const Layer& layer, const Picture& rows) {
  for (int32_t query = 0; query < std::ssize(rows); ++query) {
    const std::string& row = rows[query];
    const auto seen = static_cast<double>(std::count(row.begin(), row.end(), 'x'));
    for (const int32_t head : {0, layer.desc.q_heads - 1}) {
      for (int32_t key = 0; key < std::ssize(row); ++key) {
        expect_near(layer.out.get(query, head, key), row[key] == 'x' ? 1 / seen : 0,
                    row[key] == 'x' ? 4e-3 / seen : 0,
                    std::format("query {}'s weight of key {}", query, key));
      }
      expect_near(layer.lse.get(query, head), std::log(seen), 1e-5,
                  std::format("query {}'s LSE", query));
    }
  }
}

// One head keeps a few queries in the decode kernel, and many heads send them to the prefill
// kernel.
void expect_sees(Target& target, Case c, const Picture& rows,
                 const std::function<void(Layer&)>& prepare = nullptr) {
  c.requests.resize(1);
  c.requests[0].q_len = static_cast<int32_t>(rows.size());
  c.requests[0].kv_len = static_cast<int32_t>(rows[0].size());
  c.plan.kv_heads = 1;
  c.q = zero;
  c.v = one_hot;
  for (const int32_t heads : {1, 96}) {
    variant(std::format("{} heads", heads), [&] {
      c.plan.q_heads = heads;
      Layer layer(target, c);
      if (prepare) prepare(layer);
      layer.masks.upload();
      layer.step();
      expect_picture(layer, rows);
      expect_right(layer);
    });
  }
}

void set_all(Array& array, std::initializer_list<int32_t> values) {
  int64_t index = 0;
  for (const int32_t value : values) array.set(index++, value);
}

ATTN_TEST(no_mask_shows_every_key) {
  Case c;
  c.plan.causal = 0;
  expect_sees(target, c, {"xxxxx", "xxxxx"});
  expect_sees(target, c, {"xx", "xx", "xx"});
}

ATTN_TEST(causal_queries_are_the_last_positions) {
  expect_sees(target, {}, {"xxxx..", "xxxxx.", "xxxxxx"});
}

ATTN_TEST(queries_at_negative_positions_see_nothing) {
  expect_sees(target, {}, {"..", "..", "x.", "xx"});
}

ATTN_TEST(window_counts_the_query_itself) {
  Case c;
  c.plan.window = 3;
  expect_sees(target, c, {"...xxx..", "....xxx.", ".....xxx"});
  c.plan.causal = 0;
  expect_sees(target, c, {"...xxxxx", "....xxxx", ".....xxx"});
}

ATTN_TEST(window_has_two_sides) {
  Case c;
  c.plan.causal = 0;
  c.plan.window = 2;
  c.plan.window_right = 3;
  expect_sees(target, c, {"xxx..", "xxxx.", ".xxxx", "..xxx", "...xx"});
  expect_sees(target, c, {"..", "x.", "xx", "xx", "xx"});
}

ATTN_TEST(chunks_are_aligned_to_position_0) {
  Case c;
  c.plan.chunk_size = 3;
  expect_sees(target, c, {"...xx...", "...xxx..", "......x.", "......xx"});
  c.plan.causal = 0;
  expect_sees(target, c, {"....", "xxx.", "xxx.", "xxx.", "...x"});
}

ATTN_TEST(tree_covers_the_last_keys) {
  Case c;
  c.plan.max_tree_len = 8;
  c.requests = {{.tree_len = 5}};
  expect_sees(target, c, {"xxxx.x..", "xxx.x.x.", "xxxx.x.x"},
              [](Layer& layer) { set_all(*layer.masks.tree_mask, {0b00101, 0b01010, 0b10101}); });
}

ATTN_TEST(tree_length_defaults_to_the_query_length) {
  Case c;
  c.plan.max_tree_len = 3;
  c.requests = {{.tree_len = 3}};
  expect_sees(target, c, {"xxx..", "xx.x.", "xxx.x"}, [](Layer& layer) {
    set_all(*layer.masks.tree_mask, {0b001, 0b010, 0b101});
    layer.batch.tree_lens = nullptr;
    layer.batch.tree_lens_bytes = 0;
  });
}

// The third query is the second's sibling, so it is at position 6.
ATTN_TEST(tree_keys_lie_at_their_depth) {
  const auto siblings = [](Layer& layer) { set_all(*layer.masks.tree_mask, {1, 3, 5}); };
  Case c{.requests = {{.tree_len = 3}}};
  c.plan.max_tree_len = 3;
  c.plan.window = 4;
  expect_sees(target, c, {"..xxxx..", "...xxxx.", "...xxx.x"}, siblings);
  c.plan.window = 0;
  c.plan.chunk_size = 7;
  expect_sees(target, c, {"xxxxxx..", "xxxxxxx.", "xxxxxx.x"}, siblings);
}

ATTN_TEST(depth_counts_tree_keys_that_are_no_queries) {
  Case c{.requests = {{.tree_len = 38}}};
  c.plan.max_tree_len = 40;
  c.plan.window = 4;
  // The paths are tree keys 0, 36 and 0, 1, 2, 33, 37.
  expect_sees(
      target, c,
      {".xxx...................................x.", "....xx..............................x...x"},
      [](Layer& layer) { set_all(*layer.masks.tree_mask, {1, 0b010000, 7, 0b100010}); });
}

ATTN_TEST(tree_positions_move_windows_and_chunks) {
  const auto place = [](Layer& layer) {
    set_all(*layer.masks.tree_mask, {0b0001, 0b0011, 0b0101, 0b1101});
    set_all(*layer.masks.tree_positions, {4, 5, 6, 8});
  };
  Case c{.requests = {{.tree_len = 4}}, .tree_positions = true};
  c.plan.max_tree_len = 4;
  c.plan.window = 3;
  expect_sees(target, c, {"..xxx...", "...xxx..", "....x.x.", "......xx"}, place);
  c.plan.window = 0;
  c.plan.chunk_size = 4;
  expect_sees(target, c, {"....x...", "....xx..", "....x.x.", ".......x"}, place);
}

ATTN_TEST(span_overrides_every_mask_but_the_window) {
  Case c{.requests = {{.spans = {{1, 6}}}}};
  c.plan.spans = 1;
  c.plan.window = 2;
  expect_sees(target, c, {"..xxxx..", "...xxx..", "....xx..", ".....xx.", "......xx"});
  c.plan.window = 0;
  c.plan.window_right = 1;
  c.plan.chunk_size = 4;
  expect_sees(target, c, {"xxxxxx..", ".xxxxx..", ".xxxxx..", "....xxx.", "....xxxx"});
}

// As in Gemma 3. With equal scores, the LSE counts the keys that a query sees.
ATTN_TEST(window_holds_in_an_image_that_is_longer) {
  Case c{.requests = {{.q_len = 1130, .kv_len = 1130, .spans = {{5, 1125}}}}, .q = zero};
  c.plan.q_heads = c.plan.kv_heads = 1;
  c.plan.spans = 1;
  c.plan.window = 1024;
  expect_right(target, c, [](Layer& layer) {
    for (int32_t p = 5; p < 1125; ++p) {
      expect_near(std::exp(layer.lse.get(p, 0)), 1125 - std::max(p - 1023, 0), 0.2,
                  std::format("the count of query {}", p));
    }
  });
}

ATTN_TEST(selected_blocks_are_causal_inside) {
  Case c;
  c.plan.page_size = 2;
  c.plan.top_k = 4;
  c.block_padding = 0;
  expect_sees(target, c, {"xx....", "..xxx.", "......"}, [](Layer& layer) {
    const std::array<std::array<int32_t, 4>, 3> blocks{
        {{2, -1, 0, -1}, {-1, -1, 2, 1}, {-1, -1, -1, -1}}};
    for (int32_t i = 0; i < 12; ++i)
      layer.masks.select(i / 4, 0, i % 4, blocks.at(i / 4).at(i % 4));
  });
}

ATTN_TEST(rank_sees_its_own_positions) {
  Case c;
  c.plan.cp_size = 3;
  c.plan.cp_rank = 1;
  c.plan.cp_interleave = 2;
  expect_sees(target, c, {"..xx......", "..xx....x.", "..xx....xx"});
  expect_sees(target, c, {"..", ".."});
  c.plan.window = 6;
  expect_sees(target, c, {"..xx......", "...x....x.", "........xx"});
}

// One key in thousands is lost in a tolerance, but not in the LSE of equal scores.
ATTN_TEST(long_contexts_count_each_key_once) {
  for (const int32_t window : {0, 1000}) {
    for (const int32_t multiprocessors : {132, 7}) {
      Case c{.requests = {{1, 9001}, {3, 4097}, {1, 1}, {20, 6000}, {300, 1200}, {1, 255}}};
      c.plan.window = window;
      c.multiprocessors = multiprocessors;
      c.q = zero;
      expect_right(target, c, [&](Layer& layer) {
        for (int32_t r = 0; r < std::ssize(c.requests); ++r) {
          const Request& request = c.requests[r];
          for (int32_t i = 0; i < request.q_len; ++i) {
            const int32_t keys = request.kv_len - request.q_len + i + 1;
            expect_near(std::exp(layer.lse.get(layer.q_begins[r] + i, i % 4)),
                        window > 0 ? std::min(keys, window) : keys, 0.2,
                        std::format("the count of request {}, query {}", r, i));
          }
        }
      });
    }
  }
}

}  // namespace
}  // namespace attn::test
