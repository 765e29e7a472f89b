#include "src/verify/select/reference.h"

#include <algorithm>
#include <cmath>
#include <mutex>

namespace attn::test {
namespace {

// A kernel's score may lie anywhere in this range.
struct Score {
  double low = 0;
  double high = 0;
};

class ListJudge {
 public:
  ListJudge(const ListedCall& call, int32_t request, int32_t token, int32_t position)
      : call_(call),
        desc_(call.desc),
        request_(request),
        token_(token),
        position_(std::max(position, -1)),
        queries_(desc_.q_heads, std::vector<double>(desc_.dim)) {
    for (int32_t head = 0; head < desc_.q_heads; ++head) {
      call.query(token, head, queries_[head].data());
      if (!by_blocks()) weights_.push_back(call.weight(token, head));
    }
  }

  // Empty if the list is right.
  std::string fault(int32_t list) const {
    const int32_t span = desc_.expand_entries != 0 ? desc_.ratio : 1;
    const int32_t count =
        by_blocks() ? divide_up(position_ + 1, desc_.block_size) : (position_ + 1) / desc_.ratio;
    const auto listed = [&](int32_t place) {
      return entry_of(static_cast<int32_t>(call_.listed(token_, list, place)));
    };
    std::vector<int32_t> wanted;
    std::vector<bool> kept(count);
    for (int32_t i = 0; i < std::min(count, desc_.top_k); ++i) {
      const int32_t candidate = listed(i * span) / span;
      if (candidate < (i > 0 ? wanted.back() / span + 1 : 0) || candidate >= count)
        return std::format("place {} holds {}, of {} candidates", i * span, listed(i * span),
                           count);
      kept[candidate] = true;
      for (int32_t n = 0; n < span; ++n) wanted.push_back(candidate * span + n);
    }
    for (int32_t open = count * span; span > 1 && open <= position_; ++open) wanted.push_back(open);
    if (call_.length && call_.length(token_, list) != static_cast<double>(wanted.size())) {
      return std::format("its length is {}, not {}", call_.length(token_, list), wanted.size());
    }
    wanted.resize(call_.places, -1);
    for (int32_t i = 0; i < std::ssize(wanted); ++i) {
      if (listed(i) != wanted[i])
        return std::format("place {} holds {}, not {}", i, listed(i), wanted[i]);
    }
    return count > desc_.top_k ? misranked(kept, list) : "";
  }

 private:
  bool by_blocks() const { return desc_.score_kind == ATTN_SCORE_BLOCK_MAX; }

  // What a list of positions would hold. A slot of another request gives an entry past its own.
  int32_t entry_of(int32_t listed) const {
    if (desc_.indices_are_slots == 0 || listed < 0 || request_ < 0) return listed;
    const std::vector<int32_t>& pages = (*call_.pages)[request_];
    const auto column = std::ranges::find(pages, listed / desc_.page_size) - pages.begin();
    return static_cast<int32_t>(column) * desc_.page_size + listed % desc_.page_size;
  }

  std::string misranked(const std::vector<bool>& kept, int32_t list) const {
    const auto count = static_cast<int32_t>(kept.size());
    double worst_kept = INFINITY;
    double best_dropped = -INFINITY;
    for (int32_t c = 0; c < count; ++c) {
      const bool forced = c < desc_.first_blocks || c >= count - desc_.last_blocks;
      Score score = by_blocks() ? block_score(c, list) : entry_score(c);
      if (forced || std::isnan(score.low)) score = {INFINITY, INFINITY};
      if (kept[c]) worst_kept = std::min(worst_kept, score.high);
      if (!kept[c]) best_dropped = std::max(best_dropped, score.low);
    }
    if (worst_kept >= best_dropped) return "";
    return std::format("it keeps a score of {:g}, and drops one of {:g}", worst_kept, best_dropped);
  }

  // Tensor cores keep about 14 bits of a sum of FP8 products.
  Score product(const std::vector<double>& key, int32_t head) const {
    const bool rough = call_.on_cuda && desc_.q_dtype == ATTN_DTYPE_E4M3;
    double sum = 0;
    double size = 0;
    for (int32_t d = 0; d < desc_.dim; ++d) {
      sum += queries_[head][d] * key[d];
      size += std::abs(queries_[head][d] * key[d]);
    }
    const double error = std::ldexp(size, rough ? -13 : -19);
    return {sum - error, sum + error};
  }

  std::vector<double> key_at(int32_t index) const {
    std::vector<double> key(desc_.dim);
    call_.key(request_, index, key.data());
    return key;
  }

  Score entry_score(int32_t entry) const {
    const std::vector<double> key = key_at(entry);
    Score sum;
    for (int32_t head = 0; head < desc_.q_heads; ++head) {
      const Score x = product(key, head);
      const double weight = weights_[head];
      sum.low += weight * std::max(weight > 0 ? x.low : x.high, 0.0);
      sum.high += weight * std::max(weight > 0 ? x.high : x.low, 0.0);
    }
    return sum;
  }

  Score block_score(int32_t block, int32_t head) const {
    Score best{-INFINITY, -INFINITY};
    const int32_t end = std::min((block + 1) * desc_.block_size, position_ + 1);
    for (int32_t j = block * desc_.block_size; j < end; ++j) {
      const Score x = product(key_at(j), head);
      if (std::isnan(x.low)) return x;
      best = {std::max(best.low, x.low), std::max(best.high, x.high)};
    }
    return best;
  }

  const ListedCall& call_;
  const attn_select_desc& desc_;
  int32_t request_;
  int32_t token_;
  int32_t position_;
  std::vector<std::vector<double>> queries_;
  std::vector<double> weights_;
};

}  // namespace

std::string wrong_lists(const ListedCall& call, const std::vector<ListedToken>& tokens) {
  constexpr size_t kEnoughText = 500;
  std::mutex mutex;
  std::string faults;
  parallel_for(std::ssize(tokens), [&](int64_t i) {
    const auto [row, request, position] = tokens[i];
    const ListJudge judge(call, request, row, position);
    for (int32_t list = 0; list < call.lists; ++list) {
      const std::string fault = judge.fault(list);
      const std::scoped_lock lock(mutex);
      if (fault.empty() || faults.size() > kEnoughText) continue;
      faults +=
          std::format("request {}, position {}, list {}: ", request, position, list) + fault + "\n";
    }
  });
  return faults;
}

}  // namespace attn::test
