#include "bindings/python/native/select.h"

#include "bindings/python/native/handles.h"

namespace attn::python {

attn_select_args read_select(Arguments& in, const attn_select_desc& plan, int32_t num_requests,
                             const Workspace& workspace, attn_page_table& table) {
  auto args = sized<attn_select_args>();
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.bytes();
  const int32_t tokens = args.num_tokens =
      in.read("q")
          .required()
          .typed({plan.q_dtype})
          .shaped({kAny, plan.q_heads, plan.dim})
          .store(args.q, args.q_bytes, args.q_token_stride, args.q_head_stride)
          .size(0);
  in.read("weights")
      .typed({ATTN_DTYPE_F32})
      .shaped({tokens, plan.q_heads})
      .store(args.weights, args.weights_bytes, args.weights_token_stride, args.weights_head_stride);
  const int32_t lists = plan.score_kind == ATTN_SCORE_BLOCK_MAX ? plan.q_heads : 1;
  const int32_t places = plan.expand_entries != 0 ? (plan.top_k + 1) * plan.ratio - 1 : plan.top_k;
  in.result("indices")
      .typed({ATTN_DTYPE_I32})
      .shaped({tokens, lists, places})
      .store(args.indices, args.indices_bytes, args.indices_token_stride, args.indices_head_stride);
  in.result("index_lens")
      .typed({ATTN_DTYPE_I32})
      .shaped({tokens, lists})
      .store(args.index_lens, args.index_lens_bytes, args.index_lens_token_stride,
             args.index_lens_head_stride);
  table = in.page_table(num_requests);
  args.page_table = &table;
  args.status = in.status();
  return args;
}

SelectPlan::SelectPlan(const Backend& backend, const attn_select_desc& desc)
    : Plan(backend.device_) {
  attn_plan* plan = nullptr;
  without_gil(attn_select_plan_create, backend.handle_.get(), &desc, &plan);
  handle_.reset(plan, attn_plan_destroy);
  check(attn_select_plan_describe(plan, &select_desc_));
}

}  // namespace attn::python
