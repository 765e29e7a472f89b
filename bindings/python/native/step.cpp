#include "bindings/python/native/handles.h"
#include "bindings/python/native/recur.h"
#include "bindings/python/native/select.h"
#include "bindings/python/native/workspace.h"
#include "src/base/run_arrays.h"

namespace attn::python {
namespace {

attn_batch read_batch(Arguments& in, const attn_plan_desc& plan) {
  auto batch = sized<attn_batch>();
  Tensor rows = in.read("q_offsets").required().indices().shaped({kAny});
  batch.q_offsets_dtype = rows.store(batch.q_offsets, batch.q_offsets_bytes).dtype();
  const int64_t requests = batch.num_requests = rows.ranges();
  batch.kv_lens_dtype = in.read("kv_lens")
                            .indices()
                            .shaped({requests})
                            .store(batch.kv_lens, batch.kv_lens_bytes)
                            .dtype();
  batch.kv_offsets_dtype = in.read("kv_offsets")
                               .indices()
                               .shaped({requests + 1})
                               .store(batch.kv_offsets, batch.kv_offsets_bytes)
                               .dtype();

  const auto int32s = [&](const char* name, std::initializer_list<int64_t> shape) {
    return in.read(name).typed({ATTN_DTYPE_I32}).shaped(shape);
  };
  batch.num_prefixes =
      int32s("prefix_lens", {kAny}).store(batch.prefix_lens, batch.prefix_lens_bytes).size(0);
  int32s("prefix_offsets", {batch.num_prefixes + 1LL})
      .store(batch.prefix_offsets, batch.prefix_offsets_bytes);

  // With no max_tree_len, the library has the better message.
  const int64_t tree_len = plan.max_tree_len > 0 ? plan.max_tree_len : kAny;
  in.read("tree_mask")
      .words(32)
      .shaped({kAny, tree_len == kAny ? kAny : (tree_len + 31) / 32})
      .store(batch.tree_mask, batch.tree_mask_bytes);
  int32s("tree_lens", {requests}).store(batch.tree_lens, batch.tree_lens_bytes);
  int32s("tree_positions", {requests, tree_len})
      .store(batch.tree_positions, batch.tree_positions_bytes);
  int32s("span_offsets", {requests + 1}).store(batch.span_offsets, batch.span_offsets_bytes);
  int32s("spans", {kAny, 2}).store(batch.spans, batch.spans_bytes);

  batch.status = in.status();
  return batch;
}

Tensor read_array(Arguments& in, const RunArray& array, int32_t tokens) {
  Tensor tensor = in.read(array.name).typed({array.dtype});
  if (!array.per_token) return tensor.shaped({array.heads});
  if (array.width == RunArray::kScalar) return tensor.shaped({tokens, array.heads});
  // Where the plan does not take it, the library has the better message.
  return tensor.shaped({tokens, array.heads, array.is_taken ? array.width : kAny});
}

// The result may point at `tables`.
attn_run_args read_run(Arguments& in, const attn_plan_desc& plan, int32_t num_requests,
                       const Workspace& workspace, const attn_cache* extra_cache,
                       attn_page_table (&tables)[2]) {
  auto args = sized<attn_run_args>();
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.bytes();

  Tensor queries = in.read("q").required().typed({plan.q_dtype});
  Tensor query_tails = in.read("q_rope").typed({plan.q_dtype});
  Tensor keys = in.read("k").typed({plan.kv_dtype});
  Tensor key_tails = in.read("k_rope").typed({plan.kv_dtype});
  const int32_t tokens = args.num_tokens = queries.size(0);
  args.kv_tokens = keys.size(0);
  args.rope_dim = query_tails ? query_tails.size(2) : key_tails.size(2);
  query_tails.shaped({tokens, plan.q_heads, args.rope_dim})
      .store(args.q_rope, args.q_rope_bytes, args.q_rope_token_stride, args.q_rope_head_stride);
  queries.shaped({kAny, plan.q_heads, plan.dim_qk - query_tails.size(2)})
      .store(args.q, args.q_bytes, args.q_token_stride, args.q_head_stride);
  key_tails.shaped({args.kv_tokens, plan.kv_heads, args.rope_dim})
      .store(args.k_rope, args.k_rope_bytes, args.k_rope_token_stride, args.k_rope_head_stride);
  keys.shaped({kAny, plan.kv_heads, plan.dim_qk - key_tails.size(2)})
      .store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  Tensor values = in.read("v").typed({plan.kv_dtype});
  if (!values.shaped({args.kv_tokens, plan.kv_heads, plan.dim_v}).is_prefix_of(keys)) {
    values.store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);
  }

