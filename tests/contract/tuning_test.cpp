// Split settings, tuning profiles, and the description of a plan that shows their effect.
#include <cstring>

#include "src/formats/profile.h"
#include "src/verify/kernels.h"
#include "src/verify/random_case.h"
#include "tests/contract/scratch.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

using BackendPtr = std::shared_ptr<attn_backend>;

attn_plan_desc described(const attn_backend* backend, const attn_plan_desc& given) {
  attn_plan* plan = nullptr;
  require(attn_plan_create(backend, &given, &plan));
  auto desc = sized<attn_plan_desc>();
  require(attn_plan_describe(plan, &desc));
  attn_plan_destroy(plan);
  return desc;
}

attn_plan_desc usual_plan() {
  Case c{.requests = std::vector<Request>(6, {1, 3000})};
  return plan_desc_of(c);
}

// A profile with one entry, which tests may change before a backend loads it.
struct TunedDevice {
  Scratch scratch;
  std::string path = scratch.path("profile");
  attn_backend_desc desc = sized<attn_backend_desc>();
  formats::ProfileT profile;
  formats::OriginT* origin;
  formats::ChoiceT* choice;

  TunedDevice(const attn_device_info& device, const attn_plan_desc& plan) {
    desc.device_type = device.device_type;
    desc.profile = path.c_str();
    profile.format_version = formats::kFormatVersion;
    auto& section = *profile.sections.emplace_back(std::make_unique<formats::SectionT>());
    auto& entry = *section.entries.emplace_back(std::make_unique<formats::EntryT>());
    section.origin = formats::origin_of(device);
    entry.plan = formats::plan_of(formats::tuning_key(plan));
    entry.choice = formats::choice_of(plan);
    origin = section.origin.get();
    choice = entry.choice.get();
    choice->decode_workers = 1;
    choice->split_keys = 1024;
  }

  BackendPtr load() const {
    formats::write_profile(profile, path);
    attn_backend* backend = nullptr;
    require(attn_backend_create(&desc, &backend));
    return {backend, attn_backend_destroy};
  }

  bool tunes(const attn_plan_desc& plan) const {
    return described(load().get(), plan).split_keys == 1024;
  }

  attn_device_info info() const {
    auto info = sized<attn_device_info>();
    require(attn_backend_info(load().get(), &info));
    return info;
  }
};

void expect_holds(const std::string& whole, const char* part) {
  expect(whole.find(part) != std::string::npos, std::format("\"{}\" lacks \"{}\"", whole, part));
}

ATTN_TEST(description_resolves_every_default) {
  attn_plan_desc given = usual_plan();
  given.kv_heads = 0;
  given.q_dtype = target.fp8();
  const attn_plan_desc desc = described(target.backend(), given);
  assert_int_equal(desc.kv_heads, given.q_heads);
  assert_int_equal(desc.dim_v, 128);
  assert_int_equal(desc.kv_dtype, target.fp8());
  assert_int_equal(desc.out_dtype, ATTN_DTYPE_BF16);
  expect_near(desc.scale, 0.0883883, 1e-7, "scale");
  expect_holds(desc.decode_kernel, "_decode");
  assert_null(desc.prefill_kernel);
  assert_true(desc.decode_workers > 0 && desc.split_keys > 0);
}

ATTN_TEST(description_makes_the_same_plan) {
  for (int seed = 0; seed < 100; ++seed) {
    variant(std::format("seed {}", seed), [&] {
      const attn_plan_desc given = plan_desc_of(random_case(target, ATTN_PHASE_PREFILL, seed));
      const attn_plan_desc first = described(target.backend(), given);
      const attn_plan_desc second = described(target.backend(), first);
      assert_memory_equal(&first, &second, sizeof first);
      attn_plan_desc expected = ref_with_defaults(&given);
      if (expected.top_k == 0) expected.block_size = expected.page_size;
      assert_memory_equal(&first, &expected, offsetof(attn_plan_desc, reserved));
    });
  }
}

ATTN_TEST(any_split_settings_give_right_results) {
  for (int seed = 0; seed < repetitions(target, 60, 60); ++seed) {
    Case c = random_case(target, seed % 4 == 0 ? ATTN_PHASE_PREFILL : ATTN_PHASE_DECODE, seed);
    Random random(seed);
    c.plan.decode_workers = random.pick({0, 1, 3, 8, 50, 99, INT32_MAX});
    c.plan.split_keys = random.pick({0, 1, 100, 256, 1000, 65536});
    c.name =
        std::format("seed {}, {} workers, {} keys", seed, c.plan.decode_workers, c.plan.split_keys);
    expect_right(target, c);
  }
}

ATTN_TEST(split_settings_are_checked) {
  attn_plan* plan = nullptr;
  attn_plan_desc desc = usual_plan();
  desc.decode_workers = -1;
  expect_error(attn_plan_create(target.backend(), &desc, &plan), ATTN_ERROR_INVALID,
               {"decode_workers is -1"});
  desc.decode_workers = 0;
  desc.split_keys = 65537;
  expect_error(attn_plan_create(target.backend(), &desc, &plan), ATTN_ERROR_UNSUPPORTED,
               {"split_keys is 65537", "65536"});
}

