// Bad metadata on the device is reported, and harms neither memory nor other requests.
#include "src/verify/random_case.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

constexpr int32_t kVictim = 2;
constexpr double kHuge = 0x1p40;  // Its low 32 bits make a sound index.

void spoil(const ArrayPtr& array, int64_t index, double value) {
  array->set(index, value);
  array->upload();
}

// The first status that is not ATTN_OK. Unlike Layer::step, it runs after a failed schedule.
attn_status step_anyway(Layer& layer) {
  attn_status status = ATTN_OK;
  layer.target.finish([&] {
    status = layer.schedule(layer.target.stream());
    const attn_status ran = layer.run(layer.target.stream());
    if (status == ATTN_OK) status = ran;
  });
  layer.download_outputs();
  return status;
}

enum class Others : uint8_t { kStayRight, kUnspecified };

// Spoils request kVictim, first as a decode request and then as a prefill one. Then the same
// buffers must serve a sound batch again.
void expect_caught(Target& target, const char* name, Case c, attn_fault_kind kind,
                   const std::function<void(Layer&)>& spoil_it,
                   Others others = Others::kStayRight) {
  c.layout.index_dtype = ATTN_DTYPE_I64;
  c.multiprocessors = 132;
  for (const int32_t q_len : {2, c.plan.top_k > 0 ? 130 : 70}) {
    c.requests = {{1, 300}, {40, 100}, {q_len, 500}, {1, 600}, {3, 70}};
    if (c.plan.max_tree_len > 0) c.requests[kVictim].tree_len = q_len;
    variant(std::format("{}, {} queries", name, q_len), [&] {
      Layer layer(target, c);
      const attn_run_args sound = layer.args;
      spoil_it(layer);
      expect_fault(target, step_anyway(layer), layer.status, kind, kVictim);
      if (others == Others::kStayRight)
        expect_right(layer, {.effort = 0.1, .ignored_request = kVictim});
      layer.args = sound;
      layer.load(c.requests, c.prefixes, c.seed);
      layer.step();
      expect_right(layer, {.effort = 0.1});
    });
  }
}

ATTN_TEST(page_ids_out_of_range) {
  for (const int32_t page_size : {1, 16, 128}) {
    Case c;
    c.plan.page_size = page_size;
    const auto entry = [=](Layer& layer) {
      return layer.table->first_entry(kVictim) + 300 / page_size;
    };
    expect_caught(
        target, std::format("past pages of {}", page_size).c_str(), c, ATTN_FAULT_PAGE,
        [&](Layer& layer) { spoil(layer.table->pages, entry(layer), layer.kv.num_pages); });
    const double id = page_size == 16 ? kHuge : -1;
    expect_caught(target, std::format("page id {:g}", id).c_str(), c, ATTN_FAULT_PAGE,
                  [&](Layer& layer) { spoil(layer.table->pages, entry(layer), id); });
  }
  Case sparse{.block_padding = 0};
  sparse.plan.page_size = 128;
  sparse.plan.top_k = 4;
  expect_caught(target, "sparse", sparse, ATTN_FAULT_PAGE, [](Layer& layer) {
    spoil(layer.table->pages, layer.table->first_entry(kVictim) + 1, layer.kv.num_pages);
  });
  Case mla;
  use_mla(mla, 8);
  expect_caught(target, "MLA", mla, ATTN_FAULT_PAGE, [](Layer& layer) {
    spoil(layer.table->pages, layer.table->first_entry(kVictim), 1e9);
  });
}

ATTN_TEST(page_table_without_an_entry) {
  expect_caught(target, "row", {.layout = {.table = Table::kRows}}, ATTN_FAULT_PAGE,
                [](Layer& layer) { spoil(layer.table->rows, kVictim, 8); });
  Case roomy{.layout = {.table = Table::kCsr}};
  roomy.plan.max_kv_len = 5000;
  expect_caught(target, "short CSR row", roomy, ATTN_FAULT_PAGE,
                [](Layer& layer) { spoil(layer.kv_lens, kVictim, 5000); });
}

