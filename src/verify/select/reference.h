// Judges an indexer's lists by scores in float64.
#pragma once

#include "src/verify/util.h"

namespace attn::test {

// A call's inputs and results, wherever they lie.
struct ListedCall {
  attn_select_desc desc;  // With no default left.
  bool on_cuda;
  int32_t lists;
  int32_t places;
  const std::vector<std::vector<int32_t>>* pages;  // Of each request.
  std::function<void(int32_t token, int32_t head, double* row)> query;
  std::function<double(int32_t token, int32_t head)> weight;
  std::function<void(int32_t request, int32_t index, double* row)> key;
  std::function<double(int32_t token, int32_t list, int32_t place)> listed;
  std::function<double(int32_t token, int32_t list)> length;  // Optional.
};

// A row of Q. One of padding has request and position -1.
struct ListedToken {
  int32_t row;
  int32_t request;
  int32_t position;
};

// A line for each of the first few lists that differ from float64's, beyond swaps within rounding.
std::string wrong_lists(const ListedCall& call, const std::vector<ListedToken>& tokens);

}  // namespace attn::test
