// What the readers and writers of every operation's captures share.
#pragma once

#include <algorithm>

#include "src/formats/capture.h"

namespace attn::formats {

constexpr int32_t kMaxHeadSize = 1 << 16;

inline bool is_between(Dtype dtype, Dtype first, Dtype last) {
  return dtype >= first && dtype <= last;
}

template <class From, class To>
void copy_field(const From& from, To& to) {
  to = static_cast<To>(from);
}

class CallChecker : public Checker {
 public:
  using Checker::Checker;

  // The verifier checks the alignment of a vector's length, and not that of wider elements.
  void check_alignment(const Indices* indices) const {
    if (indices == nullptr || flatbuffers::VectorLength(indices->values()) == 0) return;
    require(reinterpret_cast<uintptr_t>(indices->values()->Data()) % alignof(int64_t) == 0,
            "an array is misaligned");
  }

  void check_alignment(const Batch& batch, std::initializer_list<const Pages*> tables) const {
    for (const Indices* indices : {batch.q_offsets(), batch.kv_lens(), batch.kv_offsets()}) {
      check_alignment(indices);
    }
    for (const Pages* pages : tables) {
      if (pages == nullptr) continue;
      check_alignment(pages->offsets());
      check_alignment(pages->entries());
    }
  }

  template <class T>
  void check_size(const char* name, const std::vector<T>& values, uint64_t size) const {
    require(values.size() == size, name, " has ", values.size(), " elements, but needs ", size);
  }

  template <class T>
  void check_optional(const char* name, const std::vector<T>& values, uint64_t size) const {
    if (!values.empty()) check_size(name, values, size);
  }

  void check_indices(const char* name, const IndicesT* indices, uint64_t size) const {
    if (indices == nullptr) return;
    check_size(name, indices->values, size);
    const auto is_narrow = [](int64_t value) { return value == static_cast<int32_t>(value); };
    require(indices->dtype == Dtype::i64 ||
                (indices->dtype == Dtype::i32 && std::ranges::all_of(indices->values, is_narrow)),
            name, " is neither int32 nor int64");
  }

  void check_batch(const BatchT& batch, int32_t max_tree_len = 0) const {
    require(batch.num_requests >= 0, "num_requests is negative");
    const uint64_t requests = batch.num_requests;
    check_indices("q_offsets", batch.q_offsets.get(), requests + 1);
    check_indices("kv_lens", batch.kv_lens.get(), requests);
    check_indices("kv_offsets", batch.kv_offsets.get(), requests + 1);
    const size_t groups = batch.prefix_lens.size();
    check_size("prefix_offsets", batch.prefix_offsets, groups > 0 ? groups + 1 : 0);
    check_optional("tree_lens", batch.tree_lens, requests);
    check_optional("tree_positions", batch.tree_positions, requests * max_tree_len);
    check_optional("span_offsets", batch.span_offsets, requests + 1);
  }

  void check_pages(const BatchT& batch, const PagesT* pages, int32_t page_size) const {
    require((pages != nullptr) == (page_size > 0), "page_size and pages disagree");
    if (pages == nullptr) return;
    check_indices("the page table's offsets", pages->offsets.get(),
                  batch.num_requests + uint64_t{1});
    const std::vector<int64_t>& offsets = pages->offsets->values;
    require(offsets.front() == 0 && std::ranges::is_sorted(offsets),
            "the page table's offsets do not rise from 0");
    check_indices("the page table", pages->entries.get(), offsets.back());
    for (const int64_t page : pages->entries->values) {
      require(page >= -1 && page < std::ssize(pages->original_ids), "it has no page ", page);
    }
  }

  void check_tensors(const std::vector<ShapedTensor>& tensors, bool has_data) const {
    for (const ShapedTensor& shaped : tensors) {
      const TensorT& tensor = *shaped.tensor;
      check_size(shaped.name, tensor.data, has_data ? shaped.bytes() : 0);
      if (tensor.scales.size() > 1) check_size("scales", tensor.scales, shaped.heads);
    }
  }
};

template <class Native>
void write_call(const FileKind& kind, const Native& capture, const std::string& path) {
  // Growing would copy the tensors again and again.
  size_t expected = 1 << 16;
  for (const ShapedTensor& shaped : tensors_of(capture)) expected += shaped.tensor->data.size();
  flatbuffers::FlatBufferBuilder builder(expected + expected / 64);
  builder.FinishSizePrefixed(Native::TableType::Pack(builder, &capture), kind.identifier);
  write_file(kind, path, {builder.GetBufferPointer(), builder.GetSize()});
}

}  // namespace attn::formats
