// attn_cache_gather and attn_cache_copy.
#include "tests/contract/new_tokens.h"

#include "tests/contract/cache_fixture.h"

namespace attn::test {
namespace {

KvStore filled_cache(Target& target, const Case& c) {
  KvStore kv(target, c, kCachePages, c.plan.page_size);
  kv.v.randomize(c.seed + 1);
  kv.k.randomize(c.seed);
  return kv;
}

// Three requests, of which the second takes nothing. Rows 0 and the last belong to none.
struct Gather {
  static constexpr int32_t kColumns = 4;

  KvStore kv;
  PageTable table;
  std::vector<std::vector<int32_t>> pages{{7, 2, 9, 4}, {}, {11, 0, 5, 3}};
  std::vector<double> starts;
  std::vector<double> offsets;
  Array device_starts;
  Array device_offsets;
  Tensor k;
  Tensor v;
  StatusRecord status;
  attn_gather_args args = sized<attn_gather_args>();

  Gather(Target& target, const Case& c, attn_dtype dtype)
      : kv(filled_cache(target, c)),
        table(target, c.layout, 3, kColumns),
        starts{0, 0, c.plan.page_size + 1.0},
        offsets{1, 4.0 * c.plan.page_size, 4.0 * c.plan.page_size, 7.0 * c.plan.page_size - 1},
        device_starts(target, "starts", c.layout.index_dtype, starts),
        device_offsets(target, "offsets", c.layout.index_dtype, offsets),
        status(target) {
    table.fill(pages, 1, Random(1));
    args.dtype = dtype;
    args.num_requests = 3;
    args.num_tokens = 7 * c.plan.page_size;
    args.page_table = &table.table;
    args.offsets_dtype = args.starts_dtype = c.layout.index_dtype;
    args.status = status.pointer();
    device_offsets.bind(args.offsets, args.offsets_bytes);
    device_starts.bind(args.starts, args.starts_bytes);
    k = Tensor(target, "k out", dtype, {args.num_tokens, c.plan.kv_heads, kv.k.shape.dim},
               c.layout.out);
    v = Tensor(target, "v out", dtype, {args.num_tokens, c.plan.kv_heads, kv.v.shape.dim},
               c.layout.out);
    ATTN_BIND(args, k, k);
    ATTN_BIND(args, v, v);
    if (ref_dtype_bytes(dtype) > 1) return;
    k.scales = kv.k.scales;  // FP8 is copied as it is.
    v.scales = kv.v.scales;
  }

  attn_status run(Target& target) const {
    const attn_status result = attn_cache_gather(kv.cache.get(), &args, target.stream());
    k.download();
    v.download();
    return result;
  }

