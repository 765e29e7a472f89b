// What becomes of scores: scales, the soft cap, ALiBi, sinks, range and FP8.
#include "tests/contract/test.h"

namespace attn::test {
namespace {

constexpr double kBf16 = 5e-3;

// Calls `run` with a request of `keys` keys for the decode kernel, and one for the prefill kernel.
void in_both_phases(Case c, int32_t keys, const std::function<void(const Case&)>& run) {
  for (const int32_t q_len : {1, 70}) {
    c.name = std::format("{} queries", q_len);
    c.requests = {{q_len, keys}};
    run(c);
  }
}

// The last query has q.k = products[j], and must give its keys the softmax of `logits`.
void expect_logits(Target& target, Case c, std::array<double, 3> products,
                   std::array<double, 3> logits) {
  c.plan.q_heads = c.plan.kv_heads = 1;
  c.q = [](Element e) { return e.d == 5 ? 2 : 0; };
  c.k = [=](Element e) { return e.d == 5 ? products.at(e.token) / 2 : 1; };
  c.v = one_hot;
  in_both_phases(c, 3, [&](const Case& phase) {
    expect_right(target, phase, [&](Layer& layer) {
      const int32_t last = layer.num_tokens - 1;
      const double sum = std::exp(logits[0]) + std::exp(logits[1]) + std::exp(logits[2]);
      for (int32_t j = 0; j < 3; ++j) {
        const double weight = std::exp(logits.at(j)) / sum;
        expect_near(layer.out.get(last, 0, j), weight, 2 * kBf16 * weight,
                    std::format("weight {}", j));
      }
      expect_near(layer.lse.get(last, 0), std::log(sum), kBf16, "the LSE");
    });
  });
}

ATTN_TEST(scale_defaults_to_the_inverse_root_of_the_head_size) {
  Case c;
  c.plan.dim_qk = 64;
  expect_logits(target, c, {0, 8, -16}, {0, 1, -2});
  c.plan.scale = 0.25;
  expect_logits(target, c, {0, 8, -16}, {0, 2, -4});
}

ATTN_TEST(soft_cap_follows_the_scale_and_precedes_alibi) {
  Case c;
  c.plan.scale = 0.5;
  c.plan.softcap = 2;
  expect_logits(target, c, {400, 4, -400}, {2, 1.5231883, -2});
  c.plan.alibi = 1;  // One head has a slope of 1 / 256.
  expect_logits(target, c, {400, 4, -400}, {2 - 2 / 256.0, 1.5231883 - 1 / 256.0, -2});
}

ATTN_TEST(alibi_subtracts_distance_on_both_sides) {
  Case c{.requests = {{3, 3}}, .q = zero, .v = one_hot};
  c.plan.q_heads = 8;  // The first has a slope of 1 / 2.
  c.plan.causal = 0;
  c.plan.alibi = 1;
  expect_right(target, c, [](Layer& layer) {
    expect_near(layer.lse.get(0, 0), std::log(1 + std::exp(-0.5) + std::exp(-1)), kBf16, "LSE 0");
    expect_near(layer.lse.get(1, 0), std::log(1 + 2 * std::exp(-0.5)), kBf16, "LSE 1");
  });
}

ATTN_TEST(neighbouring_query_heads_share_a_kv_head) {
  Case c{.v = [](Element e) { return e.head + 1; }};
  c.plan.q_heads = 15;
  c.plan.kv_heads = 3;
  in_both_phases(c, 100, [&](const Case& phase) {
    expect_right(target, phase, [](Layer& layer) {
      int32_t head = 0;
      for (const int value : {1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3}) {
        expect_near(layer.out.get(0, head++, 7), value, 0.02, "a head's value");
      }
    });
  });
}

// With n equal scores of 0 and a sink of log n, the keys get half of the weight.
ATTN_TEST(sink_counts_once_however_keys_are_split) {
  for (const int32_t multiprocessors : {1, 5, 132}) {
    Case c{.sinks = ATTN_DTYPE_F32, .multiprocessors = multiprocessors, .q = zero};
    c.plan.causal = 0;
    c.v = [](Element) { return 3; };
    in_both_phases(c, 5000, [&](const Case& phase) {
      variant(std::format("{} on {}", phase.name, multiprocessors), [&] {
        Layer layer(target, phase);
        layer.masks.sinks->set(2, std::log(5000));
        layer.masks.sinks->upload();
        layer.step();
        expect_near(layer.out.get(0, 2, 9), 1.5, 0, "the output");
        expect_near(layer.lse.get(0, 2), std::log(10000), 1e-5, "the LSE");
      });
    });
  }
}

ATTN_TEST(row_that_sees_nothing_gives_zero_and_its_sink) {
  for (const attn_dtype sinks : {ATTN_DTYPE_DEFAULT, ATTN_DTYPE_F32, ATTN_DTYPE_BF16}) {
    in_both_phases({.sinks = sinks}, 0, [&](const Case& phase) {
      expect_right(target, phase, [&](Layer& layer) {
        expect_near(layer.out.get(0, 1, 3), 0, 0, "the output");
        const double lse = layer.masks.sinks ? layer.masks.sinks->get(1) : -INFINITY;
        expect_near(layer.lse.get(0, 1), lse, 1e-5, "the LSE");
      });
    });
  }
}

ATTN_TEST(sink_far_from_the_scores_does_not_overflow) {
  in_both_phases({.sinks = ATTN_DTYPE_F32, .multiprocessors = 132}, 900, [&](const Case& phase) {
    variant(phase.name, [&] {
      Layer layer(target, phase);
      layer.masks.sinks->set(0, 1000);
      layer.masks.sinks->set(1, -1000);
      layer.masks.sinks->set(2, -INFINITY);
      layer.masks.sinks->upload();
      layer.step();
      expect_near(layer.out.get(0, 0, 3), 0, 0, "the output under a huge sink");
      expect_near(layer.lse.get(0, 0), 1000, 1e-3, "the LSE under a huge sink");
      for (const int32_t head : {1, 2}) expect_near(layer.lse.get(0, head), 7.3, 0.5, "the LSE");
    });
  });
}

// One key outscores the rest by a tenth of `logit`, and so takes all the weight.
ATTN_TEST(any_finite_logits_work) {
  for (const double logit : {3e3, -3e3, 7e6, -7e6, 3e12, -3e12, 1e37, -1e37}) {
    const double root = std::sqrt(std::fabs(logit));
    const double best = logit > 0 ? 1.1 * root : -0.9 * root;
    Case c{.multiprocessors = 4};
    c.plan.scale = 1;
    c.q = [=](Element e) { return e.d == 0 ? root : 0; };
    c.k = [=](Element e) { return e.token == 333 ? best : std::copysign(root, logit); };
    variant(std::format("logits near {:g}", logit), [&] {
      in_both_phases(c, 900, [&](const Case& phase) {
        expect_right(target, phase, [](Layer& layer) {
          const double value = layer.kv.v.get(layer.placements[0].slot(333), 0, 11);
          expect_near(layer.out.get(0, 0, 11), value, 2 * kBf16 * std::fabs(value), "the output");
        });
      });
    });
  }
}

// Each new key beats all before it, so the running maximum never rests; and then the reverse.
ATTN_TEST(scores_that_keep_rising_or_falling) {
  for (const double slope : {0.2, -0.2}) {
    Case c{.multiprocessors = 2};
    c.plan.scale = 1;
    c.q = [](Element e) { return e.d < 2 ? 1 : 0; };
    c.k = [=](Element e) { return slope * (e.d == 0 ? e.token - e.token % 64 : e.token % 64); };
    in_both_phases(c, 1500, [&](const Case& phase) { expect_right(target, phase); });
  }
}

Case fp8_case(const Target& target, bool fp8_q) {
  Case c{.multiprocessors = 132};
  c.plan.kv_dtype = target.fp8();
  c.plan.q_dtype = fp8_q ? target.fp8() : ATTN_DTYPE_BF16;
  return c;
}

ATTN_TEST(fp8_output_is_divided_by_its_scale_and_saturates) {
  Case c{.v = [](Element e) { return std::array{3.0, 1000.0, -1000.0, 0.0}.at(e.d % 4); }};
  c.plan.out_dtype = target.fp8();
  const double largest = target.fp8() == ATTN_DTYPE_E4M3 ? 448 : 240;
  in_both_phases(c, 600, [&](const Case& phase) {
    variant(phase.name, [&] {
      Layer layer(target, phase);
      layer.out.scales->set(0, 0.25);
      layer.out.scales->upload();
      layer.step();
      int32_t d = 0;
      for (const double stored : {12.0, largest, -largest, 0.0}) {
        expect_near(layer.out.array->get(d++), stored, 0, "a stored value");
      }
    });
  });
}

// A kernel that narrows a bf16 Q to fp16 must keep its range.
ATTN_TEST(fp8_cache_takes_any_bf16_query) {
  for (const double size : {1e7, 1e-9}) {
    Case c = fp8_case(target, false);
    c.plan.scale = static_cast<float>(0.09 / size);
    c.q = [=](Element e) { return size * Random(e.token * 4096 + e.head * 128 + e.d).normal(); };
    in_both_phases(c, 300, [&](const Case& phase) { expect_right(target, phase); });
  }
}

// Each small key weighs e^-8 of the large one, but together they weigh more than it does.
ATTN_TEST(fp8_keeps_small_weights_beside_one_large_logit) {
  for (const bool fp8_q : {false, true}) {
    for (const int32_t large : {0, 3000}) {
      Case c = fp8_case(target, fp8_q);
      c.multiprocessors = 1;
      c.plan.scale = 1;
      c.q = [](Element e) { return e.d == 0 ? 4 : (e.d == 1 ? 0.25 : 0); };
      c.k = [=](Element e) {
        return e.d == 0 ? (e.token == large ? 2 : 0) : Random(e.token).normal();
      };
      c.v = [=](Element e) { return (e.token == large) == (e.d % 2 == 0) ? 1 : 0; };
      variant(std::format("q {}, key {}", ref_dtype_name(c.plan.q_dtype), large), [&] {
        in_both_phases(c, 4096, [&](const Case& phase) { expect_right(target, phase); });
      });
    }
  }
}

// Values with a mean make the sum grow, which shows an accumulator that is short of fp32.
ATTN_TEST_THAT_RUNS(kUnsanitized, fp8_holds_at_131072_keys) {
  for (const bool fp8_q : {false, true}) {
    for (const bool biased : {false, true}) {
      Case c = fp8_case(target, fp8_q);
      c.name = std::format("q {}, {} values", ref_dtype_name(c.plan.q_dtype),
                           biased ? "positive" : "normal");
      c.plan.kv_heads = 1;
      c.multiprocessors = biased ? 1 : 132;
      c.requests = {{1, 131072}, {target.is_gpu() ? 130 : 17, 131072}};
      c.prefixes = {{2, 131072}};
      variant(c.name, [&] {
        Layer layer(target, c);
        if (biased) {
          uint8_t* codes = layer.kv.v.array->host();
          for (uint8_t* end = codes + layer.kv.v.array->size(); codes != end; ++codes)
            *codes &= 0x7F;
          layer.kv.upload();
        }
        layer.step();
        expect_right(layer, {.detailed = false});
      });
    }
  }
}

}  // namespace
}  // namespace attn::test