ATTN_TEST(entry_serves_plans_of_its_layer_and_size) {
  const TunedDevice tuned(target.info(), described(target.backend(), usual_plan()));
  assert_int_equal(tuned.info().profile_entries, 1);
  assert_true(std::string(tuned.info().profile_note).starts_with("applied"));
  assert_int_equal(described(tuned.load().get(), usual_plan()).decode_workers, 1);

  const auto tunes_with = [&](int32_t attn_plan_desc::* field, int32_t value) {
    attn_plan_desc plan = usual_plan();
    plan.*field = value;
    return tuned.tunes(plan);
  };
  assert_true(tunes_with(&attn_plan_desc::max_kv_len, 1 << 20));
  assert_true(tunes_with(&attn_plan_desc::max_requests, 8));
  assert_false(tunes_with(&attn_plan_desc::max_requests, 9));
  assert_false(tunes_with(&attn_plan_desc::max_requests, 4));
  assert_false(tunes_with(&attn_plan_desc::max_query_len, 2));
  assert_false(tunes_with(&attn_plan_desc::page_size, 64));
  assert_false(tunes_with(&attn_plan_desc::window, 128));
  assert_false(tunes_with(&attn_plan_desc::v_in_k, 1));
  assert_false(tunes_with(&attn_plan_desc::split_keys, 512));  // The descriptor comes first.
}

ATTN_TEST(entry_for_mla_from_before_v_in_k_still_serves) {
  Case c{.requests = {{1, 3000}}};
  use_mla(c, 16);
  const attn_plan_desc plan = described(target.backend(), plan_desc_of(c));
  const TunedDevice tuned(target.info(), plan);
  tuned.profile.sections[0]->entries[0]->plan->v_in_k = false;
  attn_plan_desc open = plan_desc_of(c);
  open.v_in_k = 1;
  assert_true(tuned.tunes(open));
}

ATTN_TEST(batch_invariant_plans_take_nothing_from_a_profile) {
  Case c{.requests = {{1, 3000}, {1, 700}}};
  c.plan.batch_invariant = 1;
  const attn_plan_desc desc = plan_desc_of(c);
  const TunedDevice tuned(target.info(), described(target.backend(), desc));
  Layer layer(target, c);
  layer.step();
  const std::vector<uint8_t> untuned = layer.out.array->bytes();
  attn_plan* plan = nullptr;
  require(attn_plan_create(tuned.load().get(), &desc, &plan));
  layer.plan.reset(plan, attn_plan_destroy);
  layer.poison_outputs();
  layer.step();
  expect(layer.out.array->bytes() == untuned, "the profile changed the bits");
  assert_false(tuned.tunes(desc));
}

ATTN_TEST(other_devices_and_versions_are_reported_and_not_applied) {
  const auto expect_ignored = [&](const char* words, const auto& change) {
    TunedDevice tuned(target.info(), described(target.backend(), usual_plan()));
    change(tuned);
    assert_false(tuned.tunes(usual_plan()));
    assert_int_equal(tuned.info().profile_entries, 0);
    expect_holds(tuned.info().profile_note, "not applied");
    expect_holds(tuned.info().profile_note, words);
  };
  expect_ignored("tuned on Other", [](TunedDevice& t) { t.origin->device = "Other"; });
  expect_ignored("999 multiprocessors", [](TunedDevice& t) { t.origin->multiprocessors = 999; });
  expect_ignored("libattn 0.0.7", [](TunedDevice& t) { t.origin->library_version = 7; });
  expect_ignored("format 3", [](TunedDevice& t) { t.profile.format_version = 3; });
}

ATTN_TEST_THAT_RUNS(kOnce, profile_outranks_priority_where_its_kernel_fits) {
  attn_device_info hopper{.multiprocessors = 132,
                          .shared_memory_bytes = 227 * 1024,
                          .name = "NVIDIA H200",
                          .architecture = "sm_90"};
  attn_plan_desc plan = usual_plan();
  TunedDevice tuned(hopper, described(target.backend(), plan));
  tuned.desc.architecture = "sm_90";
  const auto chosen = [&] {
    for (const attn_kernel_info& kernel : explain_all(tuned.load().get(), &plan)) {
      if (kernel.verdict == ATTN_VERDICT_CHOSEN)
        return std::format("{}: {}", kernel.name, kernel.reasons);
    }
    return std::string();
  };
  tuned.choice->decode_kernel = "portable_decode";
  expect_holds(chosen(),
               "portable_decode: the tuning profile names it; the tuning profile gives it 1");
  plan.decode_kernel = "sm90_decode";
  assert_string_equal(chosen().c_str(), "sm90_decode: decode_kernel names it");
  plan.decode_kernel = nullptr;
  for (const char* unusable : {"sm90_mla_decode", "no_such_kernel"}) {
    tuned.choice->decode_kernel = unusable;
    expect(chosen() == "sm90_decode: it has the highest priority of those that fit", chosen());
  }
}

ATTN_TEST_THAT_RUNS(kOnce, environment_names_a_profile_unless_the_descriptor_does) {
  TunedDevice tuned(target.info(), described(target.backend(), usual_plan()));
  setenv("ATTN_PROFILE", tuned.path.c_str(), 1);
  tuned.desc.profile = nullptr;
  const bool by_default = tuned.tunes(usual_plan());
  tuned.desc.profile = "";
  const bool when_empty = tuned.tunes(usual_plan());
  unsetenv("ATTN_PROFILE");
  assert_true(by_default);
  assert_false(when_empty);

  const std::string missing = tuned.scratch.path("missing");
  tuned.desc.profile = missing.c_str();
  attn_backend* backend = nullptr;
  expect_error(attn_backend_create(&tuned.desc, &backend), ATTN_ERROR_FILE, {"missing", "No such"});
  assert_null(backend);
}

}  // namespace
}  // namespace attn::test
