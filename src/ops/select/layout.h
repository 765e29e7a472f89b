// Where the parts of an indexer's workspace lie.
#pragma once

#include "kernels/select/schedule.h"

namespace attn::select {

class Layout {
 public:
  Layout(const Problem& problem, const Tiling& tiling) {
    // Longer rounds would save few launches. The limit keeps a round's schedule quick.
    constexpr int64_t kRankBytes = 256 << 20;
    constexpr int64_t kMaxRoundTokens = 2048;
    const int32_t candidates = greater(problem.candidates_at(problem.max_kv_len - 1), 1);
    sizes_.tiling = tiling;
    sizes_.list_stride = round_up(round_up(candidates, tiling.candidates), kLineRanks);
    const int64_t token_bytes = int64_t{sizeof(Rank)} * problem.lists() * sizes_.list_stride;
    sizes_.round_tokens = static_cast<int32_t>(clamped<int64_t>(
        kRankBytes / token_bytes, 1, lesser<int64_t>(kMaxRoundTokens, problem.max_tokens)));

    const int64_t shares = int64_t{rounds_for(sizes_, problem.max_tokens)} * tiling.workers;
    shares_ = ranks_ + sizes_.round_tokens * token_bytes;
    tokens_ = shares_ + shares * sizeof(Share);
    groups_ = tokens_ + problem.max_tokens * sizeof(Token);
    end_ = groups_ + problem.max_tokens * sizeof(Group);
  }

  uint64_t bytes() const { return end_; }

  Workspace at(void* base) const {
    char* const start = static_cast<char*>(base);
    Workspace workspace = sizes_;
    workspace.header = static_cast<Header*>(base);
    workspace.ranks = reinterpret_cast<Rank*>(start + ranks_);
    workspace.shares = reinterpret_cast<Share*>(start + shares_);
    workspace.tokens = reinterpret_cast<Token*>(start + tokens_);
    workspace.groups = reinterpret_cast<Group*>(start + groups_);
    return workspace;
  }

 private:
  Workspace sizes_;
  uint64_t ranks_ = 128;  // After the header, on a line of its own.
  uint64_t shares_;
  uint64_t tokens_;
  uint64_t groups_;
  uint64_t end_;
};

}  // namespace attn::select