ATTN_TEST(lengths_over_capacity) {
  for (const double length : {601.0, -1.0, kHuge}) {
    expect_caught(target, std::format("KV length {:g}", length).c_str(), {}, ATTN_FAULT_KV_LEN,
                  [=](Layer& layer) { spoil(layer.kv_lens, kVictim, length); });
  }
  Case ragged{.layout = {.ragged = Ragged::kBoth}};
  ragged.plan.page_size = 0;
  expect_caught(target, "more than its rows", ragged, ATTN_FAULT_KV_LEN,
                [](Layer& layer) { spoil(layer.kv_lens, kVictim, 600); });
  expect_caught(
      target, "past kv_tokens", ragged, ATTN_FAULT_KV_LEN,
      [](Layer& layer) { layer.args.kv_tokens = 700; }, Others::kUnspecified);
}

ATTN_TEST(more_queries_than_the_plan_allows) {
  for (const int32_t limit : {1, 70}) {
    Case c{.requests = {{1, 300}, {limit, 100}, {limit + 1, 500}, {1, 600}}};
    c.plan.max_query_len = limit;
    variant(std::format("limit {}", limit), [&] {
      Layer layer(target, c);
      expect_fault(target, step_anyway(layer), layer.status, ATTN_FAULT_QUERY_LEN, kVictim);
      expect_right(layer, {.ignored_request = kVictim});
    });
  }
}

ATTN_TEST(unsound_offsets) {
  for (const double offset : {40.0, -1.0, 1e6, kHuge}) {
    expect_caught(
        target, std::format("query offset {:g}", offset).c_str(), {}, ATTN_FAULT_OFFSETS,
        [=](Layer& layer) { spoil(layer.q_offsets, kVictim + 1, offset); }, Others::kUnspecified);
  }
  expect_caught(
      target, "past num_tokens", {}, ATTN_FAULT_OFFSETS,
      [](Layer& layer) { layer.args.num_tokens = 42; }, Others::kUnspecified);
  Case ragged{.layout = {.ragged = Ragged::kOffsets}};
  ragged.plan.page_size = 0;
  expect_caught(
      target, "KV offsets", ragged, ATTN_FAULT_OFFSETS,
      [](Layer& layer) { spoil(layer.kv_offsets, kVictim + 1, 5); }, Others::kUnspecified);
}

ATTN_TEST(bad_trees_and_spans) {
  Case c{.tree_positions = true};
  c.plan.max_tree_len = 80;
  for (const int32_t length : {1, 81, -1}) {
    expect_caught(target, std::format("tree length {}", length).c_str(), c, ATTN_FAULT_MASK,
                  [=](Layer& layer) { spoil(layer.masks.tree_lens, kVictim, length); });
  }
  expect_caught(target, "tree position", c, ATTN_FAULT_MASK,
                [](Layer& layer) { spoil(layer.masks.tree_positions, kVictim * 80 + 1, -5); });
  Case spans;
  spans.plan.spans = 1;
  expect_caught(
      target, "span offsets", spans, ATTN_FAULT_MASK,
      [](Layer& layer) { spoil(layer.masks.span_offsets, kVictim + 1, 1e6); },
      Others::kUnspecified);
}

ATTN_TEST(block_index_below_minus_one) {
  Case c;
  c.plan.top_k = 4;
  c.plan.block_size = 128;
  expect_caught(target, "block", c, ATTN_FAULT_BLOCK, [](Layer& layer) {
    const Tensor& blocks = layer.masks.block_indices;
    spoil(blocks.array, blocks.index(layer.q_begins[kVictim], 1) + 2, -2);
  });
}

ATTN_TEST(bad_prefix_groups) {
  Case c{.prefixes = {{2, 96}, {2, 400}}};
  c.plan.shared_prefixes = 1;
  for (const int32_t end : {1, 6}) {
    expect_caught(target, std::format("group end {}", end).c_str(), c, ATTN_FAULT_PREFIX,
                  [=](Layer& layer) { spoil(layer.prefix_offsets, 2, end); });
  }
  expect_caught(target, "prefix length", c, ATTN_FAULT_PREFIX,
                [](Layer& layer) { spoil(layer.prefix_lens, 1, -1); });
}

ATTN_TEST(workspace_without_this_plan_s_schedule) {
  Layer layer(target, {.requests = mixed_batch()});
  expect_fault(target, layer.run(target.stream()), layer.status, ATTN_FAULT_WORKSPACE, 0);

  const Layer other(target, {.requests = {{1, 10}}});
  require(attn_schedule(other.plan.get(), &other.batch, layer.args.workspace,
                        layer.args.workspace_bytes, target.stream()));
  expect_fault(target, layer.run(target.stream()), layer.status, ATTN_FAULT_WORKSPACE, 0);
}

