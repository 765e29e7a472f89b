#include "src/verify/select/replay.h"

#include <algorithm>

#include "src/verify/numbers.h"
#include "src/verify/packed_rows.h"

namespace attn::test {
namespace {

using formats::SelectCaptureT;

std::shared_ptr<attn_cache> create_cache(const ReplayDevice& device, const attn_select_desc& plan,
                                         const SelectCaptureT& capture) {
  const Binder bind(device.place);
  attn_cache_desc desc = sized<attn_cache_desc>();
  desc.dtype = plan.kv_dtype;
  desc.num_pages = static_cast<int32_t>(capture.pages->original_ids.size());
  desc.page_size = plan.page_size;
  desc.kv_heads = 1;
  desc.dim_qk = plan.dim;
  desc.row_format = plan.row_format;
  if (plan.row_format != ATTN_ROW_PLAIN) {
    bind_packed(bind, *capture.k, desc);
  } else {
    bind.array(ATTN_FIELD(desc, k), capture.k->data);
  }
  bind.array(ATTN_FIELD(desc, k_scale), capture.k->scales);
  if (desc.num_pages == 0) {  // A cache has at least one page, even for a call that reads none.
    desc.num_pages = 1;
    bind.bytes(ATTN_FIELD(desc, k), nullptr,
               uint64_t{1} * plan.page_size * capture.k->width * ref_dtype_bytes(desc.dtype));
  }
  attn_cache* cache = nullptr;
  device.check(attn_cache_create(device.backend, &desc, &cache));
  return {cache, attn_cache_destroy};
}

}  // namespace

void invent_inputs(SelectCaptureT& capture) {
  Random random(1);
  for (const formats::ShapedTensor& shaped : tensors_of(capture)) {
    if (shaped.pages != nullptr && capture.plan->row_format != ATTN_ROW_PLAIN) {
      fill_packed(shaped, capture.plan->row_format, capture.plan->dim, random);
    } else if (shaped.is_input) {
      fill_normal(shaped, shaped.tensor->scales, random);
    }
  }
}

SelectReplay::SelectReplay(const ReplayDevice& device, const attn_plan* plan,
                           const SelectCaptureT& capture)
    : device_(device), plan_(plan), capture_(capture) {
  device.check(attn_select_plan_describe(plan, &desc_));
  cache_ = create_cache(device, desc_, capture);
  const std::vector<int64_t>& offsets = capture.pages->offsets->values;
  const auto entries = capture.pages->entries->values.begin();
  for (int32_t r = 0; r < capture.batch->num_requests; ++r) {
    pages_.emplace_back(entries + offsets[r], entries + offsets[r + 1]);
  }

  const Binder bind(device.place);
  bind_batch(bind, *capture.batch, batch_);
  args_.num_tokens = capture.num_tokens;
  args_.page_table = bind_table(bind, *capture.pages, table_);
  bind.input(ATTN_FIELD(args_, q), capture.q.get());
  bind.input(ATTN_FIELD(args_, weights), capture.weights.get());
  for (const formats::ShapedTensor& shaped : tensors_of(capture)) {
    if (shaped.tensor == capture.indices.get())
      bind.bytes(ATTN_FIELD(args_, indices), nullptr, shaped.bytes());
    if (shaped.tensor == capture.index_lens.get())
      bind.bytes(ATTN_FIELD(args_, index_lens), nullptr, shaped.bytes());
  }
  device.prepare(plan, batch_, args_);
}

attn_status SelectReplay::run() const {
  return attn_select(plan_, cache_.get(), &args_, device_.stream);
}

uint64_t SelectReplay::step() const {
  return device_.step(plan_, batch_, args_, [this] { return run(); });
}

SelectReplay::Result SelectReplay::result() const {
  auto info = sized<attn_device_info>();
  device_.check(attn_backend_info(device_.backend, &info));
  return {device_.bytes_at(ATTN_FIELD(args_, indices)),
          device_.bytes_at(ATTN_FIELD(args_, index_lens)), info.device_type == ATTN_DEVICE_CUDA};
}

SelectReplay::Result SelectReplay::recorded() const {
  return {capture_.indices->data,
          capture_.index_lens ? capture_.index_lens->data : std::vector<uint8_t>(),
          capture_.origin->architecture.starts_with("sm_")};
}

std::vector<ListedToken> SelectReplay::choose(const Result& a, const Result& b,
                                              double products) const {
  std::vector<ListedToken> tokens;
  const std::vector<int64_t>& offsets = capture_.batch->q_offsets->values;
  for (const int32_t row : Random(1).permutation(capture_.num_tokens)) {
    ListedToken& token = tokens.emplace_back(ListedToken{row, -1, -1});
    const auto end = std::ranges::upper_bound(offsets, row);
    if (end == offsets.begin() || end == offsets.end()) continue;
    token.request = static_cast<int32_t>(end - offsets.begin() - 1);
    token.position =
        static_cast<int32_t>(capture_.batch->kv_lens->values[token.request] - *end + row);
  }
  std::ranges::stable_partition(tokens, [&](const ListedToken& token) {
    const int64_t bytes = std::ssize(a.indices) / capture_.num_tokens;
    const auto first = a.indices.begin() + token.row * bytes;
    return !std::equal(first, first + bytes, b.indices.begin() + token.row * bytes);
  });
  size_t paid = 0;
  for (; paid < tokens.size() && products > 0; ++paid) {
    products -= std::max(tokens[paid].position + 1.0, 1.0) / std::max(desc_.ratio, 1) *
                desc_.q_heads * desc_.dim;
  }
  tokens.resize(paid);
  std::ranges::sort(tokens, {}, &ListedToken::row);
  return tokens;
}

// NaN for a key that the capture lacks.
void SelectReplay::read_key(int32_t request, int32_t index, double* row) const {
  const int32_t column = index / desc_.page_size;
  const int32_t token = index % desc_.page_size;
  const int64_t page = column < std::ssize(pages_[request]) ? pages_[request][column] : -1;
  formats::TensorT& k = *capture_.k;
  const int64_t first = page * desc_.page_size * k.width;
  if (page < 0) {
    std::fill_n(row, desc_.dim, NAN);
  } else if (desc_.row_format != ATTN_ROW_PLAIN) {
    PackedSlot{desc_.row_format, &k.data[first], desc_.page_size, token}.load(
        {row, row + desc_.dim});
  } else {
    ref_load_row(k.data.data(), desc_.kv_dtype, first + int64_t{token} * k.width, k.width,
                 k.scales.empty() ? 1 : k.scales.front(), row);
  }
}

std::string SelectReplay::wrong_lists(const Result& result,
                                      const std::vector<ListedToken>& tokens) const {
  const int32_t lists = desc_.score_kind == ATTN_SCORE_BLOCK_MAX ? desc_.q_heads : 1;
  const int32_t places = capture_.indices->width;
  ListedCall call{desc_, result.on_cuda, lists, places, &pages_};
  call.query = [&](int64_t token, int32_t head, double* row) {
    ref_load_row(capture_.q->data.data(), desc_.q_dtype, (token * desc_.q_heads + head) * desc_.dim,
                 desc_.dim, 1, row);
  };
  call.weight = [&](int64_t token, int32_t head) {
    return ref_load(capture_.weights->data.data(), ATTN_DTYPE_F32, token * desc_.q_heads + head);
  };
  call.key = std::bind_front(&SelectReplay::read_key, this);
  call.listed = [&](int64_t token, int32_t list, int32_t place) {
    return ref_load(result.indices.data(), ATTN_DTYPE_I32, (token * lists + list) * places + place);
  };
  if (!result.index_lens.empty()) {
    call.length = [&](int64_t token, int32_t list) {
      return ref_load(result.index_lens.data(), ATTN_DTYPE_I32, token * lists + list);
    };
  }
  return test::wrong_lists(call, tokens);
}

}  // namespace attn::test
