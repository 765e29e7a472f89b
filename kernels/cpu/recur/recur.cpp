// A task is one key head of one request, so no two tasks share a channel of the convolution. It
// takes that head's value heads in turn, token by token, with the state in fp32 scratch memory.
#include "kernels/cpu/recur/recur.h"

#include "kernels/cpu/thread_pool.h"
#include "kernels/recur/convolution.h"
#include "kernels/recur/schedule.h"
#include "src/base/error.h"

#include <algorithm>
#include <new>

namespace attn::recur {
namespace {

constexpr int32_t kMaxDim = 512;
constexpr int32_t kRun = 16;  // Sums that are kept apart, so that loops become vector code.

// Rows of keys are padded with zeros to a multiple of kRun.
float dot(const float* a, const float* b, int32_t padded) {
  float sums[kRun] = {};
  for (int32_t i = 0; i < padded; i += kRun) {
    for (int32_t n = 0; n < kRun; ++n) sums[n] += a[i + n] * b[i + n];
  }
  for (int32_t width = kRun / 2; width > 0; width /= 2) {
    for (int32_t n = 0; n < width; ++n) sums[n] += sums[n + width];
  }
  return sums[0];
}

// One head of q, k or v on its way through the convolution.
class Head {
 public:
  Head(const RunParams& p, const Request& request, Input input, int32_t head)
      : p_(p),
        request_(request),
        start_(channels_of(p, request, input, head, 0)),
        dim_(input == Input::kV ? p.problem.dim_v : p.problem.dim_k) {
    for_each_convolution([&](auto& convolution, const Channels& channel) {
      convolution.start(p, request, channel);
    });
  }

  const float* values() const { return values_; }

  void advance(int32_t token, int32_t parent) {
    for (int32_t d = 0; d < dim_; ++d) {
      const Channels channel = channel_at(d);
      float value[1] = {load_float(channel.at(token), p_.problem.dtype)};
      if (p_.problem.convolves) {
        if (parent != token - 1) convolutions_[d].return_to(p_, request_, channel, parent);
        convolutions_[d].advance(value);
      }
      values_[d] = value[0];
    }
  }

  void normalise(float scale) {
    const float squares = dot(values_, values_, round_up(dim_, kRun));
    const float factor = scale * inverse_norm(p_.problem, squares);
    for (int32_t d = 0; d < dim_; ++d) values_[d] *= factor;
  }

  // Stores what the request keeps of the convolution after `token`.
  void store_after(int32_t token) {
    if (stores_apart(p_, request_)) {
      for_each_convolution([&](auto& convolution, const Channels& channel) {
        convolution.store(p_, p_.draft_state, draft_slot(p_, request_, token), channel);
      });
    } else if (token == request_.tokens - 1) {
      for_each_convolution([&](auto& convolution, const Channels& channel) {
        convolution.finish(p_, request_, channel);
      });
    }
  }

 private:
  Channels channel_at(int32_t d) const {
    return {start_.inputs + d * float_bytes(p_.problem.dtype), start_.token_stride,
            start_.first + d};
  }

  template <class Visitor>
  void for_each_convolution(const Visitor& visit) {
    if (!p_.problem.convolves) return;
    for (int32_t d = 0; d < dim_; ++d) visit(convolutions_[d], channel_at(d));
  }

  const RunParams& p_;
  const Request& request_;
  Channels start_;
  int32_t dim_;
  float values_[kMaxDim] = {};
  Convolution<1> convolutions_[kMaxDim];
};

// One value head of one request.
class Recurrence {
 public:
  Recurrence(const RunParams& p, const Request& request, int32_t head)
      : p_(p),
        problem_(p.problem),
        request_(request),
        head_(head),
        padded_(round_up(problem_.dim_k, kRun)),
        rate_(rough_exp(load_float(p.a_log.at(head), p.a_log.dtype))),
        q_(p, request, Input::kQ, problem_.group.quotient(head)),
        k_(p, request, Input::kK, problem_.group.quotient(head)),
        v_(p, request, Input::kV, head) {}

  void run() {
    std::fill_n(state_, problem_.dim_v * padded_, 0.0F);
    if (!request_.is_new) load_state(p_.state.recurrent.at(request_.slot, head_));
    const bool is_last_reader = problem_.group.remainder(head_ + 1) == 0;
    for (int32_t token = 0; token < request_.tokens; ++token) {
      const int32_t parent = parent_of(p_, request_, token);
      if (parent != token - 1) load_state(destination_of(p_, request_, parent, head_));
      for (Head* input : {&q_, &k_, &v_}) input->advance(token, parent);
      q_.normalise(problem_.scale);
      k_.normalise(1);
      update(request_.begin + token);

      if (char* to = destination_of(p_, request_, token, head_)) store_state(to);
      v_.store_after(token);
      if (!is_last_reader) continue;
      q_.store_after(token);
      k_.store_after(token);
    }
  }

