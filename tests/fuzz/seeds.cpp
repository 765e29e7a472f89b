// fuzz_seeds FOLDER: writes small captures with every feature. A file leaves out its zero fields,
// so a fuzzer could hardly add a feature that its seeds lack.
#include "src/verify/layer.h"
#include "src/verify/random_case.h"
#include "src/verify/recur/layer.h"
#include "src/verify/select/indexer.h"

namespace attn::test {
namespace {

Case small_case(Target& target, int seed) {
  Case c = random_case(target, ATTN_PHASE_DECODE, seed);
  Random random(seed);
  attn_plan_desc& plan = c.plan;
  plan.q_heads = 4;
  plan.kv_heads = random.pick({1, 2});
  plan.dim_qk = plan.dim_v = 8;
  plan.page_size = std::min(plan.page_size, 4);
  plan.block_size = plan.indices_are_slots != 0 || plan.extra_ratio > 0 ? 1 : 12;
  if (plan.extra_ratio > 0) plan.kv_heads = 1;
  plan.max_requests = plan.max_tokens = plan.max_query_len = plan.max_kv_len = 0;
  c.layout.rope_dim = c.layout.kv != KvLayout::kVInK && random.chance(0.3) ? 2 : 0;
  c.multiprocessors = 0;
  c.requests.resize(3);
  for (Request& request : c.requests) {
    request = random_request(plan, random.pick({0, 1, 1, 3, 20}), 100, random);
  }
  c.prefixes = random_prefixes(c.requests, plan.shared_prefixes, plan.page_size, random);
  return c;
}

void write_select_seed(Target& target, int seed, const attn_capture_desc& desc) {
  SelectCase c = random_select_case(target, seed);
  c.plan.q_heads = 2;
  c.plan.top_k = 4;
  c.plan.page_size = 4;
  if (c.plan.row_format == ATTN_ROW_PLAIN) c.plan.dim = 16;
  c.multiprocessors = 0;
  c.requests = {{2, 30}, {0, 5}, {1, 9}};
  const Indexer indexer(target, c);
  indexer.step();
  require(attn_select_capture(indexer.plan.get(), indexer.kv.cache.get(), &indexer.batch,
                              &indexer.args, &desc, nullptr));
}

void write_recur_seed(Target& target, int seed, const attn_capture_desc& desc) {
  RecurCase c = random_recur_case(seed, 4);
  c.plan.dim_k = c.plan.dim_v = 4;
  const RecurLayer layer(target, c);
  require(layer.schedule(nullptr));
  require(attn_recur_and_capture(layer.plan.get(), layer.state.handle(), &layer.batch, &layer.args,
                                 &desc, nullptr));
}

}  // namespace
}  // namespace attn::test

int main(int argc, char** argv) {
  using namespace attn::test;
  if (argc != 2) return 2;
  Target target({.backend = {sizeof(attn_backend_desc), ATTN_DEVICE_CPU}});
  for (int seed = 0; seed < 60; ++seed) {
    Layer layer(target, small_case(target, seed));
    layer.step();
    const std::string path = std::format("{}/seed-{}", argv[1], seed);
    const attn_capture_desc desc{sizeof desc, seed % 4 == 0 ? 1 : 0, path.c_str()};
    require(attn_capture(layer.plan.get(), layer.kv.cache.get(), &layer.batch, &layer.args, &desc,
                         nullptr));
  }
  for (int seed = 0; seed < 20; ++seed) {
    const auto write = [&](const char* name, auto writer) {
      const std::string path = std::format("{}/{}-{}", argv[1], name, seed);
      writer(target, seed, {sizeof(attn_capture_desc), seed % 2 == 0 ? 1 : 0, path.c_str()});
    };
    write("recur", write_recur_seed);
    write("select", write_select_seed);
  }
  return 0;
}
