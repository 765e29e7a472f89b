// attn_recur_and_capture: it makes the call once, and its file holds all that the call depends on.
#include "src/verify/recur/replay.h"

#include "tests/contract/replay_fixture.h"

namespace attn::test {
namespace {

using formats::RecurCaptureT;

attn_status capture(RecurLayer& layer, const std::string& path, int32_t tensors = 1) {
  const attn_capture_desc desc{sizeof desc, tensors, path.c_str()};
  require(layer.schedule(layer.target.stream()));
  const attn_status status =
      attn_recur_and_capture(layer.plan.get(), layer.state.handle(), &layer.batch, &layer.args,
                             &desc, layer.target.stream());
  layer.download();
  return status;
}

RecurCaptureT captured(RecurLayer& layer, int32_t tensors = 1) {
  const Scratch scratch;
  require(capture(layer, scratch.path("call"), tensors));
  return formats::read_recur_capture(scratch.path("call"));
}

// From nothing but the capture.
RecurResult rerun(Target& target, const RecurCaptureT& capture) {
  const ReplayDevice device = fresh_device(target);
  attn_recur_desc desc = formats::desc_of(*capture.plan);
  desc.decode_kernel = capture.choice->decode_kernel.c_str();
  desc.prefill_kernel = capture.choice->prefill_kernel.c_str();
  attn_plan* made = nullptr;
  require(attn_recur_plan_create(device.backend, &desc, &made));
  const std::shared_ptr<attn_plan> plan(made, attn_plan_destroy);
  const RecurReplay replay(device, made, capture);
  expect(replay.step() == capture.status, "the replay has another status");
  return replay.result();
}

void expect_no_problem(const RecurVerdict& verdict) {
  expect(verdict.problems.empty(), verdict.problems);
}

RecurCase small_case() {
  return {
      .requests = {{.tokens = 3}, {.tokens = 0}, {.tokens = 2, .skipped = true}, {.tokens = 1}}};
}

ATTN_TEST(a_replay_of_recur_gives_the_same_bits) {
  for (int seed = 0; seed < repetitions(target, 60, 60); ++seed) {
    const RecurCase c = random_recur_case(seed, target.is_gpu() ? 150 : 20);
    variant(c.name, [&] {
      RecurLayer layer(target, c);
      RecurCaptureT capture = captured(layer, seed % 4 != 0 ? 1 : 0);
      expect_no_problem(verify(layer));
      if (!capture.has_tensors) invent_inputs(capture);
      const RecurResult result = rerun(target, capture);
      const RecurAudit compared = audit(capture, {result}, INFINITY);
      assert_int_equal(compared.compared, compared.requests);
      expect_no_problem(compared.verdicts[0]);
      if (!capture.has_tensors) return;
      expect(same_bits(capture, result, recorded_result(capture)), "the bits differ");
    });
  }
}

ATTN_TEST(a_recur_capture_has_only_the_slots_that_are_used) {
  RecurLayer layer(target, small_case());
  const RecurCaptureT capture = captured(layer);
  expect(capture.original_slots == std::vector{layer.slot_of(0), layer.slot_of(3)},
         "other slots are recorded");
  expect(capture.slots->values == std::vector<int64_t>{0, -1, -1, 1}, "they have other numbers");
  assert_int_equal(capture.recurrent_before->data.size(), 2 * 4 * 128 * 128 * 4);
}

ATTN_TEST(a_wrong_recorded_output_or_state_is_found) {
  RecurLayer layer(target, small_case());
  const RecurCaptureT capture = captured(layer);
  const RecurResult right = recorded_result(capture);
  const auto found = [&](const char* words, auto part) {
    RecurResult wrong = right;
    std::fill(part(wrong).end() - 512, part(wrong).end(), 0);
    const RecurAudit compared = audit(capture, {right, wrong}, INFINITY);
    expect_no_problem(compared.verdicts[0]);
    expect(compared.verdicts[1].problems.starts_with(std::string("request 3, token 0: ") + words),
           words);
    expect(!same_bits(capture, right, wrong), "the bits are called the same");
  };
  found("the output", [](RecurResult& r) -> auto& { return r.out; });
  found("the stored state", [](RecurResult& r) -> auto& { return r.state.recurrent; });
  found("the conv rows", [](RecurResult& r) -> auto& { return r.state.conv; });
}

ATTN_TEST(a_bad_slot_is_replayed_as_a_fault) {
  RecurLayer layer(target, small_case());
  layer.slots->set(0, 1000);
  layer.upload();
  const Scratch scratch;
  expect_fault(target, capture(layer, scratch.path("call")), layer.status, ATTN_FAULT_SLOT, 0);
  const RecurCaptureT capture = formats::read_recur_capture(scratch.path("call"));
  assert_int_not_equal(capture.status, 0);
  rerun(target, capture);
}

ATTN_TEST(a_layer_runs_even_if_its_file_cannot_be_written) {
  RecurLayer layer(target, small_case());
  assert_int_equal(capture(layer, ""), ATTN_ERROR_INVALID);
  assert_int_equal(capture(layer, Scratch().path("missing/call")), ATTN_ERROR_FILE);
  expect_no_problem(verify(layer));
}

ATTN_TEST(bad_recur_captures_are_refused) {
  RecurLayer layer(target, small_case());
  const auto refused = [&, capture = captured(layer)](const char* words, auto change) {
    expect_corrupt(capture, formats::read_recur_capture, words, change);
  };
  refused("recurrent_before has", [](auto& c) { c.original_slots.push_back(9); });
  refused("conv_weight has", [](auto& c) { c.conv_weight->data.pop_back(); });
  refused("widths", [](auto& c) { c.conv_after.reset(); });
  refused("no slot 2", [](auto& c) { c.slots->values[0] = 2; });
  refused("no draft slot", [](auto& c) { c.draft_slots = {0}; });
  refused("slots has", [](auto& c) { c.num_requests += 1; });
}

}  // namespace
}  // namespace attn::test
