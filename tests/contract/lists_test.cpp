// Lists with lengths, lists of slots, and DeepSeek V4's window with an extra cache.
#include "tests/contract/test.h"

namespace attn::test {
namespace {

constexpr int32_t kVictim = 1;

Case with_list(int32_t top_k) {
  Case c{.requests = {{1, 300}, {3, 90}, {0, 9}, {2, 0}, {9, 6}}};
  c.plan.dim_qk = 64;
  c.plan.top_k = top_k;
  c.plan.block_size = 1;
  return c;
}

Case with_slots(Case c) {
  c.plan.indices_are_slots = 1;
  c.plan.causal = c.plan.extra_ratio > 0 ? 1 : 0;
  return c;
}

Case with_extra(int32_t ratio, int32_t top_k) {
  Case c = with_list(top_k);
  c.plan.kv_heads = c.plan.v_in_k = 1;
  c.layout.kv = KvLayout::kVInK;
  c.plan.window = 20;
  c.plan.extra_ratio = ratio;
  c.plan.extra_page_size = ratio > 0 ? 2 : 0;
  return c;
}

// Whole, and split over many workers.
void expect_right_at_any_split(Target& target, Case c, const std::string& name) {
  for (const int32_t multiprocessors : {1, 132}) {
    c.multiprocessors = multiprocessors;
    c.name = std::format("{} on {} SMs", name, multiprocessors);
    expect_right(target, c);
  }
}

ATTN_TEST(lengths_cut_lists_of_keys_and_of_blocks) {
  for (const int32_t block_size : {1, 16}) {
    Case c = with_list(208 / block_size);
    c.plan.block_size = block_size;
    c.plan.index_lens = 1;
    c.layout.out = Order::kHeadMajor;
    expect_right_at_any_split(target, c, std::format("blocks of {}", block_size));
  }
}

ATTN_TEST(slots_need_no_page_table) {
  for (const int32_t page_size : {1, 5, 64}) {
    Case c = with_slots(with_list(200));
    c.plan.page_size = page_size;
    c.plan.index_lens = page_size % 2;
    expect_right_at_any_split(target, c, std::format("pages of {}", page_size));
  }
}

ATTN_TEST(deepseek_v4) {
  for (const attn_row_format format : {ATTN_ROW_PLAIN, ATTN_ROW_PACKED_584}) {
    for (const auto& [ratio, top_k, slots] :
         {std::tuple{4, 40, false}, {4, 40, true}, {128, 0, false}, {0, 0, false}}) {
      Case c = with_extra(ratio, top_k);
      use_mla(c, 16, 512);
      c.plan.row_format = format;
      c.plan.window = 128;
      c.plan.index_lens = slots ? 1 : 0;
      c.sinks = ATTN_DTYPE_F32;
      c.requests = {{1, 520}, {3, 257}, {2, 0}, {5, 4}};
      expect_right_at_any_split(target, slots ? with_slots(c) : c,
                                std::format("format {}, ratio {}, slots {}", format, ratio, slots));
    }
  }
}

// With equal scores, an output is the share of each key that the query sees. This does not lean on
// the reference.
ATTN_TEST(a_query_sees_its_window_and_the_entries_that_are_complete) {
  Case c = with_extra(4, 0);
  c.plan.window = 3;
  c.requests = {{14, 14}};
  c.q = zero;
  c.k = one_hot;
  Layer layer(target, c);
  layer.step();
  for (int32_t p = 0; p < 14; ++p) {
    const int32_t entries = (p + 1) / 4;
    const double keys = std::min(p + 1, 3) + entries;
    std::vector<double> shares(c.plan.dim_qk);
    for (int32_t j = 0; j <= p; ++j)
      shares[j] = ((j > p - 3 ? 1 : 0) + (j < entries ? 1 : 0)) / keys;
    expect_row(layer.out, p, 0, shares, 1e-3, "out");
  }
}

ATTN_TEST(a_batch_does_not_change_an_invariant_plans_bits) {
  Case c = with_extra(1, 0);
  c.plan.batch_invariant = 1;
  c.requests = {{.q_len = 2, .kv_len = 2100, .seed = 7}};
  Layer alone(target, c);
  alone.step();
  c.requests.push_back({3, 700});
  expect_right(target, c, [&](Layer& layer) {
    expect(layer.out.bits(0, 2) == alone.out.bits(0, 2), "the bits differ");
  });
}

void expect_caught(Target& target, const char* name, const Case& c, attn_fault_kind kind,
                   const std::function<void(Layer&, int32_t token)>& spoil) {
  variant(name, [&] {
    Layer layer(target, c);
    spoil(layer, layer.q_begins[kVictim]);
    layer.masks.upload();
    require(layer.schedule(target.stream()));
    expect_fault(target, layer.run(target.stream()), layer.status, kind, kVictim);
    layer.download_outputs();
    expect_right(layer, {.ignored_request = kVictim});
  });
}

ATTN_TEST(bad_lengths_slots_and_pages_are_reported) {
  const auto first_entry = [](int32_t value) {
    return [=](Layer& layer, int32_t token) { layer.masks.block_indices.set(token, 0, 0, value); };
  };
  for (Case c : {with_list(30), with_extra(4, 30)}) {
    expect_caught(target, "an index below -1", c, ATTN_FAULT_BLOCK, first_entry(-2));
    expect_caught(target, "a slot below -1", with_slots(c), ATTN_FAULT_BLOCK,
                  first_entry(INT32_MIN));
    expect_caught(target, "a huge slot", with_slots(c), ATTN_FAULT_SLOT, first_entry(INT32_MAX));
    expect_caught(target, "the slot after the last", with_slots(c), ATTN_FAULT_SLOT,
                  [&](Layer& layer, int32_t token) {
                    first_entry((layer.extra ? layer.extra->kv : layer.kv).k.shape.tokens)(layer,
                                                                                           token);
                  });
    c.plan.index_lens = 1;
    for (const int32_t length : {-1, 31, INT32_MAX}) {
      expect_caught(target, "a length", c, ATTN_FAULT_BLOCK, [&](Layer& layer, int32_t token) {
        layer.masks.index_lens.set(token, 0, 0, length);
      });
    }
  }
  Case c = with_extra(4, 0);
  c.layout.index_dtype = ATTN_DTYPE_I64;
  for (const bool extra : {false, true}) {
    for (const double page : {-1.0, 0x1p40}) {
      expect_caught(target, "a page", c, ATTN_FAULT_PAGE, [&](Layer& layer, int32_t) {
        const PageTable& table = extra ? *layer.extra->table : *layer.table;
        table.pages->set(table.first_entry(kVictim) + 5, page);
        table.pages->upload();
      });
    }
  }
}

ATTN_TEST(plans_that_make_no_sense_are_refused) {
  const auto expect_refused = [&](const Case& c, int32_t attn_plan_desc::* field, int32_t value,
                                  std::initializer_list<const char*> words) {
    attn_plan_desc desc = plan_desc_of(c);
    desc.*field = value;
    attn_plan* plan = nullptr;
    expect_error(attn_plan_create(target.backend(), &desc, &plan), ATTN_ERROR_INVALID, words);
  };
  using Desc = attn_plan_desc;
  expect_refused(with_list(0), &Desc::index_lens, 1, {"top_k is 0", "index_lens"});
  expect_refused(with_list(8), &Desc::extra_page_size, 2, {"extra_page_size", "extra_ratio"});
  const Case slots = with_slots(with_list(8));
  expect_refused(slots, &Desc::causal, 1, {"causal", "indices_are_slots"});
  expect_refused(slots, &Desc::block_size, 16, {"block_size is 16", "indices_are_slots"});
  expect_refused(slots, &Desc::page_size, 0, {"page_size is 0", "indices_are_slots"});
  expect_refused(slots, &Desc::alibi, 1, {"alibi", "indices_are_slots"});
  const Case extra = with_extra(4, 8);
  expect_refused(extra, &Desc::window, 0, {"window", "extra_ratio"});
  expect_refused(extra, &Desc::v_in_k, 0, {"v_in_k", "extra_ratio"});
  expect_refused(extra, &Desc::cp_size, 2, {"cp_size", "extra_ratio"});
}

ATTN_TEST(runs_that_do_not_fit_their_plan_are_refused) {
  const auto expect_refused = [&](const Case& c, void (*change)(Layer&),
                                  std::initializer_list<const char*> words) {
    Layer layer(target, c);
    change(layer);
    expect_error(layer.run(target.stream()), ATTN_ERROR_INVALID, words);
  };
  const Case extra = with_extra(4, 8);
  expect_refused(extra, [](Layer& l) { l.args.extra_cache = nullptr; }, {"extra_cache is NULL"});
  expect_refused(extra, [](Layer& l) { l.args.extra_page_table = nullptr; },
                 {"extra_page_table is NULL"});
  expect_refused(extra, [](Layer& l) { l.args.extra_cache = l.kv.cache.get(); },
                 {"extra_cache's page_size is 16"});
  expect_refused(with_slots(extra), [](Layer& l) { l.args.extra_page_table = l.args.page_table; },
                 {"extra_page_table", "indices_are_slots"});
  expect_refused(with_list(8), [](Layer& l) { l.args.extra_cache = l.kv.cache.get(); },
                 {"extra_cache", "extra_ratio"});
  expect_refused(with_list(8), [](Layer& l) { l.args.index_lens = l.args.block_indices; },
                 {"without index_lens"});
  Case c = extra;
  c.plan.index_lens = 1;
  expect_refused(c, [](Layer& l) { l.args.index_lens_bytes = 4; }, {"index_lens_bytes"});
  c.plan.kv_dtype = target.fp8();
  expect_refused(c, [](Layer&) {}, {"k_scale", "extra_cache"});
}

}  // namespace
}  // namespace attn::test
