// Which kernels a plan gets. Named architectures make this a table that any machine can test.
#include <cstdlib>

#include "src/verify/kernels.h"
#include "tests/contract/test.h"

namespace attn::test {
namespace {

std::shared_ptr<attn_backend> named_backend(const char* architecture) {
  auto desc = sized<attn_backend_desc>();
  desc.architecture = architecture;
  attn_backend* backend = nullptr;
  require(attn_backend_create(&desc, &backend));
  return {backend, attn_backend_destroy};
}

// Sets a variable until the end of the scope.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value, 1);
  }
  ~Variable() { setenv(name_, old_.c_str(), 1); }

 private:
  const char* name_;
  std::string old_;
};

// The decode kernel's name, and then the prefill kernel's if the plan has one.
std::string chosen(const char* architecture, const Case& c) {
  const attn_plan_desc desc = plan_desc_of(c);
  std::string decode;
  std::string prefill;
  for (const attn_kernel_info& kernel : explain_all(named_backend(architecture).get(), &desc)) {
    expect(kernel.reasons[0] != '\0', std::format("{} has a verdict but no reason", kernel.name));
    if (kernel.verdict != ATTN_VERDICT_CHOSEN) continue;
    if (kernel.phase == ATTN_PHASE_DECODE) decode += kernel.name;
    if (kernel.phase == ATTN_PHASE_PREFILL) prefill += std::format(" {}", kernel.name);
  }
  return decode + prefill;
}

Case plan_for(int32_t max_query_len, const std::function<void(Case&)>& change = nullptr) {
  Case c{.requests = {{max_query_len, 4096}}};
  c.plan.q_heads = 32;
  c.plan.kv_heads = 8;
  if (change) change(c);
  return c;
}

ATTN_TEST_THAT_RUNS(kOnce, table_over_architectures) {
  const Variable no_decode("ATTN_DECODE_KERNEL", "");
  const Variable no_prefill("ATTN_PREFILL_KERNEL", "");
  const Case decode = plan_for(1);
  const Case mixed = plan_for(2048);
  const Case drafts = plan_for(12);
  const Case invariant_drafts = plan_for(12, [](Case& c) { c.plan.batch_invariant = 1; });
  const Case f32 = plan_for(2048, [](Case& c) { c.plan.q_dtype = ATTN_DTYPE_F32; });
  const Case fp8 = plan_for(2048, [](Case& c) { c.plan.q_dtype = ATTN_DTYPE_E4M3; });
  const Case fnuz = plan_for(2048, [](Case& c) { c.plan.q_dtype = ATTN_DTYPE_E4M3FNUZ; });
  const Case mla = plan_for(1, [](Case& c) { use_mla(c, 128); });
  Case fp8_mla = mla;
  fp8_mla.plan.kv_dtype = ATTN_DTYPE_E4M3;
  const Case large = plan_for(2048, [](Case& c) { c.plan.dim_qk = 512; });
  const Case mla_320 = plan_for(1, [](Case& c) { use_mla(c, 32, 320); });
  const Case mla_512 = plan_for(1, [](Case& c) { use_mla(c, 64, 512); });
  const Case sparse = plan_for(2048, [](Case& c) { c.plan.top_k = 16; });
  Case blocks_of_128 = sparse;
  blocks_of_128.plan.block_size = 128;
  Case blocks_by_decode = blocks_of_128;
  blocks_by_decode.plan.prefill_kernel = "portable_prefill";
  Case token_lists = plan_for(2048, [](Case& c) { use_mla(c, 64); });
  token_lists.plan.top_k = 2048;
  token_lists.plan.block_size = 1;
  struct Row {
    const char* architecture;
    const Case& plan;
    const char* kernels;
  };
  for (const Row& row : std::initializer_list<Row>{
           {"cpu", decode, "cpu_decode"},
           {"cpu", mixed, "cpu_decode cpu_prefill"},
           {"cpu", f32, "cpu_decode cpu_prefill"},
           {"cpu", mla, "cpu_decode"},
           {"cpu", sparse, "cpu_decode"},
           {"sm_75", decode, ""},
           {"sm_90", decode, "sm90_decode"},
           {"sm_90", mixed, "sm90_decode sm90_prefill"},
           {"sm_90", drafts, "sm90_drafts"},
           {"sm_90", invariant_drafts, "sm90_decode sm90_prefill"},
           {"sm_90", f32, ""},
           {"sm_90", mla, "sm90_mla_decode"},
           {"sm_90", fp8_mla, "sm90_mla_decode"},
           {"sm_90", mla_320, "sm90_mla_decode"},
           {"sm_90", mla_512, "sm90_mla_decode"},
           {"sm_90", large, "sm90_decode sm90_prefill"},
           {"sm_90", sparse, "sm90_decode"},
           {"sm_90", blocks_of_128, "sm90_decode sm90_block_prefill"},
           {"sm_90", blocks_by_decode, "sm90_decode"},
           {"sm_90", token_lists, "sm90_mla_decode"},
           {"sm_90", fp8, "sm90_decode sm90_prefill"},
           {"sm_90", fnuz, ""},
           {"sm_80", decode, "portable_decode"},
           {"sm_80", mixed, "portable_decode portable_prefill"},
           {"sm_86", mla, "portable_decode"},
           {"sm_89", fp8, "portable_decode portable_prefill"},
           {"sm_100", sparse, "portable_decode"},
           {"sm_120", mixed, "portable_decode portable_prefill"},
           {"gfx90a", mixed, "mfma_decode mfma_prefill"},
           {"gfx942", fnuz, "mfma_decode mfma_prefill"},
           {"gfx942", mla, "mfma_decode"},
       }) {
    const std::string got = chosen(row.architecture, row.plan);
    expect(got == row.kernels,
           std::format("{} chose \"{}\", not \"{}\", for\n", row.architecture, got, row.kernels) +
               describe(row.plan));
  }
}

