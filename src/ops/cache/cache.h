// A view of one layer's paged K and V, and the calls that move tokens in and out of it.
#pragma once

#include "kernels/cache/cache.h"
#include "src/core/backend.h"
#include "src/core/buffers.h"

namespace attn {

class Cache {
 public:
  static void load_kernels(const Backend& backend);

  Cache(std::shared_ptr<const Backend> backend, const attn_cache_desc& desc);

  const Device& device() const { return backend_->device(); }
  const CacheView& view() const { return view_; }

  // Those of a plan that reads it: the device, the types and the sizes. Messages call it `name`.
  void require_shape(const Device& plan_device, const CacheView& plan,
                     const char* name = "cache") const;

  // Counts its memory among the buffers of a call.
  void add_to(Buffers& buffers, Access access) const;

  void write(const attn_write_args& args, void* stream) const;
  void gather(const attn_gather_args& args, void* stream) const;
  void copy(const attn_copy_args& args, void* stream) const;

 private:
  void view_plain(const attn_cache_desc& desc);
  void view_packed(attn_cache_desc desc);

  std::shared_ptr<const Backend> backend_;
  CacheView view_;
  std::array<Region, 2> regions_{};  // Of K, and of V unless it is part of K.
  bool writable_ = false;
};

}  // namespace attn
