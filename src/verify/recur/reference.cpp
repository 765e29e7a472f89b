#include "src/verify/recur/reference.h"

#include <cmath>

namespace attn::test {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return x > 40 ? x : std::log1p(std::exp(x)); }

double dot(const double* a, const double* b, int32_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int32_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

std::vector<double> convolve(const std::vector<double>& weights, const std::vector<double>& inputs,
                             std::vector<double>& history) {
  const size_t channels = inputs.size();
  history.insert(history.end(), inputs.begin(), inputs.end());
  std::vector<double> outputs(channels);
  for (size_t c = 0; c < channels; ++c) {
    double sum = 0;
    for (size_t i = 0; i <= kHistoryRows; ++i) {
      sum += weights[c * (kHistoryRows + 1) + i] * history[i * channels + c];
    }
    outputs[c] = sum * sigmoid(sum);
  }
  history.erase(history.begin(), history.begin() + std::ssize(inputs));
  return outputs;
}

// Of each key channel of a head.
std::vector<double> decays_of(const attn_recur_desc& plan, const RecurWeights& weights,
                              const RecurToken& token, int32_t head) {
  const int32_t gates = plan.channel_gates != 0 ? plan.dim_k : 1;
  const double rate = std::exp(weights.a_log[head]);
  std::vector<double> decays;
  for (int32_t i = head * gates; i < (head + 1) * gates; ++i) {
    const double x = token.a[i] + weights.dt_bias[i];
    decays.push_back(
        std::exp(plan.gate_bound > 0 ? -plan.gate_bound * sigmoid(rate * x) : -rate * softplus(x)));
  }
  decays.resize(plan.dim_k, decays.front());
  return decays;
}

}  // namespace

RecurOutput recur_reference(const attn_recur_desc& plan, const RecurWeights& weights,
                            const RecurToken& token, Memory& memory) {
  const int32_t dim_k = plan.dim_k;
  const double scale = plan.scale > 0 ? plan.scale : 1 / std::sqrt(dim_k);
  const double eps = plan.norm_eps > 0 ? plan.norm_eps : 1e-6;
  std::vector<double> x =
      plan.conv_width > 0 ? convolve(weights.conv, token.qkv, memory.history) : token.qkv;
  for (int32_t head = 0; head < 2 * plan.k_heads; ++head) {
    double* values = &x[head * dim_k];
    const double norm = std::sqrt(dot(values, values, dim_k) + eps);
    for (int32_t d = 0; d < dim_k; ++d) values[d] /= norm;
  }

  RecurOutput out;
  double squares = 0;
  for (int32_t head = 0; head < plan.v_heads; ++head) {
    const int32_t k_head = head / (plan.v_heads / plan.k_heads);
    const double* q = &x[k_head * dim_k];
    const double* k = &x[(plan.k_heads + k_head) * dim_k];
    const double* v = &x[2 * plan.k_heads * dim_k + head * plan.dim_v];
    const std::vector<double> decays = decays_of(plan, weights, token, head);
    const double beta = sigmoid(token.b[head]);
    for (int32_t i = 0; i < plan.dim_v; ++i) {
      double* row = &memory.recurrent[(int64_t{head} * plan.dim_v + i) * dim_k];
      for (int32_t d = 0; d < dim_k; ++d) row[d] *= decays[d];
      const double u = beta * (v[i] - dot(row, k, dim_k));
      for (int32_t d = 0; d < dim_k; ++d) row[d] += u * k[d];
      out.values.push_back(scale * dot(row, q, dim_k));
      const double row_squares = dot(row, row, dim_k);
      if (!std::isnan(row_squares)) squares += row_squares;
    }
  }
  out.usual_norm = scale * std::sqrt(squares / dim_k);
  return out;
}

}  // namespace attn::test
