// What the replays of all operations share: from a capture's arrays to the buffers of a call.
#pragma once

#include <functional>

#include "src/formats/capture.h"
#include "src/verify/util.h"

namespace attn::test {

// Returns device memory of that size, which holds a copy of `data`, or if that is null all ones.
using Place = std::function<void*(const void* data, uint64_t bytes)>;
using Fetch = std::function<void(void* to, const void* from, uint64_t bytes)>;

// Sets a buffer of the API and its extent. An empty array leaves them NULL and 0.
class Binder {
 public:
  explicit Binder(const Place& place) : place_(place) {}

  template <typename Field>
  void bytes(Field*& field, uint64_t& extent, const void* data, uint64_t size) const {
    field = static_cast<Field*>(place_(data, size));
    extent = size;
  }

  template <typename Field, typename T>
  void array(Field*& field, uint64_t& extent, const std::vector<T>& values) const {
    if (!values.empty()) bytes(field, extent, values.data(), values.size() * sizeof(T));
  }

  template <typename Field>
  void input(Field*& field, uint64_t& extent, const formats::TensorT* tensor) const {
    if (tensor == nullptr || tensor->width == 0) return;
    bytes(field, extent, tensor->data.data(), tensor->data.size());
  }

  attn_dtype indices(const void*& field, uint64_t& extent, const formats::IndicesT* from) const {
    if (from == nullptr) return ATTN_DTYPE_DEFAULT;
    if (from->dtype == formats::Dtype::i64) {
      array(field, extent, from->values);
    } else {
      array(field, extent, std::vector<int32_t>(from->values.begin(), from->values.end()));
    }
    return static_cast<attn_dtype>(from->dtype);
  }

 private:
  const Place& place_;
};

#define ATTN_FIELD(args, x) (args).x, (args).x##_bytes

void bind_batch(const Binder& bind, const formats::BatchT& from, attn_batch& batch);
// Gives a cache of packed rows its pages, each of which must start on a multiple of 16 bytes.
void bind_packed(const Binder& bind, const formats::TensorT& k, attn_cache_desc& cache);
const attn_page_table* bind_table(const Binder& bind, const formats::PagesT& pages,
                                  attn_page_table& table);

// These give a tensor normal values.
void fill_normal(const formats::ShapedTensor& shaped, const std::vector<float>& scales,
                 Random& random);
void fill_packed(const formats::ShapedTensor& shaped, attn_row_format format, int32_t dim,
                 Random& random);

// Where a replay runs.
struct ReplayDevice {
  const attn_backend* backend;
  void* stream;
  Place place;
  Fetch fetch;
  std::function<void(attn_status)> check;  // Throws for a failure.

  std::vector<uint8_t> bytes_at(const void* from, uint64_t bytes) const;

  // Gives a call its workspace and a clear status record.
  template <typename Args>
  void prepare(const attn_plan* plan, attn_batch& batch, Args& args) const {
    check(attn_plan_workspace_size(plan, &args.workspace_bytes));
    args.workspace = place(nullptr, args.workspace_bytes);
    const uint64_t no_fault = 0;
    batch.status = args.status = static_cast<uint64_t*>(place(&no_fault, sizeof no_fault));
  }

  // Schedules, calls `run`, and returns the status record.
  template <typename Args, typename Run>
  uint64_t step(const attn_plan* plan, const attn_batch& batch, const Args& args,
                const Run& run) const {
    const auto check_launched = [&](attn_status status) {
      if (status != ATTN_ERROR_METADATA) check(status);
    };
    check_launched(attn_schedule(plan, &batch, args.workspace, args.workspace_bytes, stream));
    check_launched(run());
    uint64_t record = 0;
    fetch(&record, args.status, sizeof record);
    return record;
  }
};

}  // namespace attn::test
