// A view of one layer's paged K and V, and the calls that move tokens in and out of it.
#pragma once

#include "src/core/backend.h"

namespace attn {

class Cache {
 public:
  Cache(std::shared_ptr<const Backend> backend, const attn_cache_desc& desc);

  const Device& device() const { return backend_->device(); }
  const CacheView& view() const { return view_; }

  void write(const attn_write_args& args, void* stream) const;
  void gather(const attn_gather_args& args, void* stream) const;
  void copy(const attn_copy_args& args, void* stream) const;

 private:
  void require_writable() const;

  std::shared_ptr<const Backend> backend_;
  CacheView view_;
  bool writable_ = false;
};

}  // namespace attn
