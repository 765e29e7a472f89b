// What the host refuses of attn_recur and its handles, and what it says of its kernels.
#include "tests/contract/recur_fixture.h"

#include <cstring>

namespace attn::test {
namespace {

// Expects `call` to refuse a copy of `given` in which `change` has been made.
#define EXPECT_REFUSED(status, change, ...)          \
  do {                                               \
    auto x = given;                                  \
    change; /* NOLINT(bugprone-macro-parentheses) */ \
    expect_error(call(x), status, {__VA_ARGS__});    \
  } while (false)
#define EXPECT_INVALID(change, ...) EXPECT_REFUSED(ATTN_ERROR_INVALID, change, __VA_ARGS__)

ATTN_TEST(refuses_bad_descriptors) {
  const attn_recur_desc given = filled_plan(small_case({{1}}));
  const auto call = [&](const attn_recur_desc& desc) {
    attn_plan* plan = nullptr;
    const attn_status status = attn_recur_plan_create(target.backend(), &desc, &plan);
    attn_plan_destroy(plan);
    return status;
  };
  EXPECT_INVALID(x.v_heads = 0, "v_heads is 0");
  EXPECT_INVALID(x.k_heads = 3, "k_heads is 3", "divide");
  EXPECT_INVALID(x.dim_k = 0, "dim_k is 0");
  EXPECT_INVALID(x.max_tokens = 0, "max_tokens is 0");
  EXPECT_INVALID(x.max_draft_len = -1, "max_draft_len is -1");
  EXPECT_INVALID(x.dtype = ATTN_DTYPE_E4M3, "dtype", "bf16, fp16, fp32");
  EXPECT_INVALID(x.state_dtype = ATTN_DTYPE_I32, "state_dtype");
  EXPECT_INVALID(x.channel_gates = 2, "channel_gates is 2");
  EXPECT_INVALID(x.gate_bound = -5, "gate_bound is -5", "positive");
  EXPECT_INVALID(x.reserved = 1, "reserved");
  EXPECT_INVALID(x.decode_kernel = "cpu_decode", "cpu_decode", "cpu_recur");
  EXPECT_INVALID(x.prefill_kernel = "cpu_recur", "the prefill kernels are");
  EXPECT_REFUSED(ATTN_ERROR_UNSUPPORTED, x.conv_width = 3, "conv_width is 3");
  EXPECT_REFUSED(ATTN_ERROR_UNSUPPORTED, x.dim_k = 1024, "no decode kernel", "dim_k is 1024");
}

ATTN_TEST(refuses_bad_states) {
  RecurLayer layer(target, small_case({{1}, {1}}));
  const attn_state_desc given = layer.state.desc();
  const auto call = [&](const attn_state_desc& desc) {
    attn_state* state = nullptr;
    const attn_status status = attn_state_create(target.backend(), &desc, &state);
    attn_state_destroy(state);
    return status;
  };
  EXPECT_INVALID(x.num_slots = 0, "num_slots is 0");
  EXPECT_INVALID(x.first_slot = 3, "first_slot is 3");
  EXPECT_INVALID(x.recurrent = nullptr, "recurrent is NULL");
  EXPECT_INVALID(x.recurrent_bytes -= 1, "recurrent_bytes");
  EXPECT_INVALID(x.recurrent_head_stride = 16, "recurrent", "overlap");
  EXPECT_INVALID(x.recurrent_slot_stride = 0, "recurrent_slot_stride is 0");
  EXPECT_INVALID(x.recurrent_slot_stride = INT64_MAX, "address space");
  EXPECT_INVALID(x.conv_bytes = 100, "conv_bytes is 100");
  EXPECT_INVALID(x.conv_row_stride = 1, "conv", "overlap");
  EXPECT_INVALID(x.conv = x.recurrent, "conv overlaps recurrent");
  EXPECT_INVALID(x.conv = nullptr, "conv is NULL");
  if (target.is_gpu()) EXPECT_INVALID(x.recurrent_slot_stride += 1, "multiple of 16 bytes");
}

ATTN_TEST(refuses_a_state_that_does_not_fit_the_plan) {
  RecurCase c = small_case({{1}});
  c.drafts = Drafts::kInColumns;
  c.plan.max_draft_len = 2;
  RecurLayer layer(target, c);
  const attn_state_desc given = layer.state.desc();
  const auto call = [&](const attn_state_desc& desc) {
    attn_state* state = nullptr;
    require(attn_state_create(target.backend(), &desc, &state));
    const attn_status status = attn_recur(layer.plan.get(), state, &layer.args, target.stream());
    attn_state_destroy(state);
    return status;
  };
  EXPECT_INVALID(x.v_heads = 2, "fp32 [2, 40, 16]", "fp32 [4, 40, 16]");
  EXPECT_INVALID(x.recurrent_dtype = ATTN_DTYPE_F16, "fp16 [4, 40, 16]");
  EXPECT_INVALID(x.conv_rows = 3, "conv_rows is 3", "needs 4");
  EXPECT_INVALID(x.conv_channels = 8, "conv_channels is 8");
  EXPECT_INVALID(x.conv_dtype = ATTN_DTYPE_F16, "conv_dtype is fp16");
  EXPECT_INVALID((x.conv = nullptr, x.conv_rows = x.conv_channels = 0), "has no conv");
}

ATTN_TEST(refuses_bad_arguments) {
  RecurCase c = small_case({{1}, {2}});
  c.drafts = Drafts::kApart;
  c.plan.max_draft_len = 2;
  RecurLayer layer(target, c);
  const attn_recur_args given = layer.args;
  const auto call = [&](const attn_recur_args& args) {
    return attn_recur(layer.plan.get(), layer.state.handle(), &args, target.stream());
  };
  EXPECT_INVALID(x.num_requests = 3, "num_requests is 3", "max_requests");
  EXPECT_INVALID(x.workspace_bytes -= 1, "workspace_bytes");
  EXPECT_INVALID(x.k = nullptr, "k is NULL");
  EXPECT_INVALID(x.v_bytes = 64, "v_bytes is 64");
  EXPECT_INVALID(x.b_bytes = 2, "b_bytes is 2");
  EXPECT_INVALID(x.out_bytes -= 2, "out_bytes");
  EXPECT_INVALID(x.out = const_cast<void*>(x.q), "out overlaps q");
  EXPECT_INVALID(x.out = layer.state.desc().recurrent, "state overlaps out");
  EXPECT_INVALID(x.a_log_bytes = 4, "a_log_bytes is 4");
  EXPECT_INVALID(x.dt_bias_dtype = ATTN_DTYPE_I32, "dt_bias_dtype");
  EXPECT_INVALID(x.conv_weight = nullptr, "conv_weight is NULL");
  EXPECT_INVALID(x.slots_bytes -= 4, "slots_bytes");
  EXPECT_INVALID(x.slots_stride = -1, "slots_stride is -1");
  EXPECT_INVALID(x.is_draft_bytes = 1, "is_draft_bytes is 1");
  EXPECT_INVALID(x.parents_bytes = 4, "parents_bytes is 4");
  EXPECT_INVALID(x.accepted = x.parents, "accepted is given", "draft_state");
  EXPECT_INVALID(x.draft_state = nullptr, "parents is given");
  EXPECT_INVALID(x.draft_state = layer.state.handle(), "draft_state has slots 0 up to 2");
  EXPECT_INVALID((x.draft_state = layer.state.handle(), x.num_requests = 1), "overlaps");
  layer.download();
  expect(layer.state.array().bytes() == layer.state_before, "a refused call changed the state");

  RecurLayer plain(target, small_case({{1}}));
  plain.args.accepted = given.parents;
  expect_error(plain.run(target.stream()), ATTN_ERROR_INVALID, {"without max_draft_len"});
  plain.batch.kv_offsets = plain.batch.q_offsets;
  expect_error(plain.schedule(target.stream()), ATTN_ERROR_INVALID, {"kv_offsets is given"});
}

ATTN_TEST(refuses_the_plan_of_another_operation) {
  RecurLayer layer(target, small_case({{1}}));
  auto desc = sized<attn_plan_desc>();
  const auto run = sized<attn_run_args>();
  expect_error(attn_run(layer.plan.get(), nullptr, &run, nullptr), ATTN_ERROR_INVALID,
               {"from attn_plan_create"});
  expect_error(attn_plan_describe(layer.plan.get(), &desc), ATTN_ERROR_INVALID,
               {"from attn_plan_create"});

  desc.q_heads = desc.max_requests = desc.max_tokens = desc.max_kv_len = 1;
  desc.dim_qk = 64;
  attn_plan* attention = nullptr;
  require(attn_plan_create(target.backend(), &desc, &attention));
  expect_error(attn_recur(attention, layer.state.handle(), &layer.args, nullptr),
               ATTN_ERROR_INVALID, {"from attn_recur_plan_create"});
  attn_plan_destroy(attention);
}

ATTN_TEST(describes_a_plan_with_its_defaults) {
  const attn_recur_desc given{
      .struct_size = sizeof given, .v_heads = 2, .dim_k = 16, .max_requests = 1, .max_tokens = 9};
  attn_plan* plan = nullptr;
  require(attn_recur_plan_create(target.backend(), &given, &plan));
  auto d = sized<attn_recur_desc>();
  require(attn_recur_plan_describe(plan, &d));
  attn_plan_destroy(plan);
  expect(d.k_heads == 2 && d.dim_v == 16 && d.max_query_len == 9, "a size is wrong");
  expect(d.dtype == ATTN_DTYPE_BF16 && d.state_dtype == ATTN_DTYPE_F32, "a type is wrong");
  expect(d.scale == 0.25F && d.norm_eps == 1e-6F, "a factor is wrong");
  expect(std::strstr(d.decode_kernel, "_recur") != nullptr, "the kernel is not named");
}

ATTN_TEST_THAT_RUNS(kOnce, explains_which_kernel_an_architecture_gets) {
  int32_t count = 0;
  require(attn_recur_kernel_count(&count));
  const auto chosen = [&](const char* architecture, int32_t dim_k) {
    const attn_backend_desc named{.struct_size = sizeof named, .architecture = architecture};
    attn_backend* backend = nullptr;
    require(attn_backend_create(&named, &backend));
    attn_recur_desc desc = filled_plan(RecurCase{.requests = {{1}}});
    desc.dim_k = dim_k;
    std::string names;
    auto info = sized<attn_kernel_info>();
    for (int32_t i = 0; i < count; ++i) {
      require(attn_recur_kernel_explain(backend, &desc, i, &info));
      if (info.verdict == ATTN_VERDICT_CHOSEN) names += info.name;
    }
    expect_error(attn_recur_kernel_explain(backend, nullptr, count, &info), ATTN_ERROR_INVALID,
                 {"attn_recur_kernel_count"});
    attn_backend_destroy(backend);
    return names;
  };
  expect(chosen("sm_80", 128) == "portable_recur", "sm_80");
  expect(chosen("gfx942", 128) == "hip_recur", "gfx942");
  expect(chosen("cpu", 256) == "cpu_recur", "the CPU");
  expect(chosen("sm_90", 256).empty() && chosen("sm_75", 128).empty(), "a kernel took too much");
}

}  // namespace
}  // namespace attn::test