// Plans that differ only in their runs, or not at all, share a schedule.
ATTN_TEST(schedule_serves_only_plans_of_its_kind) {
  Layer layer(target, {.requests = {{1, 300}, {3, 20}}});
  const auto schedule_with = [&](const std::function<void(attn_plan_desc&)>& change) {
    attn_plan_desc desc = layer.desc;
    change(desc);
    attn_plan* plan = nullptr;
    require(attn_plan_create(target.backend(), &desc, &plan));
    const attn_status status = attn_schedule(plan, &layer.batch, layer.args.workspace,
                                             layer.args.workspace_bytes, target.stream());
    attn_plan_destroy(plan);
    require(status);
  };
  schedule_with([](attn_plan_desc& desc) { desc.scale *= 2; });
  require(layer.run(target.stream()));
  layer.download_outputs();
  expect_right(layer);

  // Each of these plans is gone before the run, and none may leave its number to another.
  for (int32_t more = 1; more <= 20; ++more) {
    schedule_with([&](attn_plan_desc& desc) { desc.max_kv_len += more; });
    expect_fault(target, layer.run(target.stream()), layer.status, ATTN_FAULT_WORKSPACE, 0);
  }
}

ATTN_TEST(record_keeps_the_lowest_request_until_cleared) {
  const Case c{.requests = std::vector<Request>(6, {1, 50})};
  Layer layer(target, c);
  spoil(layer.kv_lens, 4, -1);
  spoil(layer.table->pages, layer.table->first_entry(3), -7);
  spoil(layer.table->pages, layer.table->first_entry(5), -7);
  const attn_status status = step_anyway(layer);
  layer.load(c.requests, {}, 1);
  layer.step();
  expect_fault(target, status, layer.status, ATTN_FAULT_PAGE, 3);
  layer.step();
  expect_right(layer);
}

ATTN_TEST(record_is_optional) {
  Layer layer(target, {.requests = mixed_batch()});
  layer.batch.status = layer.args.status = nullptr;
  spoil(layer.table->pages, layer.table->first_entry(1), -7);
  assert_int_equal(step_anyway(layer), target.is_gpu() ? ATTN_OK : ATTN_ERROR_METADATA);
  expect_right(layer, {.ignored_request = 1});
}

// Any result will do, so long as the call ends and nothing outside the caller's buffers changes.
ATTN_TEST(scrambled_metadata_stays_inside_its_buffers) {
  for (int seed = 0; seed < repetitions(target, 60, 40); ++seed) {
    const Case c =
        random_case(target, seed % 2 == 0 ? ATTN_PHASE_DECODE : ATTN_PHASE_PREFILL, 900 + seed);
    variant(std::format("seed {}", seed), [&] {
      Layer layer(target, c);
      const Masks& m = layer.masks;
      std::vector<ArrayPtr> arrays{layer.q_offsets,      layer.kv_lens,     layer.kv_offsets,
                                   layer.prefix_offsets, layer.prefix_lens, m.tree_lens,
                                   m.tree_positions,     m.span_offsets,    m.spans,
                                   m.block_indices.array};
      if (const auto& t = layer.table) arrays.insert(arrays.end(), {t->pages, t->rows, t->offsets});
      std::erase(arrays, nullptr);
      Random random(seed);
      for (const int32_t which : random.permutation(static_cast<int32_t>(arrays.size()))) {
        Array& array = *arrays[which];
        const std::vector<uint8_t> sound = array.bytes();
        for (int64_t n = 1 + array.size() / 8; n > 0; --n) {
          const int64_t i = random.between(0, static_cast<int32_t>(array.size()) - 1);
          const double near = std::clamp(array.get(i), -1e9, 1e9) + random.between(-70, 70);
          array.set(i, random.pick<double>({near, near, 0, -1, INT32_MAX, INT32_MIN, 1 << 29}));
        }
        array.upload();
        const attn_status status = step_anyway(layer);
        expect(status == ATTN_OK || status == ATTN_ERROR_METADATA, attn_last_error());
        std::copy(sound.begin(), sound.end(), array.host());
        array.upload();
      }
      const std::string damage = target.take_damage();
      expect(damage.empty() && layer.out.gaps_poisoned(),
             "memory was harmed\n" + describe(c) + damage);
    });
  }
}

}  // namespace
}  // namespace attn::test
