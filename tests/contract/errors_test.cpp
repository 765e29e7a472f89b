// A bad call is refused with the right status and a message that names the field, and does nothing.
#include "tests/contract/new_tokens.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

// Calls `call` with `sound`, changed in one field.
#define EXPECT_REFUSED(status, field, value, ...)       \
  do {                                                  \
    auto changed = sound;                               \
    changed.field = value;                              \
    expect_error(call(changed), status, {__VA_ARGS__}); \
  } while (false)
#define EXPECT_INVALID(field, value, ...) \
  EXPECT_REFUSED(ATTN_ERROR_INVALID, field, value, #field __VA_OPT__(, ) __VA_ARGS__)

ATTN_TEST_THAT_RUNS(kOnce, backend_descriptor) {
  const auto sound = sized<attn_backend_desc>();
  const auto call = [](const attn_backend_desc& desc) {
    attn_backend* backend = nullptr;
    const attn_status status = attn_backend_create(&desc, &backend);
    attn_backend_destroy(backend);
    return status;
  };
  EXPECT_INVALID(struct_size, 0);
  EXPECT_INVALID(device_type, 9, "9");
  EXPECT_INVALID(device_index, 99, "99");
  EXPECT_INVALID(threads, -1, "-1");
  EXPECT_INVALID(architecture, "sm_9", "sm_9\"", "sm_90");
}

ATTN_TEST(plan_descriptor) {
  const attn_plan_desc sound = plan_desc_of({.requests = {{1, 10}}});
  const auto call = [&](const attn_plan_desc& desc) {
    auto* plan = reinterpret_cast<attn_plan*>(&target);
    const attn_status status = attn_plan_create(target.backend(), &desc, &plan);
    expect(plan == nullptr, "a call that should fail left a plan");
    return status;
  };
  EXPECT_INVALID(q_heads, 0);
  EXPECT_INVALID(kv_heads, 3, "3", "divide");
  EXPECT_INVALID(dim_qk, -8, "-8");
  EXPECT_INVALID(dim_v, 64, "scale");
  EXPECT_INVALID(q_dtype, ATTN_DTYPE_I32, "bf16");
  EXPECT_INVALID(out_dtype, 99, "99");
  EXPECT_INVALID(page_size, -1);
  EXPECT_INVALID(max_requests, 0);
  EXPECT_INVALID(max_tokens, 0);
  EXPECT_INVALID(max_kv_len, 0);
  EXPECT_INVALID(scale, NAN);
  EXPECT_INVALID(softcap, -1);
  EXPECT_INVALID(causal, 2, "0 or 1");
  EXPECT_INVALID(window, -1, "-1");
  EXPECT_INVALID(cp_rank, 1, "cp_size");
  EXPECT_INVALID(reserved, 1);
  EXPECT_REFUSED(ATTN_ERROR_UNSUPPORTED, max_kv_len, INT32_MAX, "max_kv_len", "limit");
  EXPECT_REFUSED(ATTN_ERROR_UNSUPPORTED, dim_qk, 1 << 20, "1048576");

  attn_plan_desc sparse = sound;
  sparse.top_k = 2;
  sparse.page_size = 0;
  expect_error(call(sparse), ATTN_ERROR_INVALID, {"block_size", "ragged"});
}

ATTN_TEST(cache_descriptor) {
  const KvStore kv(target, {.layout = {.kv = KvLayout::kHnd}}, 3, 16);
  const attn_cache_desc sound = kv.desc();
  const auto call = [&](const attn_cache_desc& desc) {
    attn_cache* cache = nullptr;
    const attn_status status = attn_cache_create(target.backend(), &desc, &cache);
    attn_cache_destroy(cache);
    return status;
  };
  EXPECT_INVALID(k, nullptr);
  EXPECT_INVALID(k_bytes, sound.k_bytes - 1, "24575", "24576");
  EXPECT_INVALID(v_bytes, sound.v_bytes - 1);
  EXPECT_INVALID(page_size, 0);
  EXPECT_INVALID(num_pages, 0);
  EXPECT_INVALID(k_token_stride, -128, "-128");
  EXPECT_INVALID(k_scale, static_cast<const float*>(sound.k));
  EXPECT_REFUSED(ATTN_ERROR_INVALID, v_page_stride, INT64_MAX / 16 * 16, "v_");
}

ATTN_TEST(batch) {
  const Layer layer(target, {.requests = {{1, 10}, {2, 20}}});
  const attn_batch sound = layer.batch;
  const auto schedule = [&](const attn_batch& batch, void* workspace, uint64_t bytes) {
    return attn_schedule(layer.plan.get(), &batch, workspace, bytes, target.stream());
  };
  const auto call = [&](const attn_batch& batch) {
    return schedule(batch, layer.args.workspace, layer.args.workspace_bytes);
  };
  EXPECT_INVALID(num_requests, 3, "max_requests");
  EXPECT_INVALID(q_offsets, nullptr);
  EXPECT_INVALID(q_offsets_bytes, 8, "12");
  EXPECT_INVALID(kv_lens_bytes, 4);
  EXPECT_INVALID(kv_lens_dtype, ATTN_DTYPE_F32);
  EXPECT_INVALID(kv_offsets, sound.q_offsets, "paged");
  EXPECT_INVALID(num_prefixes, 1, "shared_prefixes");
  EXPECT_INVALID(tree_mask, static_cast<const uint32_t*>(sound.q_offsets), "max_tree_len");
  expect_error(schedule(sound, nullptr, 1 << 30), ATTN_ERROR_INVALID, {"workspace"});
  expect_error(schedule(sound, layer.args.workspace, layer.args.workspace_bytes - 1),
               ATTN_ERROR_INVALID, {"workspace_bytes"});
}

ATTN_TEST(run_arguments) {
  const Layer layer(target, {.layout = {.out = Order::kSlice}, .requests = {{1, 10}, {2, 20}}});
  require(layer.schedule(target.stream()));
  const attn_run_args sound = layer.args;
  const auto run = [&](const attn_cache* cache, const attn_run_args& args) {
    return attn_run(layer.plan.get(), cache, &args, target.stream());
  };
  const auto call = [&](const attn_run_args& args) { return run(layer.kv.cache.get(), args); };
  EXPECT_INVALID(num_tokens, -1);
  EXPECT_INVALID(workspace_bytes, 16);
  EXPECT_INVALID(page_table, nullptr);
  EXPECT_INVALID(q, nullptr);
  EXPECT_INVALID(q_bytes, sound.q_bytes - 1);
  EXPECT_INVALID(out_bytes, sound.out_bytes - 1);
  EXPECT_INVALID(lse_bytes, sound.lse_bytes - 1);
  EXPECT_INVALID(out_head_stride, 0, "overlap");
  EXPECT_INVALID(k, sound.q, "cache");
  EXPECT_INVALID(sinks, sound.q);
  EXPECT_INVALID(sinks_dtype, ATTN_DTYPE_F16, "fp32, bf16");
  EXPECT_INVALID(alibi_slopes, sound.lse, "without alibi");
  EXPECT_INVALID(block_indices, static_cast<const int32_t*>(sound.q), "top_k");
  expect_error(run(nullptr, sound), ATTN_ERROR_INVALID, {"cache"});
  const KvStore other(target, {}, 3, 8);
  expect_error(run(other.cache.get(), sound), ATTN_ERROR_INVALID, {"page_size", "8", "16"});

  layer.download_outputs();
  assert_true(layer.out.array->poisoned(0, layer.out.array->size()));
}

ATTN_TEST(results_that_overlap_other_buffers) {
  for (const int32_t page_size : {0, 16}) {
    Case c{.requests = {{1, 40}, {2, 50}}};
    c.plan.page_size = page_size;
    const Layer layer(target, c);
    require(layer.schedule(target.stream()));
    attn_run_args sound = layer.args;
    const auto call = [&](const attn_run_args& args) {
      return attn_run(layer.plan.get(), layer.kv.cache.get(), &args, target.stream());
    };
    const attn_cache_desc cache = page_size > 0 ? layer.kv.desc() : attn_cache_desc{};
    const void* table = page_size > 0 ? sound.page_table->pages : sound.q;
    for (const void* other :
         {sound.q, page_size > 0 ? cache.k : sound.k, page_size > 0 ? cache.v : sound.v,
          static_cast<const void*>(sound.workspace)}) {
      EXPECT_INVALID(out, const_cast<void*>(other), "overlaps");
      EXPECT_INVALID(lse, static_cast<float*>(const_cast<void*>(other)) + 1, "overlaps");
      EXPECT_INVALID(status, static_cast<uint64_t*>(const_cast<void*>(other)) + 1, "overlaps");
    }
    EXPECT_INVALID(lse, static_cast<float*>(const_cast<void*>(table)), "overlaps");
    EXPECT_INVALID(lse, static_cast<float*>(sound.out), "overlaps out");
    sound.q_scale_bytes = sizeof(float);
    EXPECT_INVALID(q_scale, sound.lse, "overlaps");

    attn_batch batch = layer.batch;
    batch.q_offsets = sound.workspace;
    expect_error(attn_schedule(layer.plan.get(), &batch, sound.workspace, sound.workspace_bytes,
                               target.stream()),
                 ATTN_ERROR_INVALID, {"q_offsets overlaps workspace"});
  }
}

ATTN_TEST(write_arguments) {
  Layer layer(target, {.requests = {{2, 20}}});
  const NewTokens fresh(layer);
  const attn_write_args sound = fresh.args;
  const auto call = [&](const attn_write_args& args) {
    return attn_cache_write(layer.kv.cache.get(), &args, target.stream());
  };
  EXPECT_INVALID(slots_bytes, 8);
  EXPECT_INVALID(v, nullptr);
  EXPECT_INVALID(k_bytes, sound.k_bytes - 1);
  EXPECT_INVALID(dtype, ATTN_DTYPE_E4M3, "FP8");
  EXPECT_INVALID(k, layer.kv.desc().v, "overlaps the cache's v");
  EXPECT_INVALID(rotary, 3);
  EXPECT_INVALID(q, layer.args.out, "rotary");
  EXPECT_REFUSED(ATTN_ERROR_INVALID, rotary, ATTN_ROTARY_HALVES, "cos_sin");

  attn_cache_desc shifted = layer.kv.desc();
  shifted.v = static_cast<char*>(shifted.k) + 16;
  attn_cache* cache = nullptr;
  require(attn_cache_create(target.backend(), &shifted, &cache));
  expect_error(attn_cache_write(cache, &sound, target.stream()), ATTN_ERROR_INVALID,
               {"only be read"});
  attn_cache_destroy(cache);
}

ATTN_TEST(merge_arguments) {
  const Tensor values(target, "values", ATTN_DTYPE_F32, {2, 3, 8});
  const Tensor lse(target, "lse", ATTN_DTYPE_F32, {2, 3, 1});
  std::array partials{sized<attn_partial>(), sized<attn_partial>()};
  ATTN_BIND(partials[0], out, values);
  ATTN_BIND(partials[0], lse, lse);
  ATTN_BIND(partials[1], out, values);
  attn_merge_args sound{sizeof sound, 1, partials.data(), 2, 3, 8};
  ATTN_BIND(sound, out, values);
  const auto call = [&](const attn_merge_args& args) {
    return attn_merge(target.backend(), &args, target.stream());
  };
  EXPECT_INVALID(num_partials, 0);
  EXPECT_INVALID(partials, nullptr);
  EXPECT_INVALID(out_bytes, 100);
  EXPECT_INVALID(out_dtype, ATTN_DTYPE_BF16, "in place");
  EXPECT_INVALID(out, static_cast<float*>(sound.out) + 8, "partials[0].out overlaps");
  EXPECT_REFUSED(ATTN_ERROR_INVALID, num_partials, 2, "partials[1].lse");
  EXPECT_REFUSED(ATTN_ERROR_UNSUPPORTED, num_partials, ATTN_MAX_PARTIALS + 1, "num_partials", "64");
}

ATTN_TEST_THAT_RUNS(kOnce, null_handles_and_results) {
  const Layer layer(target, {.requests = {{1, 10}}});
  attn_plan* plan = nullptr;
  for (const attn_status status :
       {attn_backend_create(nullptr, nullptr), attn_backend_info(nullptr, nullptr),
        attn_device_count(ATTN_DEVICE_CPU, nullptr), attn_plan_create(nullptr, &layer.desc, &plan),
        attn_plan_create(target.backend(), nullptr, &plan),
        attn_plan_create(target.backend(), &layer.desc, nullptr),
        attn_cache_create(nullptr, nullptr, nullptr), attn_cache_write(nullptr, nullptr, nullptr),
        attn_cache_gather(layer.kv.cache.get(), nullptr, nullptr),
        attn_cache_copy(layer.kv.cache.get(), nullptr, nullptr),
        attn_schedule(nullptr, &layer.batch, nullptr, 0, nullptr),
        attn_run(nullptr, nullptr, &layer.args, nullptr),
        attn_run(layer.plan.get(), layer.kv.cache.get(), nullptr, nullptr),
        attn_merge(target.backend(), nullptr, nullptr),
        attn_kernel_explain(target.backend(), nullptr, 0, nullptr)}) {
    expect_error(status, ATTN_ERROR_INVALID, {"NULL"});
  }
  assert_string_equal(attn_status_name(ATTN_ERROR_INVALID), "invalid argument");
  assert_non_null(attn_status_name(-1));
}

}  // namespace
}  // namespace attn::test
