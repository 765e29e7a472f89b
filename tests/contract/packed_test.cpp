// Caches of packed latent rows, against their definition.
#include "src/verify/packed_rows.h"
#include "tests/contract/write_fixture.h"

#include <numeric>

namespace attn::test {
namespace {

constexpr int32_t kPageSize = 5;

// Calls test(case) for each format, at each of its head sizes.
void for_each_format(const std::function<void(Case)>& test) {
  for (const auto& [format, dim] : {std::pair{656, 576}, {656, 512}, {584, 512}}) {
    Case c{.name = std::format("format {}, size {}", format, dim)};
    use_mla(c, 16, dim);
    c.plan.row_format = format;
    c.plan.page_size = kPageSize;
    variant(c.name, [&] { test(c); });
  }
}

// And for the indexer's, which attention does not read.
void for_each_cache_format(const std::function<void(Case)>& test) {
  for_each_format(test);
  Case c{.name = "format 132"};
  use_mla(c, 1, 128);
  c.plan.dim_v = 128;
  c.plan.row_format = ATTN_ROW_PACKED_132;
  c.plan.page_size = kPageSize;
  variant(c.name, [&] { test(c); });
}

PackedSlot slot_in(const KvStore& kv, uint8_t* bytes, int32_t slot) {
  return {kv.row_format, bytes + slot / kPageSize * kv.desc().k_page_stride, kPageSize,
          slot % kPageSize};
}

std::vector<double> stored_row(const KvStore& kv, int32_t slot) {
  std::vector<double> row(kv.k.shape.dim);
  slot_in(kv, kv.packed->host(), slot).load(row);
  return row;
}

// Each 64 values have a size of their own: zero, below the least scale, or up to millions.
void spread_sizes(const Tensor& k, Random& random) {
  for (int32_t token = 0; token < k.shape.tokens; ++token) {
    for (int32_t first = 0; first < k.whole_dim(); first += 64) {
      const double size = random.chance(0.1) ? 0 : std::exp2(random.uniform(-20, 20));
      for (int32_t d = first; d < first + 64; ++d) k.set(token, 0, d, size * random.normal());
    }
  }
  k.upload();
}

// Writes every slot.
void fill(Write& write) {
  Random random(1);
  spread_sizes(write.k, random);
  require(write.run());
  write.kv.packed->download();
}

std::vector<double> counting(int32_t count) {
  std::vector<double> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

ATTN_TEST(write_gives_the_defined_bytes) {
  for_each_cache_format([&](Case c) {
    Random random(1);
    for (const int32_t rope_dim : {0, 64}) {
      c.layout.rope_dim = rope_dim;
      Write write(target, c, rope_dim == 0 ? ATTN_DTYPE_F32 : ATTN_DTYPE_BF16,
                  random_slots(c, random));
      spread_sizes(write.k, random);
      std::vector<uint8_t> wanted = write.kv.packed->bytes();
      for (int32_t t = 0; t < write.args.num_tokens; ++t) {
        const auto slot = static_cast<int32_t>(write.slots.get(t));
        if (slot >= 0) slot_in(write.kv, wanted.data(), slot).store(row_of(write.k, t, 0));
      }
      require(write.run());
      write.kv.packed->download();
      expect(write.kv.packed->bytes() == wanted, "the cache holds other bytes");
    }
  });
}

ATTN_TEST(write_norms_and_turns_before_it_packs) {
  for_each_cache_format([&](const Case& c) {
    for (const attn_rotary rotary : {ATTN_ROTARY_INTERLEAVED, ATTN_ROTARY_HALVES}) {
      Write write(target, c, ATTN_DTYPE_BF16, counting(9));
      write.add_rotary(rotary, c.plan.dim_qk - 96, 96, ATTN_DTYPE_F32,
                       [](int32_t position, int32_t pair) { return position * (pair + 1) * 0.1; });
      write.args.k_norm_dim = std::min(c.plan.dim_qk, 512);
      write.add_norms(ATTN_NORM_PLAIN, ATTN_NORM_WEIGHT, ATTN_NORM_NONE);
      require(write.run());
      write.kv.packed->download();
      for (int32_t t = 0; t < write.args.num_tokens; ++t) {
        const auto wanted = write.turned(write.normed(row_of(write.k, t, 0), ATTN_NORM_WEIGHT,
                                                      write.k_weight, write.k_norm_dim()),
                                         t);
        const auto got = stored_row(write.kv, t);
        for (size_t d = 0; d < got.size(); ++d) {
          const bool wide = d >= (c.plan.row_format == ATTN_ROW_PACKED_656 ? 512 : 448);
          const double step = std::abs(wanted[d]) / (wide ? 256 : 16);
          expect_near(got[d], wanted[d], step + 1e-4, "K");
        }
        expect_row(write.q, t, 0, write.queries[int64_t{t} * write.q.shape.heads], 1e-5, "Q");
      }
    }
  });
}

ATTN_TEST(write_reports_a_bad_slot_and_stores_the_others) {
  for_each_cache_format([&](const Case& c) {
    Write write(target, c, ATTN_DTYPE_BF16, {3, kCachePages * kPageSize, 7});
    expect_fault(target, write.run(), write.status, ATTN_FAULT_SLOT, 1);
    write.kv.packed->download();
    for (int32_t slot = 0; slot < kCachePages * kPageSize; ++slot) {
      const bool written = !std::isnan(stored_row(write.kv, slot)[0]);
      expect(written == (slot == 3 || slot == 7), std::format("slot {}", slot));
    }
  });
}

ATTN_TEST(gather_gives_the_real_values) {
  for_each_cache_format([&](const Case& c) {
    Write write(target, c, ATTN_DTYPE_BF16, counting(3 * kPageSize));
    fill(write);
    const std::vector<double> order = {2, 0, 1};
    const Array pages(target, "pages", ATTN_DTYPE_I32, order);
    const Array offsets(target, "offsets", ATTN_DTYPE_I32, std::vector<double>{0, 14});
    const Tensor k(target, "gathered k", ATTN_DTYPE_F32, {14, 1, c.plan.dim_qk});
    auto table = sized<attn_page_table>();
    pages.bind(table.pages, table.pages_bytes);
    table.columns = 3;
    auto args = sized<attn_gather_args>();
    args.dtype = ATTN_DTYPE_F32;
    args.num_requests = 1;
    args.num_tokens = 14;
    args.page_table = &table;
    offsets.bind(args.offsets, args.offsets_bytes);
    ATTN_BIND(args, k, k);
    require(attn_cache_gather(write.kv.cache.get(), &args, target.stream()));
    k.download();
    for (int32_t t = 0; t < args.num_tokens; ++t) {
      const auto slot = static_cast<int32_t>(order[t / kPageSize]) * kPageSize + t % kPageSize;
      expect_row(k, t, 0, stored_row(write.kv, slot), 0, "K");
    }
  });
}

ATTN_TEST(copy_moves_scales_with_their_rows) {
  for_each_cache_format([&](const Case& c) {
    for (const int32_t whole_pages : {0, 1}) {
      Write write(target, c, ATTN_DTYPE_BF16, counting(kCachePages * kPageSize));
      fill(write);
      std::vector<std::vector<double>> wanted(write.args.num_tokens);
      for (int32_t slot = 0; slot < std::ssize(wanted); ++slot)
        wanted[slot] = stored_row(write.kv, slot);
      const int32_t run = whole_pages != 0 ? kPageSize : 1;
      for (int32_t i = 0; i < run; ++i) wanted[2 * run + i] = wanted[9 * run + i];
      const Array indices(target, "indices", ATTN_DTYPE_I32, std::vector<double>{9, 2});
      auto args = sized<attn_copy_args>();
      args.num_pairs = 1;
      args.whole_pages = whole_pages;
      indices.bind(args.sources, args.sources_bytes);
      indices.bind(args.destinations, args.destinations_bytes, 1);
      require(attn_cache_copy(write.kv.cache.get(), &args, target.stream()));
      write.kv.packed->download();
      for (int32_t slot = 0; slot < std::ssize(wanted); ++slot)
        expect(stored_row(write.kv, slot) == wanted[slot], std::format("slot {}", slot));
    }
  });
}

// Engines other than libattn may choose scales that are no power of two.
void expect_right_with_any_scales(Target& target, const Case& c) {
  Layer layer(target, c);
  const KvStore& kv = layer.kv;
  for (int32_t slot = 0; slot < kv.k.shape.tokens; ++slot) {
    if (kv.k.poisoned(slot, 0)) continue;
    const double slack = c.plan.row_format == ATTN_ROW_PACKED_656 ? 1 + slot % 8 / 8.0 : 1;
    slot_in(kv, kv.packed->host(), slot).store(row_of(kv.k, slot, 0), slack);
    const std::vector<double> real = stored_row(kv, slot);
    for (int32_t d = 0; d < kv.k.shape.dim; ++d) kv.k.set(slot, 0, d, real[d]);
  }
  kv.packed->upload();
  layer.step();
  expect_right(layer);
}

ATTN_TEST(attention_takes_any_scales) {
  for_each_format([&](Case c) {
    c.plan.top_k = 150;
    c.plan.block_size = 1;
    c.requests = {{1, 400}, {2, 200}};
    c.k = [](Element e) {
      return Random(Random::seed_of({1U * e.token, 1U * e.d})).normal() * (1 + e.d / 64 % 3) / 2;
    };
    // Hopper has an instance for each of these.
    for (const int32_t heads : {16, 24, 40}) {
      c.plan.q_heads = heads;
      if (heads == 16 || target.is_cuda()) expect_right_with_any_scales(target, c);
    }
  });
}

// Keys grow along the list, and their scales pass fp16's range at one end or the other.
ATTN_TEST(attention_takes_keys_of_any_size) {
  for_each_format([&](Case c) {
    c.plan.top_k = 300;
    c.plan.block_size = 1;
    c.requests = {{2, 300}};
    for (const int32_t bits : {0, 40}) {
      const auto normal = [](Element e, uint64_t salt) {
        return Random(Random::seed_of({salt, 1U * e.token, 1U * e.head, 1U * e.d})).normal();
      };
      c.q = [=](Element e) { return std::ldexp(normal(e, 1), -bits); };
      c.k = [=](Element e) { return std::ldexp(normal(e, 2), bits - 29 + e.token / 10); };
      variant(std::format("up to 2^{}", bits), [&] { expect_right_with_any_scales(target, c); });
    }
  });
}

ATTN_TEST(bad_descriptors) {
  Case c;
  use_mla(c, 16);
  c.plan.row_format = ATTN_ROW_PACKED_656;
  const KvStore kv(target, c, 2, 16);
  const auto expect_refused = [&](auto field, auto value,
                                  std::initializer_list<const char*> words) {
    attn_cache_desc desc = kv.desc();
    desc.*field = value;
    attn_cache* cache = nullptr;
    expect_error(attn_cache_create(target.backend(), &desc, &cache), ATTN_ERROR_INVALID, words);
  };
  expect_refused(&attn_cache_desc::row_format, 600, {"row_format", "600"});
  expect_refused(&attn_cache_desc::row_format, 584, {"dim_qk", "576", "512"});
  expect_refused(&attn_cache_desc::dtype, ATTN_DTYPE_BF16, {"dtype", "e4m3"});
  expect_refused(&attn_cache_desc::kv_heads, 2, {"kv_heads"});
  expect_refused(&attn_cache_desc::k_token_stride, 672, {"k_token_stride", "656"});
  expect_refused(&attn_cache_desc::k_bytes, uint64_t{16} * 656, {"k_bytes"});

  c.requests = {{1, 20}};
  const Layer layer(target, c);
  c.plan.row_format = ATTN_ROW_PLAIN;
  c.plan.kv_dtype = ATTN_DTYPE_E4M3;
  const KvStore plain(target, c, 2, 16);
  expect_error(attn_run(layer.plan.get(), plain.cache.get(), &layer.args, target.stream()),
               ATTN_ERROR_INVALID, {"row_format", "656"});
}

}  // namespace
}  // namespace attn::test
