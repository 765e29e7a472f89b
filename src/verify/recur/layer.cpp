#include "src/verify/recur/layer.h"

namespace attn::test {
namespace {

constexpr int32_t kStale = 1 << 30;  // Metadata that a call must not use.

// Slices of one array, side by side in each of its rows, with a gap after them.
void fuse(Target& target, const char* name, attn_dtype dtype, int32_t tokens,
          std::initializer_list<std::pair<Tensor*, Shape>> parts) {
  constexpr int64_t kGap = 8;
  int64_t row = 0;
  for (const auto& [tensor, shape] : parts) {
    tensor->shape = shape;
    tensor->offset = row;
    tensor->head_stride = shape.dim;
    row += int64_t{shape.heads} * shape.dim;
  }
  row = (row + 2 * kGap - 1) / kGap * kGap;
  const ArrayPtr array = make_array(target, name, dtype, tokens * row);
  for (const auto& part : parts) {
    part.first->array = array;
    part.first->token_stride = row;
  }
}

}  // namespace

RecurLayer::RecurLayer(Target& on, const RecurCase& c)
    : target(on),
      spec(c),
      desc(filled_plan(c)),
      columns(c.drafts == Drafts::kInColumns ? desc.max_draft_len : 1),
      state(on, desc, c.layout, c.layout.first_slot + desc.max_requests * columns,
            kHistoryRows - 1 + columns),
      status(on),
      placement_(Random(c.seed).permutation(desc.max_requests * columns)),
      lengths_(desc.max_requests) {
  attn_plan* made = nullptr;
  require(attn_recur_plan_create(target.backend(), &desc, &made));
  plan.reset(made, attn_plan_destroy);
  uint64_t bytes = 0;
  require(attn_plan_workspace_size(made, &bytes));
  workspace = make_array(target, "workspace", ATTN_DTYPE_E4M3, static_cast<int64_t>(bytes));
  workspace->bind(args.workspace, args.workspace_bytes);
  batch.status = args.status = status.pointer();
  make_tokens();
  make_weights();
  make_metadata();
  load(c.requests);
}

void RecurLayer::make_tokens() {
  const int32_t tokens = args.num_tokens = desc.max_tokens;
  args.keep_padding = spec.keep_padding ? 1 : 0;
  const Shape keys{tokens, desc.k_heads, desc.dim_k};
  const Shape values{tokens, desc.v_heads, desc.dim_v};
  const Shape gates{tokens, desc.v_heads, desc.channel_gates != 0 ? desc.dim_k : 1};
  const Shape betas{tokens, desc.v_heads, 1};
  if (spec.fused) {
    fuse(target, "qkv", desc.dtype, tokens, {{&q, keys}, {&k, keys}, {&v, values}});
    fuse(target, "ab", desc.dtype, tokens, {{&a, gates}, {&b, betas}});
  } else {
    q = Tensor(target, "q", desc.dtype, keys, spec.order);
    k = Tensor(target, "k", desc.dtype, keys);
    v = Tensor(target, "v", desc.dtype, values, spec.order);
    a = Tensor(target, "a", desc.dtype, gates, spec.order);
    b = Tensor(target, "b", desc.dtype, betas, spec.order);
  }
  out = Tensor(target, "out", desc.dtype, values, spec.order);
  ATTN_BIND(args, q, q);
  ATTN_BIND(args, k, k);
  ATTN_BIND(args, v, v);
  ATTN_BIND(args, a, a);
  ATTN_BIND(args, b, b);
  ATTN_BIND(args, out, out);
}

void RecurLayer::make_weights() {
  Random random(Random::seed_of({spec.seed, 1}));
  const auto normal = [&](const char* name, attn_dtype dtype, int32_t count, double mean) {
    std::vector<double> values(count);
    for (double& value : values) value = mean + 0.5 * random.normal();
    return std::make_shared<Array>(target, name, dtype, values);
  };
  args.a_log_dtype = args.dt_bias_dtype = spec.gate_dtype;
  a_log = normal("a_log", spec.gate_dtype, desc.v_heads, spec.a_log_mean);
  a_log->bind(args.a_log, args.a_log_bytes);
  dt_bias = normal("dt_bias", spec.gate_dtype, desc.v_heads * a.shape.dim, spec.bias_mean);
  dt_bias->bind(args.dt_bias, args.dt_bias_bytes);
  if (desc.conv_width == 0) return;
  const attn_dtype dtype = args.conv_weight_dtype = spec.conv_weight_dtype;
  conv_weight = normal("conv_weight", dtype != ATTN_DTYPE_DEFAULT ? dtype : desc.dtype,
                       conv_channels(desc) * desc.conv_width, 0);
  conv_weight->bind(args.conv_weight, args.conv_weight_bytes);
}

void RecurLayer::make_metadata() {
  const int32_t requests = batch.num_requests = args.num_requests = desc.max_requests;
  batch.q_offsets_dtype = batch.kv_lens_dtype = args.slots_dtype = spec.index_dtype;
  q_offsets = make_array(target, "q_offsets", spec.index_dtype, requests + 1);
  q_offsets->bind(batch.q_offsets, batch.q_offsets_bytes);
  kv_lens = make_array(target, "kv_lens", spec.index_dtype, requests);
  kv_lens->bind(batch.kv_lens, batch.kv_lens_bytes);
  args.slots_stride = slots_stride();
  slots = make_array(target, "slots", spec.index_dtype, (requests - 1) * slots_stride() + columns);
  slots->bind(args.slots, args.slots_bytes);
  if (spec.drafts == Drafts::kNone) return;

  is_draft = make_array(target, "is_draft", ATTN_DTYPE_E4M3, requests);
  is_draft->bind(args.is_draft, args.is_draft_bytes);
  if (spec.drafts == Drafts::kInColumns) {
    accepted = make_array(target, "accepted", ATTN_DTYPE_I32, requests);
    accepted->bind(args.accepted, args.accepted_bytes);
    return;
  }
  parents = make_array(target, "parents", ATTN_DTYPE_I32, requests * desc.max_draft_len);
  parents->bind(args.parents, args.parents_bytes);
  const SlotLayout layout{.channels_first = spec.layout.channels_first};
  args.draft_state =
      draft_state.emplace(target, desc, layout, requests * desc.max_draft_len, kHistoryRows)
          .handle();
}

void RecurLayer::load(const std::vector<RecurRequest>& requests) {
  spec.requests = requests;
  for (const Tensor* tensor : {&q, &k, &v, &a, &b, &out}) tensor->poison();
  if (draft_state) draft_state->array().poison();
  for (const ArrayPtr& array : {slots, accepted, parents}) {
    for (int64_t i = 0; array && i < array->size(); ++i) array->set(i, kStale);
  }
  int32_t row = spec.first_row;
  for (int32_t r = 0; r < desc.max_requests; ++r) {
    q_offsets->set(r, row);
    kv_lens->set(r, 0);
    if (r >= std::ssize(requests)) continue;
    RecurRequest& request = spec.requests[r];
    if (request.sequence < 0) request.sequence = r;
    if (request.tokens == 0) continue;
    load_metadata(r, request);
    if (!request.skipped) {
      load_state(request);
      load_tokens(row, request);
    }
    row += request.tokens;
  }
  q_offsets->set(desc.max_requests, row);
  upload();
}

void RecurLayer::load_metadata(int32_t r, const RecurRequest& request) {
  kv_lens->set(r, request.tokens + (request.is_new ? 0 : 1));
  const bool drafts = request.accepted > 0;
  for (int32_t column = 0; column < (drafts ? columns : 1); ++column) {
    slots->set(r * slots_stride() + column,
               request.skipped ? spec.layout.first_slot - 1 : slot_of(request.sequence, column));
  }
  if (is_draft) *is_draft->host(r) = drafts ? 1 : 0;
  if (!drafts || request.skipped) return;
  if (accepted) accepted->set(r, request.accepted);
  for (int32_t t = 1; parents && t < request.tokens; ++t) {
    parents->set(r * desc.max_draft_len + t, request.parents.empty() ? t - 1 : request.parents[t]);
  }
}

void RecurLayer::load_state(const RecurRequest& request) {
  const int32_t column = start_column(request);
  const int32_t slot = slot_of(request.sequence, column);
  if (!request.is_new && !std::isnan(state.recurrent(state.array().bytes(), slot).front())) return;
  Random random(Random::seed_of({spec.seed, 2, static_cast<uint64_t>(request.sequence)}));
  const auto value = [&] { return request.is_new ? NAN : random.uniform(-1, 1); };
  state.set_recurrent(slot, value);
  state.set_history(slot_of(request.sequence), column, value);
  lengths_[request.sequence] = 0;
}

void RecurLayer::load_tokens(int32_t first_row, const RecurRequest& request) {
  for (int32_t row = first_row; row < first_row + request.tokens; ++row) {
    Random random(Random::seed_of({spec.seed, 3, static_cast<uint64_t>(request.sequence),
                                   static_cast<uint64_t>(lengths_[request.sequence]++)}));
    for (const Tensor* tensor : {&q, &k, &v, &a}) {
      for (int32_t h = 0; h < tensor->shape.heads; ++h) tensor->randomize(row, h, random.next());
    }
    for (int32_t h = 0; h < desc.v_heads; ++h) b.set(row, h, 0, spec.b_mean + random.normal());
  }
}

void RecurLayer::upload() {
  for (const Tensor* tensor : {&q, &k, &v, &a, &b, &out}) tensor->upload();
  for (const ArrayPtr& array : {q_offsets, kv_lens, slots, accepted, parents, is_draft}) {
    if (array) array->upload();
  }
  if (draft_state) draft_state->array().upload();
  state.array().upload();
  state_before = state.array().bytes();
}

attn_status RecurLayer::schedule(void* stream) const {
  return attn_schedule(plan.get(), &batch, args.workspace, args.workspace_bytes, stream);
}

attn_status RecurLayer::run(void* stream) const {
  return attn_recur(plan.get(), state.handle(), &args, stream);
}

attn_status RecurLayer::try_step() {
  attn_status result = ATTN_OK;
  target.finish([&] {
    result = schedule(target.stream());
    if (result != ATTN_OK && result != ATTN_ERROR_METADATA) return;
    if (const attn_status ran = run(target.stream()); result == ATTN_OK) result = ran;
  });
  download();
  return result;
}

void RecurLayer::download() {
  out.download();
  state.array().download();
  if (draft_state) draft_state->array().download();
}

int32_t RecurLayer::slot_of(int32_t sequence, int32_t column) const {
  return spec.layout.first_slot + placement_.at(sequence * columns + column);
}

int32_t RecurLayer::start_column(const RecurRequest& request) const {
  return spec.drafts == Drafts::kInColumns && request.accepted > 0 ? request.accepted - 1 : 0;
}

int32_t RecurLayer::first_row_of(int32_t request) const {
  int32_t row = spec.first_row;
  for (int32_t r = 0; r < request; ++r) row += spec.requests[r].tokens;
  return row;
}

}  // namespace attn::test
