// attn_select, against scores in float64.
#include "src/verify/select/indexer.h"
#include "tests/contract/test.h"

namespace attn::test {
namespace {

void expect_lists_right(Indexer& indexer) {
  const std::string faults = wrong_lists(indexer);
  expect(faults.empty(), std::format("{}:\n", indexer.desc.kernel) + faults);
  expect(indexer.status.take().kind == ATTN_FAULT_NONE, "a fault was reported");
}

void expect_right(Target& target, const SelectCase& c,
                  const std::function<void(Indexer&)>& more = nullptr) {
  variant(c.name, [&] {
    Indexer indexer(target, c);
    indexer.step();
    expect_lists_right(indexer);
    if (more) more(indexer);
  });
}

// Decode, drafts, a prompt that outgrows its lists, and requests that lack queries or keys.
std::vector<Request> mixed_requests(const Target& target) {
  if (target.emulated()) return {{1, 400}, {0, 30}, {3, 290}, {2, 1}};
  return {{1, 3000}, {0, 30}, {3, 700}, {70, 300}, {2, 1}, {1, 48}, {1, 49}};
}

// Calls test(case) for the indexers of DeepSeek V3.2, GLM-5, GLM-5.3-Flash and MiniMax M3.
void for_each_model(const Target& target, const std::function<void(SelectCase)>& test) {
  const SelectCase base{.name = "32 heads", .requests = mixed_requests(target)};
  test(base);
  SelectCase c = base;
  c.name = "64 heads";
  c.plan.q_heads = 64;
  test(c);
  c = base;
  c.name = "expanded groups";
  c.plan.ratio = 4;
  c.plan.expand_entries = 1;
  c.plan.page_size = 32;
  test(c);
  c = base;
  c.name = "blocks";
  use_block_scores(c);
  test(c);
  c.name = "blocks of 64";
  c.plan.page_size = 128;
  c.plan.block_size = 64;
  c.plan.top_k = 3;
  test(c);
}

std::vector<int32_t> list_of(const Indexer& indexer, int32_t token) {
  std::vector<int32_t> list(indexer.indices.shape.dim);
  for (int32_t i = 0; i < std::ssize(list); ++i)
    list[i] = static_cast<int32_t>(indexer.indices.get(token, 0, i));
  return list;
}

ATTN_TEST(each_model) {
  for_each_model(target, [&](SelectCase c) {
    for (const int32_t multiprocessors : {0, 1}) {
      c.multiprocessors = multiprocessors;
      expect_right(target, c);
    }
    c.plan.kernel = "portable_select";
    if (target.is_cuda()) expect_right(target, c);
  });
}

ATTN_TEST(slots_and_lengths) {
  for_each_model(target, [&](SelectCase c) {
    c.index_lens = true;
    c.layout.rows_before = c.layout.rows_after = 1;
    expect_right(target, c);
    if (c.plan.score_kind == ATTN_SCORE_BLOCK_MAX || c.plan.expand_entries != 0) return;
    c.plan.indices_are_slots = 1;
    for (const int32_t ratio : {1, 4}) {
      c.plan.ratio = ratio;
      expect_right(target, c);
    }
  });
}

ATTN_TEST(random_cases) {
  for (int seed = 0; seed < (target.emulated() ? 12 : repetitions(target, 150, 40)); ++seed)
    expect_right(target, random_select_case(target, seed));
}

ATTN_TEST_THAT_RUNS(kUnsanitized, long_context_and_long_lists) {
  SelectCase c{.requests = {{target.is_gpu() ? 2 : 1, target.emulated() ? 9000 : 140001}}};
  c.plan.top_k = 2048;
  for (const int32_t multiprocessors : {0, 1}) {
    c.multiprocessors = multiprocessors;
    expect_right(target, c);
  }
}

ATTN_TEST(long_lists_of_tied_or_ordered_scores) {
  SelectCase c{.requests = {{2, 7001}}};
  for (const int32_t top_k : {1, 700, 6000}) {
    c.plan.top_k = top_k;
    for (const int32_t run : {1, 2500, 7001}) {
      c.k = [run](Element e) { return e.d < 13 ? e.token / run >> e.d & 1 : 1; };
      expect_right(target, c);
    }
  }
}

// With so many lists, one block has each, and keeps more than its shared memory holds at once.
ATTN_TEST_THAT_RUNS(kUnsanitized, many_lists_that_keep_most_keys) {
  for (const int32_t tokens : {target.is_cuda() ? 70 : 1, target.is_cuda() ? 140 : 2}) {
    SelectCase c{.requests = {{tokens, 17000}}};
    c.plan.q_heads = 3;
    c.plan.dim = 16;
    c.plan.row_format = ATTN_ROW_PLAIN;
    c.plan.top_k = 12000;
    expect_right(target, c);
  }
}

// A GPU drops the scores from its cache by whole lines, which must hold nothing else.
ATTN_TEST(a_workspace_may_start_inside_a_line) {
  for_each_model(target, [&](SelectCase c) {
    c.requests = {{3, 4096}};
    c.plan.max_kv_len = 4096;
    Indexer indexer(target, c);
    const Array workspace(target, "workspace", ATTN_DTYPE_I32, indexer.workspace.size() + 4, 1);
    workspace.bind(indexer.args.workspace, indexer.args.workspace_bytes, 4);
    indexer.step();
    require(indexer.select(target.stream()));
    indexer.download();
    expect_lists_right(indexer);
  });
}

// A block that cannot hold its part of a list samples it, four neighbours at a time.
ATTN_TEST_THAT_RUNS(kUnsanitized, samples_that_mislead) {
  const std::pair<const char*, std::function<int32_t(int32_t)>> kSizes[] = {
      {"in no order", [](int32_t key) { return key * 7919 % 251; }},
      {"rising", [](int32_t key) { return key / 128; }},
      {"largest where sampled", [](int32_t key) { return key % 16 < 4 ? 5 + key % 251 : key % 5; }},
      {"least where sampled", [](int32_t key) { return key % 16 < 4 ? key % 5 : 5 + key % 251; }}};
  // Each count of lists gets other blocks, and clusters of them.
  std::vector<Request> requests{{2, 32768}};
  if (target.is_cuda())
    requests = {{4, 262144}, {16, 131072}, {20, 131072}, {40, 65536}, {70, 32768}, {140, 32768}};
  for (const auto& [name, size_of] : kSizes) {
    for (const Request& request : requests) {
      SelectCase c{.name = std::format("{}, {} tokens", name, request.q_len),
                   .requests = {request}};
      c.plan.q_heads = 3;
      c.plan.dim = 16;
      c.plan.row_format = ATTN_ROW_PLAIN;
      c.plan.top_k = 2048;
      c.k = [&](Element e) {
        return e.d == 0 ? size_of(e.token) : e.d == 1 ? -size_of(e.token) : 0;
      };
      expect_right(target, c);
    }
  }
}

// With room for so many keys, the workspace holds the scores of only a few tokens.
ATTN_TEST_THAT_RUNS(kUnsanitized, a_batch_takes_several_rounds) {
  SelectCase c{.requests = {{3, 200}, {target.emulated() ? 4 : 30, 300}, {1, 90}}};
  c.plan.max_kv_len = 1 << 24;
  expect_right(target, c, [&](Indexer& indexer) {
    expect(indexer.args.workspace_bytes < 257U << 20, "the workspace is over 257 MiB");
  });
}

ATTN_TEST(ties_go_to_the_lower_index) {
  SelectCase c{.requests = {{1, 900}}};
  c.plan.top_k = 5;
  c.k = [](Element e) { return e.d % 3 - 1; };
  expect_right(target, c, [](Indexer& indexer) {
    expect(list_of(indexer, 0) == std::vector{0, 1, 2, 3, 4}, "entries");
  });
  use_block_scores(c);
  c.plan.first_blocks = 1;
  c.plan.last_blocks = 2;
  expect_right(target, c, [](Indexer& indexer) {
    expect(list_of(indexer, 0) == std::vector{0, 1, 2, 17, 18}, "blocks");
  });
}

ATTN_TEST(nan_scores_come_first_and_stay_in_range) {
  for_each_model(target, [&](SelectCase c) {
    for (const int32_t apart : {97, 1}) {
      c.k = [apart](Element e) {
        return e.token % apart == 0 && e.d == 5 ? NAN : (e.token * 7 + e.d * e.d) % 5 - 2;
      };
      expect_right(target, c);
    }
  });
}

ATTN_TEST(one_graph_serves_changing_batches) {
  for_each_model(target, [&](SelectCase c) {
    c.layout.rows_after = 2;
    Indexer indexer(target, c);
    Graph graph(target, [&](void* stream) {
      const attn_status status = indexer.schedule(stream);
      return status != ATTN_OK ? status : indexer.select(stream);
    });
    for (const auto& requests : {{{2, 280}, {1, 350}}, std::vector<Request>{}, c.requests}) {
      indexer.load(requests);
      graph.replay();
      indexer.download();
      expect_lists_right(indexer);
    }
  });
}

ATTN_TEST(bad_metadata_leaves_other_requests_right) {
  for_each_model(target, [&](const SelectCase& c) {
    const auto expect_fault_in_first = [&](attn_fault_kind kind, const auto& array_of,
                                           double value) {
      Indexer indexer(target, c);
      Array& array = array_of(indexer);
      array.set(0, value);
      array.upload();
      const attn_status scheduled = indexer.schedule(target.stream());
      if (scheduled != ATTN_OK) indexer.args.status = nullptr;
      const attn_status selected = indexer.select(target.stream());
      expect_fault(target, scheduled != ATTN_OK ? scheduled : selected, indexer.status, kind, 0);
      indexer.download();
      const std::string faults = wrong_lists(indexer, 0);
      expect(faults.empty(), faults);
      for (const int32_t index : list_of(indexer, 0))
        expect(index >= -1 && index < c.requests[0].kv_len, std::format("index {}", index));
    };
    const auto lengths = [](Indexer& x) -> Array& { return x.kv_lens; };
    expect_fault_in_first(ATTN_FAULT_KV_LEN, lengths, -1);
    expect_fault_in_first(ATTN_FAULT_KV_LEN, lengths, INT32_MAX);
    expect_fault_in_first(ATTN_FAULT_OFFSETS, [](Indexer& x) -> Array& { return x.q_offsets; }, -4);
    expect_fault_in_first(
        ATTN_FAULT_PAGE, [](Indexer& x) -> Array& { return *x.table.pages; }, 1e6);
  });
}

// Scores that nothing has written may change from one read to the next, and top-k reads them twice.
ATTN_TEST(requests_that_overlap_get_no_lists_from_stale_scores) {
  for_each_model(target, [&](SelectCase c) {
    c.requests = {{7, 900}, {0, 30}, {7, 900}};
    Indexer indexer(target, c);
    const auto last_lists_with = [&](const std::vector<double>& offsets) {
      for (int32_t r = 0; r < std::ssize(offsets); ++r) indexer.q_offsets.set(r, offsets[r]);
      indexer.q_offsets.upload();
      indexer.schedule(target.stream());
      require(indexer.select(target.stream()));
      indexer.download();
      return std::array{list_of(indexer, 7), list_of(indexer, 8), list_of(indexer, 9)};
    };
    const auto lists = last_lists_with({3, 10, 0, 7});
    const auto sound = last_lists_with({3, 10, 10, 10});
    for (size_t t = 0; t < lists.size(); ++t) {
      expect(sound[t][0] >= 0, "a sound list is empty");
      expect(lists[t] == sound[t] || std::ranges::max(lists[t]) == -1, "a list is stale");
    }
  });
}

ATTN_TEST(a_schedule_must_fit_the_call) {
  Indexer indexer(target, {.requests = {{1, 100}, {2, 200}}});
  expect_fault(target, indexer.select(target.stream()), indexer.status, ATTN_FAULT_WORKSPACE, 0);
  require(indexer.schedule(target.stream()));
  indexer.args.num_tokens = 2;
  expect_fault(target, indexer.select(target.stream()), indexer.status, ATTN_FAULT_OFFSETS, 1);
}

ATTN_TEST(a_batch_has_only_offsets_and_lengths) {
  Indexer indexer(target, {.requests = {{1, 100}}});
  const attn_batch given = indexer.batch;
  const auto* words = static_cast<const int32_t*>(given.q_offsets);
  const auto expect_refused = [&](auto attn_batch::* field, auto value, const char* name) {
    indexer.batch = given;
    indexer.batch.*field = value;
    expect_error(indexer.schedule(target.stream()), ATTN_ERROR_INVALID, {name, "only q_offsets"});
  };
  expect_refused(&attn_batch::kv_offsets, words, "kv_offsets");
  expect_refused(&attn_batch::tree_lens, words, "tree_lens");
  expect_refused(&attn_batch::tree_positions, words, "tree_positions");
  expect_refused(&attn_batch::span_offsets, words, "span_offsets");
  expect_refused(&attn_batch::num_prefixes, 1, "num_prefixes");
}

ATTN_TEST(bad_descriptors_and_arguments) {
  const Indexer indexer(target, {.requests = {{1, 100}}});
  const auto expect_refused = [&](int32_t attn_select_desc::* field, int32_t value,
                                  std::initializer_list<const char*> words,
                                  attn_status status = ATTN_ERROR_INVALID) {
    attn_select_desc desc = indexer.desc;
    desc.*field = value;
    attn_plan* plan = nullptr;
    expect_error(attn_select_plan_create(target.backend(), &desc, &plan), status, words);
  };
  expect_refused(&attn_select_desc::score_kind, 2, {"score_kind"});
  expect_refused(&attn_select_desc::score_kind, ATTN_SCORE_BLOCK_MAX, {"ratio"});
  expect_refused(&attn_select_desc::top_k, 0, {"top_k"});
  expect_refused(&attn_select_desc::dim, 64, {"dim", "132"});
  expect_refused(&attn_select_desc::row_format, 656, {"row_format", "656"});
  expect_refused(&attn_select_desc::last_blocks, 1, {"last_blocks"});
  expect_refused(&attn_select_desc::q_heads, 65, {"q_heads", "64"}, ATTN_ERROR_UNSUPPORTED);

  const auto expect_invalid = [&](const auto& change, std::initializer_list<const char*> words) {
    attn_select_args args = indexer.args;
    change(args);
    expect_error(attn_select(indexer.plan.get(), indexer.kv.cache.get(), &args, target.stream()),
                 ATTN_ERROR_INVALID, words);
  };
  expect_invalid([](auto& args) { args.weights = nullptr; }, {"weights"});
  expect_invalid([](auto& args) { args.indices_bytes -= 4; }, {"indices"});
  expect_invalid([](auto& args) { args.num_tokens = 2; }, {"max_tokens"});
  const auto run = sized<attn_run_args>();
  expect_error(attn_run(indexer.plan.get(), nullptr, &run, target.stream()), ATTN_ERROR_INVALID,
               {"another operation"});
}

}  // namespace
}  // namespace attn::test
