#include "src/verify/select/indexer.h"

#include "src/verify/select/reference.h"

#include <algorithm>
#include <cmath>

namespace attn::test {
namespace {

int32_t count_tokens(const SelectCase& c) {
  int32_t tokens = c.layout.rows_before + c.layout.rows_after;
  for (const Request& request : c.requests) tokens += request.q_len;
  return tokens;
}

std::shared_ptr<attn_plan> create_plan(Target& target, const SelectCase& c) {
  attn_select_desc desc = c.plan;
  const auto fit = [](int32_t& field, int32_t value) {
    if (field == 0) field = std::max(value, 1);
  };
  fit(desc.max_requests, static_cast<int32_t>(c.requests.size()));
  fit(desc.max_tokens, count_tokens(c));
  fit(desc.max_kv_len, std::ranges::max(c.requests, {}, &Request::kv_len).kv_len);
  attn_plan* plan = nullptr;
  require(attn_select_plan_create(target.backend(c.multiprocessors), &desc, &plan));
  return {plan, attn_plan_destroy};
}

attn_select_desc described(const attn_plan* plan) {
  auto desc = sized<attn_select_desc>();
  require(attn_select_plan_describe(plan, &desc));
  return desc;
}

int32_t pages_for(const attn_select_desc& desc, int32_t kv_len) {
  return divide_up(kv_len / std::max(desc.ratio, 1), desc.page_size);
}

KvStore create_store(Target& target, const SelectCase& c, const attn_select_desc& desc) {
  Case keys{.layout = {.kv = KvLayout::kVInK, .scaling = Scaling::kNone}};
  keys.layers = c.layers;
  keys.plan.q_heads = keys.plan.kv_heads = 1;
  keys.plan.dim_qk = desc.dim;
  keys.plan.kv_dtype = desc.kv_dtype;
  keys.plan.row_format = desc.row_format;
  int32_t pages = 1;
  for (const Request& request : c.requests) pages += pages_for(desc, request.kv_len) + 1;
  return {target, keys, pages, desc.page_size};
}

Shape lists_shape(const attn_select_desc& desc, int32_t tokens) {
  return {tokens, desc.score_kind == ATTN_SCORE_BLOCK_MAX ? desc.q_heads : 1,
          desc.expand_entries != 0 ? (desc.top_k + 1) * desc.ratio - 1 : desc.top_k};
}

int64_t workspace_words(const attn_plan* plan) {
  uint64_t bytes = 0;
  require(attn_plan_workspace_size(plan, &bytes));
  return static_cast<int64_t>(bytes + 3) / 4;
}

}  // namespace

void use_block_scores(SelectCase& c) {
  c.plan.score_kind = ATTN_SCORE_BLOCK_MAX;
  c.plan.q_heads = 4;
  c.plan.row_format = ATTN_ROW_PLAIN;
  c.plan.page_size = 48;
  c.plan.top_k = 5;
  c.plan.last_blocks = 1;
}

SelectCase random_select_case(const Target& target, uint64_t seed) {
  Random random(seed);
  SelectCase c{.name = std::format("seed {}", static_cast<int>(seed)), .seed = seed};
  attn_select_desc& plan = c.plan;
  const bool by_blocks = random.chance(0.3);
  if (by_blocks) {
    use_block_scores(c);
    plan.q_heads = random.pick({1, 4, 7});
    plan.block_size = random.pick({0, 0, 64, 1, 16, 100});
    plan.top_k = random.between(3, 20);
    plan.first_blocks = random.between(0, 1);
    plan.last_blocks = random.between(0, 2);
  } else {
    plan.q_heads = random.pick({32, 32, 64, 64, 5});
    plan.top_k = random.length(300);
    plan.ratio = random.pick({0, 1, 4, 3});
    plan.expand_entries = random.chance(0.3) ? 1 : 0;
  }
  plan.page_size = random.pick({64, 64, 32, 16, 128, 5});
  if (by_blocks || random.chance(0.2)) {
    plan.row_format = ATTN_ROW_PLAIN;
    plan.dim = random.pick({128, 128, 48});
    plan.q_dtype = random.pick({ATTN_DTYPE_BF16, ATTN_DTYPE_BF16, ATTN_DTYPE_F16});
    plan.kv_dtype = random.pick({plan.q_dtype, plan.q_dtype, target.fp8()});
  }
  const auto orders = {Order::kPacked, Order::kSlice, Order::kHeadMajor};
  c.layout = {.table = random.pick({Table::kDense, Table::kRows, Table::kCsr}),
              .index_dtype = random.pick({ATTN_DTYPE_I32, ATTN_DTYPE_I64}),
              .q = random.pick(orders),
              .out = random.pick(orders),
              .rows_before = random.pick({0, 0, 2}),
              .rows_after = random.pick({0, 0, 3})};
  c.multiprocessors = random.pick({0, 0, 1, 3, 20});
  const int32_t longest_query = target.emulated() ? 3 : random.pick({1, 4, 40});
  const int32_t longest_context = target.emulated() ? 700 : target.is_gpu() ? 20000 : 3000;
  for (int32_t r = random.length(target.emulated() ? 2 : 6); r > 0; --r) {
    const int32_t q_len = random.chance(0.1) ? 0 : random.length(longest_query);
    c.requests.push_back({q_len, random.between(0, q_len < 5 ? longest_context : 2000)});
  }
  c.index_lens = random.chance(0.3);
  plan.indices_are_slots = !by_blocks && plan.expand_entries == 0 && random.chance(0.3) ? 1 : 0;
  return c;
}

Indexer::Indexer(Target& target, const SelectCase& c)
    : target(target),
      spec(c),
      plan(create_plan(target, c)),
      desc(described(plan.get())),
      kv(create_store(target, c, desc)),
      q(target, "q", desc.q_dtype, {count_tokens(c), desc.q_heads, desc.dim}, c.layout.q),
      weights(target, "weights", ATTN_DTYPE_F32, {count_tokens(c), desc.q_heads, 1}, c.layout.q),
      indices(target, "indices", ATTN_DTYPE_I32, lists_shape(desc, count_tokens(c)), c.layout.out),
      q_offsets(target, "q_offsets", c.layout.index_dtype, std::ssize(c.requests) + 1),
      kv_lens(target, "kv_lens", c.layout.index_dtype, std::ssize(c.requests)),
      table(target, c.layout, static_cast<int32_t>(c.requests.size()),
            c.layers > 0 ? pages_for(desc, desc.max_kv_len) + 1 : kv.num_pages),
      workspace(target, "workspace", ATTN_DTYPE_I32, workspace_words(plan.get()), 1),
      status(target) {
  batch.num_requests = static_cast<int32_t>(c.requests.size());
  batch.q_offsets_dtype = batch.kv_lens_dtype = c.layout.index_dtype;
  q_offsets.bind(batch.q_offsets, batch.q_offsets_bytes);
  kv_lens.bind(batch.kv_lens, batch.kv_lens_bytes);
  batch.status = args.status = status.pointer();
  args.num_tokens = q.shape.tokens;
  args.page_table = &table.table;
  workspace.bind(args.workspace, args.workspace_bytes);
  ATTN_BIND(args, q, q);
  if (desc.score_kind == ATTN_SCORE_RELU_SUM) ATTN_BIND(args, weights, weights);
  ATTN_BIND(args, indices, indices);
  if (c.index_lens) {
    index_lens = Tensor(target, "index_lens", ATTN_DTYPE_I32,
                        {indices.shape.tokens, indices.shape.heads, 1}, c.layout.out);
  }
  ATTN_BIND(args, index_lens, index_lens);
  load(c.requests);
}

void Indexer::load(std::vector<Request> requests) {
  requests.resize(batch.num_requests);
  spec.requests = std::move(requests);
  Random random(spec.seed++);
  std::vector<int32_t> free_pages = random.permutation(kv.num_pages);
  pages.assign(batch.num_requests, {});
  kv.poison();
  q_offsets.set(0, spec.layout.rows_before);
  for (int32_t r = 0; r < batch.num_requests; ++r) {
    const Request& request = spec.requests[r];
    q_offsets.set(r + 1, q_offsets.get(r) + request.q_len);
    kv_lens.set(r, request.kv_len);
    pages[r].assign(free_pages.end() - pages_for(desc, request.kv_len), free_pages.end());
    free_pages.resize(free_pages.size() - pages[r].size());
    if (spec.layers == 0) fill_keys(r, random);
  }
  table.fill(pages, free_pages.front(), random);
  q.randomize(random.next());
  weights.randomize(random.next());
  for (const ArrayPtr& result : {indices.array, index_lens.array}) {
    if (!result) continue;
    for (int64_t i = 0; i < result->size(); ++i) result->set(i, INT32_MIN);
    result->upload();
  }
  q_offsets.upload();
  kv_lens.upload();
  if (spec.layers > 0) {
    kv.draw(random.next());
  } else {
    kv.upload();
  }
}

void Indexer::fill_keys(int32_t request, Random& random) const {
  for (int32_t key = 0; key < keys_of(spec.requests[request].kv_len); ++key) {
    const int32_t row = slot(request, key);
    kv.k.randomize(row, 0, random.next());
    const double size = random.chance(0.3) ? 0.5 : 1;
    for (int32_t d = 0; d < desc.dim && (spec.k || size != 1); ++d)
      kv.k.set(row, 0, d, spec.k ? spec.k({request, key, 0, d}) : size * kv.k.get(row, 0, d));
  }
}

attn_status Indexer::schedule(void* stream) const {
  return attn_schedule(plan.get(), &batch, args.workspace, args.workspace_bytes, stream);
}

attn_status Indexer::select(void* stream) const {
  return attn_select(plan.get(), kv.cache.get(), &args, stream);
}

void Indexer::download() const {
  indices.download();
  if (index_lens) index_lens.download();
}

void Indexer::step() const {
  require(schedule(target.stream()));
  require(select(target.stream()));
  download();
}

std::string wrong_lists(const Indexer& indexer, int32_t skipped_request,
                        const std::vector<int32_t>& rows) {
  std::vector<ListedToken> tokens;
  const auto add = [&](int32_t request, int32_t position) {
    tokens.push_back({static_cast<int32_t>(tokens.size()), request, position});
  };
  while (std::ssize(tokens) < indexer.spec.layout.rows_before) add(-1, -1);
  for (int32_t r = 0; r < std::ssize(indexer.spec.requests); ++r) {
    const Request& request = indexer.spec.requests[r];
    for (int32_t i = -request.q_len; i < 0; ++i) add(r, request.kv_len + i);
  }
  while (std::ssize(tokens) < indexer.args.num_tokens) add(-1, -1);
  std::erase_if(tokens, [&](const ListedToken& token) {
    return token.row >= indexer.args.num_tokens ||
           (!rows.empty() && std::ranges::count(rows, token.row) == 0) ||
           (token.request >= 0 && token.request == skipped_request);
  });

  ListedCall call{
      .desc = indexer.desc,
      .on_cuda = indexer.target.is_cuda(),
      .lists = indexer.indices.shape.heads,
      .places = indexer.indices.shape.dim,
      .pages = &indexer.pages,
      .query = std::bind_front(&Tensor::read, &indexer.q),
      .weight = [&](int32_t token, int32_t head) { return indexer.weights.get(token, head); },
      .key = [&](int32_t request, int32_t index,
                 double* row) { indexer.kv.k.read(indexer.slot(request, index), 0, row); },
      .listed = std::bind_front(&Tensor::get, &indexer.indices)};
  if (indexer.index_lens) {
    call.length = [&](int32_t token, int32_t list) { return indexer.index_lens.get(token, list); };
  }
  return wrong_lists(call, tokens);
}

}  // namespace attn::test