  in.result("out")
      .typed({plan.out_dtype})
      .shaped({tokens, plan.q_heads, plan.dim_v})
      .store(args.out, args.out_bytes, args.out_token_stride, args.out_head_stride);
  in.result("lse")
      .typed({ATTN_DTYPE_F32})
      .shaped({tokens, plan.q_heads})
      .store(args.lse, args.lse_bytes, args.lse_token_stride, args.lse_head_stride);
  args.keep_padding = in.flag("keep_padding");

  in.read("q_scale").scales(plan.q_heads).store(args.q_scale, args.q_scale_bytes);
  in.read("k_scale").scales(plan.kv_heads).store(args.k_scale, args.k_scale_bytes);
  in.read("v_scale").scales(plan.kv_heads).store(args.v_scale, args.v_scale_bytes);
  in.read("out_scale").scales(plan.q_heads).store(args.out_scale, args.out_scale_bytes);
  args.sinks_dtype = in.read("sinks")
                         .typed({ATTN_DTYPE_F32, ATTN_DTYPE_BF16})
                         .shaped({plan.q_heads})
                         .store(args.sinks, args.sinks_bytes)
                         .dtype();
  for_each_run_array(plan, [&](const RunArray& array, auto /*member*/, auto fields) {
    Tensor tensor = read_array(in, array, tokens);
    std::apply([&](auto&... field) { tensor.store(field...); }, fields(args));
  });
  const auto table = [&](const Arguments::TableNames& names, attn_page_table& to) {
    return in.has(names) ? &(to = in.page_table(num_requests, names)) : nullptr;
  };
  args.page_table = table(Arguments::kPageTable, tables[0]);
  args.extra_page_table = table(Arguments::kExtraPageTable, tables[1]);
  args.extra_cache = extra_cache;
  args.status = in.status();
  return args;
}

// `path` is bytes, or null if no capture is wanted.
attn_capture_desc read_capture(Arguments& in, const Ref& path) {
  auto file = sized<attn_capture_desc>();
  file.tensors = in.flag("capture_tensors", true);
  file.path = path ? PyBytes_AsString(path.get()) : nullptr;
  return file;
}

// A run that meets bad metadata is captured too, and still fails.
template <auto kRun, auto kCapture, class Args>
attn_status run_and_capture(const attn_plan* plan, const attn_cache* cache, const attn_batch* batch,
                            const Args* args, const attn_capture_desc* file, void* stream) {
  const attn_status ran = kRun(plan, cache, args, stream);
  if (file->path == nullptr || (ran != ATTN_OK && ran != ATTN_ERROR_METADATA)) return ran;
  const attn_status captured = kCapture(plan, cache, batch, args, file, stream);
  return captured != ATTN_OK ? captured : ran;
}

attn_status recur_or_capture(const attn_plan* plan, const attn_state* state,
                             const attn_batch* batch, const attn_recur_args* args,
                             const attn_capture_desc* file, void* stream) {
  if (file->path == nullptr) return attn_recur(plan, state, args, stream);
  return attn_recur_and_capture(plan, state, batch, args, file, stream);
}

}  // namespace

// A step's arguments, at the addresses that they had when they were read.
struct Step::Batch {
  Batch(const Plan& plan, Arguments& in)
      : fields(read_batch(in, plan.desc_)),
        workspace(in.read("workspace").required().writable(), plan.workspace_size()),
        sources(in.take_sources()) {}

  // Waits for the workspace, and schedules in it unless it holds this batch already.
  Workspace::Turn occupy(const Plan& plan, void* stream) {
    Workspace::Turn turn = workspace.take_turn();
    if (!workspace.scheduled) {
      without_gil(attn_schedule, plan.handle_.get(), &fields, workspace.data(), workspace.bytes(),
                  stream);
      workspace.scheduled = true;
    }
    return turn;
  }

  // A framework reuses freed memory at once, unless it is told of other streams that work on it.
  void lend_to(Arguments& in) {
    streams.push_back(in.stream());
    for (const Source& source : sources) {
      loans.push_back(call_hook("lend", "OOk", source.object(), in.take("stream"),
                                reinterpret_cast<uintptr_t>(in.stream())));
    }
  }

  attn_batch fields;
  Workspace workspace;
  std::vector<Source> sources;
  std::vector<void*> streams;  // Those that may use the sources.
  std::vector<Ref> loans;      // They end before the sources are released.
};