  void expect_request(int32_t r) const {
    const int32_t page_size = kv.k.page_size;
    for (auto token = static_cast<int32_t>(offsets[r]); token < offsets[r + 1]; ++token) {
      const auto key = static_cast<int32_t>(starts[r] + token - offsets[r]);
      const int32_t slot = pages[r][key / page_size] * page_size + key % page_size;
      for (int32_t head = 0; head < k.shape.heads; ++head) {
        expect_row(k, token, head, row_of(kv.k, slot, head), slack_if(kv.k.scales != nullptr), "K");
        expect_row(v, token, head, row_of(kv.v, slot, head), slack_if(kv.v.scales != nullptr), "V");
      }
    }
    expect(k.poisoned(0, 0) && v.poisoned(args.num_tokens - 1, 0) && k.gaps_poisoned() &&
               v.gaps_poisoned(),
           "memory outside the requests' rows was written");
  }
};

ATTN_TEST(random_gathers) {
  for (int seed = 0; seed < repetitions(target, 60, 60); ++seed) {
    Random random(seed);
    Case c = random_cache_case(target, random);
    c.layout.table = random.pick({Table::kDense, Table::kRows, Table::kCsr});
    c.layout.out = random.pick({Order::kPacked, Order::kSlice, Order::kHeadMajor});
    c.layout.index_dtype = random.pick({ATTN_DTYPE_I32, ATTN_DTYPE_I64});
    variant(std::format("seed {}", seed), [&] {
      Gather gather(target, c, random_transfer_dtype(c, random));
      require(gather.run(target));
      gather.expect_request(0);
      gather.expect_request(2);
      assert_int_equal(gather.status.take().kind, ATTN_FAULT_NONE);
    });
  }
}

ATTN_TEST(gather_reports_bad_metadata) {
  const auto expect_caught = [&](attn_fault_kind kind, const std::function<Array&(Gather&)>& array,
                                 int64_t index, double value) {
    Gather gather(target, {}, ATTN_DTYPE_BF16);
    array(gather).set(index, value);
    array(gather).upload();
    expect_fault(target, gather.run(target), gather.status, kind, 2);
    gather.expect_request(0);
  };
  expect_caught(
      ATTN_FAULT_PAGE, [](Gather& g) -> Array& { return *g.table.pages; }, 10, kCachePages);
  for (const double value : {-1.0, 1e6}) {
    expect_caught(ATTN_FAULT_PAGE, [](Gather& g) -> Array& { return g.device_starts; }, 2, value);
    expect_caught(
        ATTN_FAULT_OFFSETS, [](Gather& g) -> Array& { return g.device_offsets; }, 3, value);
  }
}

// The result must be that of copying the pairs one after another. Returns the call's status.
attn_status expect_copies(Target& target, const Case& c, bool whole_pages,
                          const std::vector<double>& sources,
                          const std::vector<double>& destinations, StatusRecord& status) {
  const KvStore kv = filled_cache(target, c);
  const Array from(target, "sources", c.layout.index_dtype, sources);
  const Array to(target, "destinations", c.layout.index_dtype, destinations);
  auto args = sized<attn_copy_args>();
  args.num_pairs = static_cast<int32_t>(sources.size());
  args.whole_pages = whole_pages ? 1 : 0;
  args.index_dtype = from.dtype();
  args.status = status.pointer();
  from.bind(args.sources, args.sources_bytes);
  to.bind(args.destinations, args.destinations_bytes);
  const attn_status result = attn_cache_copy(kv.cache.get(), &args, target.stream());

  const int32_t run = whole_pages ? c.plan.page_size : 1;
  for (int32_t i = 0; i < args.num_pairs * run; ++i) {
    const auto source = static_cast<int32_t>(sources[i / run]) * run + i % run;
    const auto destination = static_cast<int32_t>(destinations[i / run]) * run + i % run;
    if (std::min(source, destination) < 0 || std::max(source, destination) >= kv.k.shape.tokens)
      continue;
    for (int32_t head = 0; head < c.plan.kv_heads; ++head) {
      copy_row(kv.k, destination, head, kv.k, source);
      copy_row(kv.v, destination, head, kv.v, source);
    }
  }
  const std::array want{kv.k.array->bytes(), kv.v.array->bytes()};
  kv.download();
  expect(kv.k.array->bytes() == want[0] && kv.v.array->bytes() == want[1],
         "the cache holds other bytes");
  return result;
}

// Kept slots or pages move left, as an accepted draft does: pairs overwrite earlier pairs' sources.
ATTN_TEST(copies_may_compact) {
  StatusRecord status(target);
  for (int seed = 0; seed < repetitions(target, 60, 60); ++seed) {
    Random random(seed);
    Case c = random_cache_case(target, random);
    c.layout.index_dtype = random.pick({ATTN_DTYPE_I32, ATTN_DTYPE_I64});
    const bool whole_pages = random.chance(0.4);
    std::vector<double> sources{-1, 1};
    std::vector<double> destinations{0, -1};
    for (int32_t i = 1, kept = 0; i < kCachePages * (whole_pages ? 1 : c.plan.page_size); ++i) {
      if (random.chance(0.1)) continue;
      sources.push_back(i);
      destinations.push_back(kept++);
    }
    variant(std::format("seed {}", seed), [&] {
      require(expect_copies(target, c, whole_pages, sources, destinations, status));
      assert_int_equal(status.take().kind, ATTN_FAULT_NONE);
    });
  }
}

ATTN_TEST(copy_reports_indices_out_of_range) {
  StatusRecord status(target);
  expect_fault(target,
               expect_copies(target, {}, false, {1, 2, 3}, {9, kCachePages * 16, 11}, status),
               status, ATTN_FAULT_SLOT, 1);
  expect_fault(target, expect_copies(target, {}, true, {1, 2, kCachePages}, {9, 10, 11}, status),
               status, ATTN_FAULT_PAGE, 2);
}

}  // namespace
}  // namespace attn::test
