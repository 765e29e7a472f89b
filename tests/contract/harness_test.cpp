// The judges themselves: the reference's conversions, and whether the harness notices wrong
// results.
#include <csignal>
#include <cstdio>
#include <utility>

#include "src/verify/supervise.h"
#include "tests/contract/test.h"

namespace attn::test {
namespace {

ATTN_TEST_THAT_RUNS(kOnce, reference_knows_each_type_s_codes) {
  struct Known {
    attn_dtype dtype;
    double value;
    uint16_t code;
  };
  for (const Known& known : std::initializer_list<Known>{{ATTN_DTYPE_BF16, 1, 0x3F80},
                                                         {ATTN_DTYPE_BF16, -3.140625, 0xC049},
                                                         {ATTN_DTYPE_BF16, INFINITY, 0x7F80},
                                                         {ATTN_DTYPE_F16, 65504, 0x7BFF},
                                                         {ATTN_DTYPE_F16, 0x1p-24, 0x0001},
                                                         {ATTN_DTYPE_F16, -2, 0xC000},
                                                         {ATTN_DTYPE_E4M3, 448, 0x7E},
                                                         {ATTN_DTYPE_E4M3, 1, 0x38},
                                                         {ATTN_DTYPE_E4M3, -0x1p-9, 0x81},
                                                         {ATTN_DTYPE_E4M3FNUZ, 240, 0x7F},
                                                         {ATTN_DTYPE_E4M3FNUZ, 1, 0x40},
                                                         {ATTN_DTYPE_E4M3FNUZ, 0x1p-10, 0x01}}) {
    uint16_t code = 0;
    ref_store(&code, known.dtype, 0, known.value);
    assert_int_equal(code, known.code);
    assert_true(ref_load(&code, known.dtype, 0) == known.value);
  }
}

ATTN_TEST_THAT_RUNS(kOnce, reference_rounds_to_even_and_saturates) {
  assert_true(ref_round(ATTN_DTYPE_E4M3, 17) == 16);
  assert_true(ref_round(ATTN_DTYPE_E4M3, 19) == 20);
  assert_true(ref_round(ATTN_DTYPE_E4M3, 31.5) == 32);
  assert_true(ref_round(ATTN_DTYPE_E4M3, -1e9) == -448);
  assert_true(ref_round(ATTN_DTYPE_E4M3FNUZ, INFINITY) == 240);
  assert_true(ref_round(ATTN_DTYPE_E4M3FNUZ, -1e-9) == 0);
  assert_true(ref_round(ATTN_DTYPE_F16, 65520) == INFINITY);
  assert_true(ref_round(ATTN_DTYPE_BF16, 257) == 256);
  assert_true(ref_ulp(ATTN_DTYPE_BF16, 300) == 2);
  assert_true(std::isnan(ref_round(ATTN_DTYPE_E4M3, NAN)));
}

ATTN_TEST_THAT_RUNS(kOnce, error_is_relative_to_the_token_s_norm) {
  const std::array want{3.0, 4.0};
  assert_double_equal(ref_error(std::array{3.0, 4.5}.data(), want.data(), 2), 0.1, 1e-12);
  assert_true(std::isinf(ref_error(std::array{3.0, double{NAN}}.data(), want.data(), 2)));
}

ATTN_TEST_THAT_RUNS(kOnce, harness_notices_each_kind_of_wrong_result) {
  Case c;
  c.requests = {{1, 100}, {6, 60}};
  c.layout = {.out = Order::kSlice, .rows_before = 1, .rows_after = 1};
  Layer layer(target, c);
  const Tensor& out = layer.out;
  const auto notices = [&](const char* words, const std::function<void()>& spoil) {
    layer.step();
    spoil();
    const std::string problems = verify(layer).problems;
    expect(problems.find(words) != std::string::npos,
           std::format("no \"{}\" in:\n", words) + problems);
  };
  notices("queries 2; lse in none\n    mostly heads 3, dims 64-127", [&] {
    for (int32_t d = 64; d < 128; ++d) out.set(4, 3, d, 9);
  });
  notices("it is the answer for query 1 head 2", [&] {
    for (int32_t d = 0; d < 128; ++d) out.set(2, 0, d, out.get(3, 2, d));
  });
  notices("1 unwritten", [&] { out.poison(1, 0); });
  notices("lse in 0", [&] { layer.lse.set(1, 1, 0, layer.lse.get(1, 1) + 0.01); });
  notices("before the first offset", [&] { out.set(0, 0, 0, 0); });
  notices("padding", [&] { out.set(8, 0, 5, 1); });
  notices("between the rows", [&] { out.array->set(0, 0); });
  if (target.sanitized()) return;
  notices("after out", [&] {
    device_fill(target.device(), static_cast<char*>(layer.args.out) + layer.args.out_bytes, 0, 1);
  });
}

ATTN_TEST_THAT_RUNS(kOnce, jobs_go_on_after_a_hang_a_crash_and_a_lost_device) {
  std::FILE* const log = std::tmpfile();
  std::FILE* const terminal = std::exchange(stdout, log);
  const Progress result = supervise([](Progress& progress) {
    while (progress.job < 6) {
      const int job = progress.job;
      progress.begin(std::format("job{}", job));
      if (job == 1) std::raise(SIGALRM);
      if (job == 2) std::raise(SIGKILL);
      if (job == 4) {
        progress.fail();
        progress.restart();
      }
      progress.pass();
    }
  });
  stdout = terminal;
  std::fclose(log);
  assert_int_equal(result.passed, 3);
  assert_int_equal(result.hangs, 1);
  assert_int_equal(result.restarts, 3);
  assert_string_equal(result.failures.data(), " job1 job2 job4");
}

}  // namespace
}  // namespace attn::test