Step::Step(const Plan& plan, PyObject* keywords) : plan_(plan), keywords_(Py_NewRef(keywords)) {
  Arguments in(plan.device_, keywords, "q_offsets");
  batch_ = std::make_shared<Batch>(plan, in);
  in.require_all_taken();
  if (!in.has("stream")) {
    batch_->streams.push_back(in.stream());
  } else if (plan.device_.device_type != kDLCPU) {
    batch_->lend_to(in);
  }
  batch_->occupy(plan, in.stream());
}

std::shared_ptr<Step::Batch> Step::batch(Place place) {
  const auto last = batch_;
  if (any_moved(last->sources, place)) {
    Arguments in(plan_.device_, keywords_.get(), "q_offsets");
    batch_ = std::make_shared<Batch>(plan_, in);
  }
  return batch_;
}

void Step::release_tensors() {
  batch_->sources.clear();
  keywords_.reset();
}

// Taking turns on the host orders the runs of one stream only.
void Step::require_ordered(void* stream) {
  constexpr uintptr_t kPerThreadStream = 2;  // In CUDA and in HIP.
  const bool same_stream =
      stream == last_stream_ && reinterpret_cast<uintptr_t>(stream) != kPerThreadStream;
  const std::thread::id thread = std::this_thread::get_id();
  if (last_thread_ != std::thread::id() && last_thread_ != thread && !same_stream) {
    refuse(
        "another thread runs this step on another stream, but its workspace serves one stream at a "
        "time: schedule a step for each");
  }
  last_thread_ = thread;
  last_stream_ = stream;
}

void Step::enter_stream(Batch& scheduled, Arguments& in) {
  if (plan_.device_.device_type == kDLCPU) return;
  require_ordered(in.stream());
  if (std::ranges::count(scheduled.streams, in.stream()) == 0) scheduled.lend_to(in);
}

void Step::run(Cache* cache, Cache* extra_cache, PyObject* keywords) {
  Arguments in(plan_.device_, keywords, "q");
  const auto scheduled = batch(in.place());
  const auto pages = cache != nullptr ? cache->view_to_read(in) : nullptr;
  const auto extra = extra_cache != nullptr ? extra_cache->view_to_read(in) : nullptr;
  attn_page_table tables[2];
  const attn_run_args args =
      read_run(in, plan_.desc_, scheduled->fields.num_requests, scheduled->workspace,
               extra ? extra->handle.get() : nullptr, tables);
  const Ref path = in.path("capture");
  const attn_capture_desc file = read_capture(in, path);
  in.require_all_taken();

  enter_stream(*scheduled, in);
  const Workspace::Turn turn = scheduled->occupy(plan_, in.stream());
  in.call(run_and_capture<attn_run, attn_capture, attn_run_args>, plan_.handle_.get(),
          pages ? pages->handle.get() : nullptr, &scheduled->fields, &args, &file);
}

void Step::recur(const RecurPlan& plan, State& state, State* draft_state, PyObject* keywords) {
  Arguments in(plan_.device_, keywords, "q");
  const auto scheduled = batch(in.place());
  const auto slots = state.view(in.place());
  const auto drafts = draft_state != nullptr ? draft_state->view(in.place()) : nullptr;
  const attn_recur_args args =
      read_recur(in, plan.recur_desc_, scheduled->fields.num_requests, scheduled->workspace,
                 drafts ? drafts->handle.get() : nullptr);
  const Ref path = in.path("capture");
  const attn_capture_desc file = read_capture(in, path);
  in.require_all_taken();

  enter_stream(*scheduled, in);
  const Workspace::Turn turn = scheduled->occupy(plan_, in.stream());
  in.call(recur_or_capture, plan_.handle_.get(), slots->handle.get(), &scheduled->fields, &args,
          &file);
}

void Step::select(const SelectPlan& plan, Cache& cache, PyObject* keywords) {
  Arguments in(plan_.device_, keywords, "q");
  const auto scheduled = batch(in.place());
  const auto pages = cache.view_to_read(in);
  attn_page_table table{};
  const attn_select_args args = read_select(in, plan.select_desc_, scheduled->fields.num_requests,
                                            scheduled->workspace, table);
  const Ref path = in.path("capture");
  const attn_capture_desc file = read_capture(in, path);
  in.require_all_taken();

  enter_stream(*scheduled, in);
  const Workspace::Turn turn = scheduled->occupy(plan_, in.stream());
  in.call(run_and_capture<attn_select, attn_select_capture, attn_select_args>, plan_.handle_.get(),
          pages->handle.get(), &scheduled->fields, &args, &file);
}

}  // namespace attn::python
