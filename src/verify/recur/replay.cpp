#include "src/verify/recur/replay.h"

#include <numeric>

namespace attn::test {

using formats::RecurCaptureT;

void invent_inputs(RecurCaptureT& capture) {
  Random random(1);
  for (const formats::ShapedTensor& shaped : tensors_of(capture)) {
    if (shaped.is_input) fill_normal(shaped, {}, random);
  }
}

RecurResult recorded_result(const RecurCaptureT& c) {
  const auto data = [](const auto& tensor) {
    return tensor ? tensor->data : std::vector<uint8_t>();
  };
  return {c.out->data,
          {data(c.recurrent_after), data(c.conv_after)},
          {data(c.draft_recurrent), data(c.draft_conv)}};
}

RecurReplay::RecurReplay(const ReplayDevice& device, const attn_plan* plan,
                         const RecurCaptureT& capture)
    : device_(device),
      plan_(plan),
      capture_(capture),
      state_(make_store(static_cast<int32_t>(capture.original_slots.size()), slot_columns(capture),
                        true)) {
  if (capture.draft_recurrent) {
    drafts_ = make_store(capture.num_requests * capture.plan->max_draft_len, 1, false);
    args_.draft_state = drafts_.handle.get();
  }
  const Binder bind(device.place);
  bind_batch(bind, *capture.batch, batch_);
  args_.num_requests = capture.num_requests;
  args_.num_tokens = capture.num_tokens;
  args_.keep_padding = capture.keep_padding ? 1 : 0;
  bind.input(ATTN_FIELD(args_, q), capture.q.get());
  bind.input(ATTN_FIELD(args_, k), capture.k.get());
  bind.input(ATTN_FIELD(args_, v), capture.v.get());
  bind.input(ATTN_FIELD(args_, a), capture.a.get());
  bind.input(ATTN_FIELD(args_, b), capture.b.get());
  bind.bytes(ATTN_FIELD(args_, out), nullptr, capture.v->data.size());

  const auto weights = [&](const void*& field, uint64_t& bytes, const formats::WeightsT* from) {
    if (from != nullptr) bind.array(field, bytes, from->data);
    return static_cast<attn_dtype>(from != nullptr ? from->dtype : formats::Dtype::none);
  };
  args_.a_log_dtype = weights(ATTN_FIELD(args_, a_log), capture.a_log.get());
  args_.dt_bias_dtype = weights(ATTN_FIELD(args_, dt_bias), capture.dt_bias.get());
  args_.conv_weight_dtype = weights(ATTN_FIELD(args_, conv_weight), capture.conv_weight.get());
  args_.slots_dtype = bind.indices(ATTN_FIELD(args_, slots), capture.slots.get());
  bind.array(ATTN_FIELD(args_, accepted), capture.accepted);
  bind.array(ATTN_FIELD(args_, parents), capture.parents);
  bind.array(ATTN_FIELD(args_, is_draft), capture.is_draft);
  device.prepare(plan, batch_, args_);
}

// A state has at least one slot, even for a call that uses none.
RecurReplay::Store RecurReplay::make_store(int32_t slots, int32_t columns, bool is_captured) const {
  const attn_recur_desc plan = formats::desc_of(*capture_.plan);
  Store store;
  attn_state_desc& d = store.desc;
  d.recurrent_dtype = plan.state_dtype;
  d.num_slots = std::max(slots, 1);
  d.v_heads = plan.v_heads;
  d.dim_k = plan.dim_k;
  d.dim_v = plan.dim_v;
  const auto bind = [&](void*& field, uint64_t& bytes, const formats::ShapedTensor& part) {
    const bool has_values = is_captured && slots > 0;
    Binder(device_.place)
        .bytes(field, bytes, has_values ? part.tensor->data.data() : nullptr, part.bytes());
  };
  bind(ATTN_FIELD(d, recurrent),
       {"", capture_.recurrent_before.get(), true, d.recurrent_dtype, d.num_slots, d.v_heads});
  if (capture_.conv_before) {
    d.conv_dtype = plan.dtype;
    d.conv_rows = kHistoryRows - 1 + columns;
    d.conv_channels = conv_channels(plan);
    bind(ATTN_FIELD(d, conv), {"", capture_.conv_before.get(), true, d.conv_dtype,
                               int64_t{d.num_slots} * d.conv_rows, d.conv_channels});
  }
  attn_state* state = nullptr;
  device_.check(attn_state_create(device_.backend, &d, &state));
  store.handle.reset(state, attn_state_destroy);
  return store;
}

attn_status RecurReplay::run() const {
  return attn_recur(plan_, state_.handle.get(), &args_, device_.stream);
}

uint64_t RecurReplay::step() const {
  return device_.step(plan_, batch_, args_, [this] { return run(); });
}

RecurResult::State RecurReplay::fetch(const Store& store, const std::vector<int32_t>& slots) const {
  const auto part = [&](const void* base, uint64_t bytes) {
    const uint64_t size = bytes / std::max(store.desc.num_slots, 1);
    std::vector<uint8_t> host(slots.size() * size);
    for (size_t i = 0; i < slots.size() && size > 0; ++i) {
      device_.fetch(&host[i * size], static_cast<const char*>(base) + slots[i] * size, size);
    }
    return host;
  };
  return {part(ATTN_FIELD(store.desc, recurrent)), part(ATTN_FIELD(store.desc, conv))};
}

RecurResult RecurReplay::result() const {
  std::vector<int32_t> slots(capture_.original_slots.size());
  std::iota(slots.begin(), slots.end(), 0);
  return {device_.bytes_at(ATTN_FIELD(args_, out)), fetch(state_, slots),
          fetch(drafts_, capture_.draft_slots)};
}

}  // namespace attn::test
