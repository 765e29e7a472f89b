#include "src/verify/layer.h"

#include <algorithm>

namespace attn::test {
namespace {

constexpr int32_t kRaggedGap = 3;

attn_plan_desc full_desc(const Case& c) {
  const attn_plan_desc given = plan_desc_of(c);
  return ref_with_defaults(&given);
}

std::shared_ptr<attn_plan> create_plan(Target& target, const Case& c) {
  const attn_plan_desc desc = plan_desc_of(c);
  attn_plan* plan = nullptr;
  require(attn_plan_create(target.backend(c.multiprocessors), &desc, &plan));
  return {plan, attn_plan_destroy};
}

int32_t count_tokens(const Case& c) {
  int32_t tokens = c.layout.rows_before + c.layout.rows_after;
  for (const Request& request : c.requests) tokens += request.q_len;
  return tokens;
}

// Ragged rows count as pages of one key.
int32_t pages_for(const attn_plan_desc& desc, int32_t kv_len) {
  return divide_up(Placement::keys_before(desc, kv_len), std::max(desc.page_size, 1));
}

KvStore create_store(Target& target, const Case& c, const attn_plan_desc& desc) {
  int32_t pages = c.layout.spare_pages + 1;
  for (const Request& request : c.requests) {
    pages += pages_for(desc, request.kv_len) + (desc.page_size > 0 ? 0 : kRaggedGap);
  }
  if (desc.page_size > 0) return {target, c, pages, desc.page_size};
  return {target, c, 1, pages};
}

std::unique_ptr<ExtraCache> create_extra(Target& target, Case c) {
  const int32_t ratio = c.plan.extra_ratio;
  if (ratio == 0) return nullptr;
  c.plan = extra_part(c.plan);
  int32_t columns = 1;
  for (Request& request : c.requests) {
    request.kv_len /= ratio;
    columns = std::max(columns, pages_for(c.plan, request.kv_len));
  }
  c.layout.spare_pages = std::max(c.layout.spare_pages, 0);
  const auto requests = static_cast<int32_t>(c.requests.size());
  return std::make_unique<ExtraCache>(
      create_store(target, c, c.plan),
      std::make_unique<PageTable>(target, c.layout, requests, columns));
}

void fill_row(const Tensor& tensor, int32_t token, const Values& values, Element element,
              uint64_t seed) {
  if (!values) {
    const auto place = static_cast<uint64_t>(element.token) << 32 | element.head;
    tensor.randomize(token, element.head, Random::seed_of({seed, place}));
    return;
  }
  for (; element.d < tensor.whole_dim(); ++element.d) {
    tensor.set(token, element.head, element.d, values(element));
  }
}

}  // namespace

Layer::Layer(Target& target, const Case& c)
    : target(target),
      spec(c),
      desc(full_desc(c)),
      plan(create_plan(target, c)),
      num_tokens(count_tokens(c)),
      q(target, "q", desc.q_dtype, {num_tokens, desc.q_heads, desc.dim_qk - c.layout.rope_dim},
        c.layout.q, c.layers),
      out(target, "out", desc.out_dtype, {num_tokens, desc.q_heads, desc.dim_v}, c.layout.out,
          c.layers),
      kv(create_store(target, c, desc)),
      extra(create_extra(target, c)),
      masks(target, c, num_tokens),
      status(target) {
  const Layout& layout = c.layout;
  if (layout.lse) {
    lse = Tensor(target, "lse", ATTN_DTYPE_F32, {num_tokens, desc.q_heads, 1}, layout.out);
  }
  if (layout.rope_dim > 0) {
    q.tail = std::make_shared<Tensor>(target, "q_rope", desc.q_dtype,
                                      Shape{num_tokens, desc.q_heads, layout.rope_dim}, layout.q,
                                      c.layers);
  }
  if (ref_dtype_bytes(desc.q_dtype) == 1) {
    q.add_scales(target, layout.scaling, kFp8Spread, Random::seed_of({c.seed, 'q'}));
  }
  if (ref_dtype_bytes(desc.out_dtype) == 1) {  // Without a scale, most outputs would be subnormal.
    out.add_scales(target, std::max(layout.scaling, Scaling::kPerTensor), kFp8Spread,
                   Random::seed_of({c.seed, 'o'}));
  }
  require(attn_plan_workspace_size(plan.get(), &args.workspace_bytes));
  workspace.reset(target.allocate("workspace", args.workspace_bytes, c.seed % 2 == 1 ? 0xFF : 0x7B),
                  [&target](char* memory) { target.release(memory); });
  allocate_batch();
  bind();
  load(c.requests, c.prefixes, c.seed);
}

void Layer::allocate_batch() {
  const auto requests = static_cast<int32_t>(spec.requests.size());
  const Layout& layout = spec.layout;
  const bool paged = desc.page_size > 0;
  q_offsets = make_array(target, "q_offsets", layout.index_dtype, requests + 1);
  if (paged || layout.ragged != Ragged::kOffsets) {
    kv_lens = make_array(target, "kv_lens", layout.index_dtype, requests);
  }
  if (!paged && layout.ragged != Ragged::kLens) {
    kv_offsets = make_array(target, "kv_offsets", layout.index_dtype, requests + 1);
  }
  if (desc.shared_prefixes != 0 && !spec.prefixes.empty()) {
    batch.num_prefixes = static_cast<int32_t>(spec.prefixes.size());
    prefix_offsets = make_array(target, "prefix_offsets", ATTN_DTYPE_I32, batch.num_prefixes + 1);
    prefix_lens = make_array(target, "prefix_lens", ATTN_DTYPE_I32, batch.num_prefixes);
  }
  if (!paged) return;
  int32_t columns = layout.columns;
  for (const Request& request : spec.requests) {
    columns = std::max(columns, pages_for(desc, request.kv_len));
  }
  table = std::make_unique<PageTable>(target, layout, requests, columns);
}

void Layer::bind() {
  batch.num_requests = static_cast<int32_t>(spec.requests.size());
  batch.q_offsets_dtype = batch.kv_lens_dtype = batch.kv_offsets_dtype = spec.layout.index_dtype;
  q_offsets->bind(batch.q_offsets, batch.q_offsets_bytes);
  if (kv_lens) kv_lens->bind(batch.kv_lens, batch.kv_lens_bytes);
  if (kv_offsets) kv_offsets->bind(batch.kv_offsets, batch.kv_offsets_bytes);
  if (prefix_offsets) prefix_offsets->bind(batch.prefix_offsets, batch.prefix_offsets_bytes);
  if (prefix_lens) prefix_lens->bind(batch.prefix_lens, batch.prefix_lens_bytes);
  batch.status = args.status = status.pointer();

  args.num_tokens = num_tokens;
  args.workspace = workspace.get();
  args.keep_padding = spec.layout.keep_padding ? 1 : 0;
  args.rope_dim = spec.layout.rope_dim;
  ATTN_BIND(args, q, q);
  if (q.tail) ATTN_BIND(args, q_rope, *q.tail);
  ATTN_BIND(args, out, out);
  ATTN_BIND(args, lse, lse);
  q.bind_scales(args.q_scale, args.q_scale_bytes);
  out.bind_scales(args.out_scale, args.out_scale_bytes);
  masks.bind(batch, args);
  const bool slots = desc.indices_are_slots != 0;
  if (!table) kv.bind_ragged(args);
  if (table && (!slots || extra)) args.page_table = &table->table;
  if (extra) args.extra_cache = extra->kv.cache.get();
  if (extra && !slots) args.extra_page_table = &extra->table->table;
}

void Layer::load(const std::vector<Request>& requests, const std::vector<Prefix>& prefixes,
                 uint64_t seed) {
  spec.requests = requests;
  spec.prefixes = prefixes;
  spec.seed = seed;
  q_begins = {spec.layout.rows_before};
  placements.clear();
  for (int32_t r = 0; r < batch.num_requests; ++r) {
    Request& request = spec.requests.at(r);
    if (request.seed == 0) request.seed = Random::seed_of({seed, static_cast<uint64_t>(r)});
    q_begins.push_back(q_begins[r] + request.q_len);
    if (kv_lens) kv_lens->set(r, request.kv_len);
    masks.draw(spec, r, q_begins[r]);
    placements.emplace_back(window_part(desc), masks.reference(request, r, q_begins[r]));
  }
  for (int32_t r = 0; r <= batch.num_requests; ++r) q_offsets->set(r, q_begins[r]);
  place_keys();
  if (extra) place_entries();
  if (desc.indices_are_slots != 0) name_slots();

  fill_values();
  for (const ArrayPtr& array : {q_offsets, kv_lens, kv_offsets, prefix_offsets, prefix_lens}) {
    if (array) array->upload();
  }
  masks.upload();
  poison_outputs();
}

void Layer::place_keys() {
  if (table) {
    place_pages();
    return;
  }
  int32_t row = kv_offsets ? 1 : 0;
  for (int32_t r = 0; r < batch.num_requests; ++r) {
    if (kv_offsets) kv_offsets->set(r, row);
    placements[r].place_ragged(row);
    row += pages_for(desc, spec.requests[r].kv_len) + (kv_lens && kv_offsets ? kRaggedGap : 0);
  }
  if (kv_offsets) kv_offsets->set(batch.num_requests, row);
}

void Layer::place_pages() {
  Random random(Random::seed_of({spec.seed, 'p'}));
  std::vector<int32_t> free_pages = random.permutation(kv.num_pages);
  std::vector<std::vector<int32_t>> lists;
  const auto place = [&](int64_t requests, const std::vector<int32_t>& shared) {
    for (int64_t i = 0; i < requests; ++i) {
      Placement& placement = placements.at(lists.size());
      placement.place_paged(shared, free_pages, i == 0);
      lists.push_back(placement.pages());
    }
  };
  if (prefix_offsets) prefix_offsets->set(0, 0);
  for (int64_t g = 0; g < std::ssize(spec.prefixes); ++g) {
    const Prefix& prefix = spec.prefixes[g];
    const auto first = free_pages.end() - (prefix.requests > 0 ? pages_for(desc, prefix.keys) : 0);
    const std::vector<int32_t> shared(first, free_pages.end());
    free_pages.erase(first, free_pages.end());
    place(prefix.requests, shared);
    if (!prefix_offsets) continue;
    prefix_offsets->set(g + 1, static_cast<double>(lists.size()));
    prefix_lens->set(g, prefix.keys);
  }
  place(batch.num_requests - std::ssize(lists), {});
  table->fill(lists, free_pages.front(), random);
}

void Layer::place_entries() {
  Random random(Random::seed_of({spec.seed, 'e'}));
  std::vector<int32_t> free_pages = random.permutation(extra->kv.num_pages);
  std::vector<std::vector<int32_t>> lists;
  extra->placements.clear();
  for (int32_t r = 0; r < batch.num_requests; ++r) {
    ref_request request = masks.reference(spec.requests[r], r, q_begins[r]);
    request.kv_len /= desc.extra_ratio;
    Placement& placement = extra->placements.emplace_back(extra_part(desc), request);
    placement.place_paged({}, free_pages, false);
    lists.push_back(placement.pages());
  }
  extra->table->fill(lists, free_pages.front(), random);
}

void Layer::name_slots() const {
  for (int32_t r = 0; r < batch.num_requests; ++r) {
    const Placement& placement = (extra ? extra->placements : placements)[r];
    masks.name_slots(q_begins[r], q_begins[r + 1],
                     [&](int32_t key) { return placement.slot(key); });
  }
}

void Layer::fill_values() const {
  if (spec.layers > 0) {
    q.draw(Random::seed_of({spec.seed, 'Q'}));
    kv.draw(spec.seed);
    if (extra) extra->kv.draw(Random::seed_of({spec.seed, 'E'}));
    return;
  }
  q.poison();
  kv.poison();
  if (extra) extra->kv.poison();
  parallel_for(batch.num_requests, [&](int64_t r) { fill_request(static_cast<int32_t>(r)); });
  q.upload();
  kv.upload();
  if (extra) extra->kv.upload();
}

// A value depends on its request's seed, its position and its head, and not on where it lies.
void Layer::fill_request(int32_t r) const {
  const Request& request = spec.requests[r];
  for (int32_t i = 0; i < request.q_len; ++i) {
    for (int32_t head = 0; head < desc.q_heads; ++head) {
      fill_row(q, q_begins[r] + i, spec.q, {r, i, head, 0}, request.seed);
    }
  }
  placements[r].for_each_owned([&](int32_t position, int32_t head, int32_t slot) {
    const Element element{r, position, head, 0};
    fill_row(kv.k, slot, spec.k, element, request.seed + 1);
    if (!kv.v_in_k) fill_row(kv.v, slot, spec.v, element, request.seed + 2);
  });
  if (!extra) return;
  extra->placements[r].for_each_owned([&](int32_t entry, int32_t head, int32_t slot) {
    fill_row(extra->kv.k, slot, spec.k, {r, entry, head, 0}, request.seed + 3);
  });
}

void Layer::poison_outputs() const {
  for (const Tensor* tensor : {&out, &lse}) {
    tensor->poison();
    tensor->upload();
  }
}

attn_status Layer::schedule(void* stream) const {
  return attn_schedule(plan.get(), &batch, args.workspace, args.workspace_bytes, stream);
}

attn_status Layer::run(void* stream) const {
  return attn_run(plan.get(), kv.cache.get(), &args, stream);
}

void Layer::step() {
  target.finish([&] {
    require(schedule(target.stream()));
    require(run(target.stream()));
  });
  download_outputs();
}

void Layer::download_outputs() const {
  out.download();
  if (lse) lse.download();
}

}  // namespace attn::test
