// attn_select_capture: its file holds all that a call depends on, and little else.
#include "src/verify/select/indexer.h"
#include "src/verify/select/replay.h"

#include "tests/contract/replay_fixture.h"

namespace attn::test {
namespace {

using formats::SelectCaptureT;

attn_status capture(const Indexer& indexer, const std::string& path, int32_t tensors = 1) {
  const attn_capture_desc desc{sizeof desc, tensors, path.c_str()};
  return attn_select_capture(indexer.plan.get(), indexer.kv.cache.get(), &indexer.batch,
                             &indexer.args, &desc, indexer.target.stream());
}

SelectCaptureT captured(const Indexer& indexer, int32_t tensors = 1) {
  const Scratch scratch;
  require(capture(indexer, scratch.path("call"), tensors));
  return formats::read_select_capture(scratch.path("call"));
}

// From nothing but the capture.
struct Rerun {
  Rerun(Target& target, const SelectCaptureT& capture)
      : device(fresh_device(target, capture.origin->multiprocessors)),
        plan(create_plan(capture), attn_plan_destroy),
        replay(device, plan.get(), capture),
        status(replay.step()) {}

  attn_plan* create_plan(const SelectCaptureT& capture) const {
    attn_select_desc desc = formats::desc_of(*capture.plan);
    desc.kernel = capture.choice->decode_kernel.c_str();
    attn_plan* made = nullptr;
    require(attn_select_plan_create(device.backend, &desc, &made));
    return made;
  }

  std::string wrong(const SelectReplay::Result& result, double products = INFINITY) const {
    return replay.wrong_lists(result, replay.choose(result, replay.result(), products));
  }

  ReplayDevice device;
  std::shared_ptr<attn_plan> plan;
  SelectReplay replay;
  uint64_t status;
};

SelectCase small_case() { return {.requests = {{2, 200}, {0, 500}, {1, 65}}}; }

ATTN_TEST(a_replay_of_select_gives_the_same_lists) {
  for (int seed = 0; seed < repetitions(target, 40, 24); ++seed) {
    const SelectCase c = random_select_case(target, seed);
    variant(c.name, [&] {
      const Indexer indexer(target, c);
      indexer.step();
      SelectCaptureT capture = captured(indexer, seed % 4 != 0 ? 1 : 0);
      if (!capture.has_tensors) invent_inputs(capture);
      const Rerun rerun(target, capture);
      assert_int_equal(rerun.status, 0);
      const SelectReplay::Result result = rerun.replay.result();
      const std::string wrong = rerun.wrong(result, 2e7);
      expect(wrong.empty(), wrong);
      if (!capture.has_tensors) return;
      expect(result.indices == capture.indices->data, "the lists differ");
      expect(result.index_lens == rerun.replay.recorded().index_lens, "the lengths differ");
    });
  }
}

ATTN_TEST(a_select_capture_has_only_the_pages_that_are_used) {
  const Indexer indexer(target, small_case());
  indexer.step();
  std::vector<int32_t> used = indexer.pages[0];
  used.insert(used.end(), indexer.pages[2].begin(), indexer.pages[2].end());
  const SelectCaptureT capture = captured(indexer);
  expect(capture.pages->original_ids == used, "other pages are recorded");
  assert_int_equal(capture.k->data.size(), 6 * 64 * 132);
  assert_int_equal(captured(indexer, 0).k->data.size(), 0);
}

ATTN_TEST(a_wrong_recorded_list_is_found_first) {
  const Indexer indexer(target, small_case());
  indexer.step();
  const SelectCaptureT capture = captured(indexer);
  const Rerun rerun(target, capture);
  SelectReplay::Result recorded = rerun.replay.recorded();
  for (int32_t i = 0; i < 48; ++i) ref_store(recorded.indices.data(), ATTN_DTYPE_I32, 48 + i, i);
  const std::string wrong = rerun.wrong(recorded, 1);
  expect(wrong.starts_with("request 0, position 199, list 0: it keeps a score"), wrong);
}

ATTN_TEST(a_bad_page_of_select_is_replayed_as_a_fault) {
  Indexer indexer(target, small_case());
  Random random(1);
  indexer.pages[2][0] = 1 << 20;
  indexer.table.fill(indexer.pages, 0, random);
  target.finish([&] {
    require(indexer.schedule(target.stream()));
    indexer.select(target.stream());
  });
  const SelectCaptureT capture = captured(indexer);
  assert_int_not_equal(capture.status, 0);
  assert_int_equal(Rerun(target, capture).status, capture.status);
}

ATTN_TEST(bad_select_captures_are_refused) {
  const Indexer indexer(target, small_case());
  indexer.step();
  expect_error(capture(indexer, ""), ATTN_ERROR_INVALID, {"path"});
  expect_error(capture(indexer, Scratch().path("missing/call")), ATTN_ERROR_FILE, {"cannot write"});
  const auto refused = [&, capture = captured(indexer)](const char* words, auto change) {
    expect_corrupt(capture, formats::read_select_capture, words, change);
  };
  refused("k has", [](auto& c) { c.k->data.pop_back(); });
  refused("q has", [](auto& c) { c.num_tokens += 1; });
  refused("widths", [](auto& c) { c.plan->top_k += 1; });
  refused("no page 6", [](auto& c) { c.pages->entries->values[0] = 6; });
  refused("no kv_lens", [](auto& c) { c.batch->kv_lens.reset(); });
}

}  // namespace
}  // namespace attn::test
