#include "bindings/python/native/handles.h"

namespace attn::python {

Backend::Backend(const attn_backend_desc& desc) {
  attn_backend* backend = nullptr;
  without_gil(attn_backend_create, &desc, &backend);
  handle_.reset(backend, attn_backend_destroy);
  const attn_device_info found = info();
  device_.device_id = found.device_index;
  if (found.device_type == ATTN_DEVICE_CUDA) device_.device_type = kDLCUDA;
  if (found.device_type == ATTN_DEVICE_HIP) device_.device_type = kDLROCM;
}

attn_device_info Backend::info() const {
  auto found = sized<attn_device_info>();
  check(attn_backend_info(handle_.get(), &found));
  return found;
}

attn_kernel_info Backend::explain(const attn_plan_desc* desc, int32_t index) const {
  auto found = sized<attn_kernel_info>();
  check(attn_kernel_explain(handle_.get(), desc, index, &found));
  return found;
}

attn_kernel_info Backend::explain_recur(const attn_recur_desc* desc, int32_t index) const {
  auto found = sized<attn_kernel_info>();
  check(attn_recur_kernel_explain(handle_.get(), desc, index, &found));
  return found;
}

attn_kernel_info Backend::explain_select(const attn_select_desc* desc, int32_t index) const {
  auto found = sized<attn_kernel_info>();
  check(attn_select_kernel_explain(handle_.get(), desc, index, &found));
  return found;
}

void Backend::merge(PyObject* keywords) const {
  Arguments in(device_, keywords, "out");
  auto args = sized<attn_merge_args>();
  Tensor merged = in.result("out").required().floats().shaped({kAny, kAny, kAny});
  merged.store(args.out, args.out_bytes, args.out_token_stride, args.out_head_stride);
  args.out_dtype = merged.dtype();
  args.num_tokens = merged.size(0);
  args.heads = merged.size(1);
  args.dim = merged.size(2);
  in.result("lse")
      .typed({ATTN_DTYPE_F32})
      .shaped({args.num_tokens, args.heads})
      .store(args.lse, args.lse_bytes, args.lse_token_stride, args.lse_head_stride);
  in.read("out_scale").scales(args.heads).store(args.out_scale, args.out_scale_bytes);
  args.sinks_dtype = in.read("sinks")
                         .typed({ATTN_DTYPE_F32, ATTN_DTYPE_BF16})
                         .shaped({args.heads})
                         .store(args.sinks, args.sinks_bytes)
                         .dtype();

  PyObject* outs = in.take("outs");
  PyObject* lses = in.take("lses");
  std::vector<attn_partial> partials;
  for (Py_ssize_t i = 0; i < PyTuple_Size(outs); i++) {
    auto partial = sized<attn_partial>();
    partial.dtype = in.read("an item of outs", PyTuple_GetItem(outs, i))
                        .floats()
                        .shaped({args.num_tokens, args.heads, args.dim})
                        .store(partial.out, partial.out_bytes, partial.out_token_stride,
                               partial.out_head_stride)
                        .dtype();
    in.read("an item of lses", PyTuple_GetItem(lses, i))
        .typed({ATTN_DTYPE_F32})
        .shaped({args.num_tokens, args.heads})
        .store(partial.lse, partial.lse_bytes, partial.lse_token_stride, partial.lse_head_stride);
    partials.push_back(partial);
  }
  args.partials = partials.data();
  args.num_partials = static_cast<int32_t>(partials.size());
  in.call(attn_merge, handle_.get(), &args);
}

Plan::Plan(const Backend& backend, const attn_plan_desc& desc) : device_(backend.device_) {
  attn_plan* plan = nullptr;
  without_gil(attn_plan_create, backend.handle_.get(), &desc, &plan);
  handle_.reset(plan, attn_plan_destroy);
  check(attn_plan_describe(plan, &desc_));
}

uint64_t Plan::workspace_size() const {
  uint64_t bytes = 0;
  check(attn_plan_workspace_size(handle_.get(), &bytes));
  return bytes;
}

}  // namespace attn::python