 private:
  void find_decays(int32_t row) {
    const int32_t gates = problem_.channel_gates ? problem_.dim_k : 1;
    for (int32_t d = 0; d < gates; ++d) {
      const float a = load_value(p_.a.at(row, head_), problem_.dtype, d);
      const float bias = load_float(p_.dt_bias.at(head_ * gates + d), p_.dt_bias.dtype);
      decays_[d] = decay_of(problem_, rate_, a + bias);
    }
    std::fill(decays_ + gates, decays_ + problem_.dim_k, decays_[0]);
  }

  void update(int32_t row) {
    find_decays(row);
    const float beta = sigmoid(load_float(p_.b.at(row, head_), problem_.dtype));
    const float* k = k_.values();
    const int32_t dim_k = problem_.dim_k;
    for (int32_t value = 0; value < problem_.dim_v; ++value) {
      float* keys = state_ + value * padded_;
      for (int32_t d = 0; d < dim_k; ++d) keys[d] *= decays_[d];
      const float change = beta * (v_.values()[value] - dot(keys, k, padded_));
      for (int32_t d = 0; d < dim_k; ++d) keys[d] += change * k[d];
      store_value(p_.out.at(row, head_), problem_.dtype, value, dot(keys, q_.values(), padded_));
    }
  }

  void load_state(const char* from) {
    for_each_element([&](float& element, int32_t index, auto dtype) {
      element = load_value(from, dtype, index);
    });
  }

  void store_state(char* to) {
    for_each_element(
        [&](float element, int32_t index, auto dtype) { store_value(to, dtype, index, element); });
  }

  // The type is a constant in each loop, which can then become vector code.
  template <class Visitor>
  void for_each_element(const Visitor& visit) {
    const auto loop = [&, dim_k = problem_.dim_k](auto dtype) {
      for (int32_t value = 0; value < problem_.dim_v; ++value) {
        float* keys = state_ + value * padded_;
        for (int32_t d = 0; d < dim_k; ++d) visit(keys[d], value * dim_k + d, dtype);
      }
    };
    const attn_dtype dtype = problem_.state_dtype;
    if (dtype == ATTN_DTYPE_F32) loop(std::integral_constant<attn_dtype, ATTN_DTYPE_F32>());
    if (dtype == ATTN_DTYPE_BF16) loop(std::integral_constant<attn_dtype, ATTN_DTYPE_BF16>());
    if (dtype == ATTN_DTYPE_F16) loop(std::integral_constant<attn_dtype, ATTN_DTYPE_F16>());
  }

  const RunParams& p_;
  const Problem& problem_;
  const Request& request_;
  int32_t head_;
  int32_t padded_;
  float rate_;
  Head q_, k_, v_;
  float decays_[kMaxDim];
  alignas(64) float state_[kMaxDim * kMaxDim];  // [dim_v, padded_]
};
static_assert(sizeof(Recurrence) <= ThreadPool::kScratchBytes);

void clear_output(const RunParams& p, Range rows, int32_t head) {
  const size_t bytes = p.problem.dim_v * static_cast<size_t>(float_bytes(p.problem.dtype));
  for (int32_t row = rows.begin; row < rows.end; ++row) std::fill_n(p.out.at(row, head), bytes, 0);
}

void run_on_host(const RunParams& p, ThreadPool& pool) {
  const Problem& problem = p.problem;
  const Header header = *p.workspace.header;
  report_header_fault(p, header);
  const int64_t tasks = int64_t{served_requests(p, header)} * problem.k_heads;
  pool.for_each(tasks, [&](int64_t task, void* scratch) {
    const auto r = static_cast<int32_t>(task / problem.k_heads);
    const auto first = static_cast<int32_t>(task % problem.k_heads) * problem.group.value;
    const Request request = read_request(p, r, p.workspace.entries[r]);
    for (int32_t head = first; head < first + problem.group.value; ++head) {
      if (request.slot == kNoSlot) {
        clear_output(p, {request.begin, request.begin + request.tokens}, head);
      } else {
        (new (scratch) Recurrence(p, request, head))->run();
      }
    }
  });
  for (int32_t head = 0; head < problem.v_heads; ++head)
    clear_output(p, padding_rows(p, header), head);
}

void supports(const Problem& problem, Reasons& reasons) {
  if (problem.dim_k <= kMaxDim && problem.dim_v <= kMaxDim) return;
  reasons.push_back(text("dim_k is ", problem.dim_k, " and dim_v is ", problem.dim_v,
                         ", but each must be at most ", kMaxDim));
}

}  // namespace

constinit const RecurKernel kCpuKernel{
    {"cpu_recur", ATTN_PHASE_DECODE, ATTN_DEVICE_CPU, 0, [](const Device&, Reasons&) {}},
    supports,
    [](const Device&) { return true; },
    {.on_host = run_on_host}};

void schedule_on_host(const ScheduleParams& params, ThreadPool& /*pool*/) {
  int32_t requests = 0;
  for (int32_t r = 0; r < params.num_requests; ++r) {
    if (schedule_request(params, r)) requests = r + 1;
  }
  write_header(params, requests);
}

}  // namespace attn::recur