ATTN_TEST_THAT_RUNS(kOnce, each_phase_is_named_separately) {
  const Variable no_decode("ATTN_DECODE_KERNEL", "");
  const Variable prefill("ATTN_PREFILL_KERNEL", "portable_prefill");
  Case c = plan_for(2048);
  assert_string_equal(chosen("sm_90", c).c_str(), "sm90_decode portable_prefill");
  c.plan.decode_kernel = "portable_decode";
  c.plan.prefill_kernel = "sm90_prefill";
  assert_string_equal(chosen("sm_90", c).c_str(), "portable_decode sm90_prefill");
}

ATTN_TEST_THAT_RUNS(kOnce, named_architecture_only_explains) {
  const attn_plan_desc desc = plan_desc_of(plan_for(1));
  attn_plan* plan = nullptr;
  expect_error(attn_plan_create(named_backend("cpu").get(), &desc, &plan), ATTN_ERROR_UNSUPPORTED,
               {"architecture"});
}

attn_status try_plan(Target& target, const Case& c) {
  const attn_plan_desc desc = plan_desc_of(c);
  attn_plan* plan = nullptr;
  const attn_status status = attn_plan_create(target.backend(), &desc, &plan);
  attn_plan_destroy(plan);
  return status;
}

ATTN_TEST(unknown_name_lists_the_known_ones) {
  expect_error(try_plan(target, plan_for(1, [](Case& c) { c.plan.decode_kernel = "fastest"; })),
               ATTN_ERROR_INVALID, {"decode_kernel", "fastest", "cpu_decode"});
  const Variable variable("ATTN_PREFILL_KERNEL", "cpu_decode");
  expect_error(try_plan(target, plan_for(2048)), ATTN_ERROR_INVALID,
               {"ATTN_PREFILL_KERNEL", "cpu_prefill"});
}

ATTN_TEST(named_kernel_never_falls_back) {
  for (const attn_kernel_info& kernel : explain_all(target.backend(), nullptr)) {
    if (kernel.verdict != ATTN_VERDICT_REJECTED) continue;
    Case c = plan_for(2048);
    expect(!assign_kernel(target, kernel, c).empty(), std::format("{} was chosen", kernel.name));
    expect_error(try_plan(target, c), ATTN_ERROR_UNSUPPORTED, {kernel.name, kernel.reasons});
  }
}

ATTN_TEST_THAT_RUNS(kOnce, refusal_gives_every_reason) {
  Case c = plan_for(1);
  c.plan.q_dtype = ATTN_DTYPE_F32;
  c.plan.decode_kernel = "sm90_mla_decode";
  const attn_plan_desc desc = plan_desc_of(c);
  attn_plan* plan = nullptr;
  expect_error(attn_plan_create(named_backend("sm_80").get(), &desc, &plan), ATTN_ERROR_UNSUPPORTED,
               {"sm90_mla_decode", "sm_80", "q_dtype", "576"});
}

ATTN_TEST_THAT_RUNS(kOnce, descriptor_overrides_the_environment) {
  const Variable variable("ATTN_DECODE_KERNEL", "fastest");
  expect_error(try_plan(target, plan_for(1)), ATTN_ERROR_INVALID, {"ATTN_DECODE_KERNEL"});
  assert_int_equal(
      try_plan(target, plan_for(1, [](Case& c) { c.plan.decode_kernel = "cpu_decode"; })), ATTN_OK);
}

}  // namespace
}  // namespace attn::test
