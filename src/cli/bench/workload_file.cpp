// Reads and validates a workloads file.
#include <algorithm>
#include <cmath>

#include "src/base/plan_fields.h"
#include "src/cli/bench/row_reader.h"

namespace attn::cli {
namespace {

using test::KvLayout;
using test::Request;

constexpr int32_t kMaxTreeLen = 1024;
constexpr int32_t kMlaHeadSize = 192;  // Before absorption; it sets the softmax scale.

// Fields of a plan that a row sets through other keys.
constexpr auto kIndirectFields = std::to_array<std::string_view>(
    {"page_size", "max_requests", "max_tokens", "max_query_len", "max_kv_len", "scale",
     "max_tree_len", "spans", "top_k", "shared_prefixes", "v_in_k"});

void read_plan(RowReader& row, attn_plan_desc& plan) {
  plan.q_heads = row.count("q_heads", 1, 1);
  plan.kv_heads = row.count("kv_heads", plan.q_heads, 1);
  plan.dim_qk = row.count("dim_qk", 1, 1);
  plan.dim_v = row.count("dim_v", plan.dim_qk, 1);
  plan.page_size = row.count("page");
  plan.q_dtype = row.dtype("q_dtype", ATTN_DTYPE_BF16);
  plan.row_format = row.count("row_format");
  const bool packed = plan.row_format != ATTN_ROW_PLAIN;
  plan.kv_dtype = row.dtype("kv_dtype", packed ? ATTN_DTYPE_E4M3 : plan.q_dtype);
  plan.out_dtype = row.dtype("out_dtype", is_fp8(plan.q_dtype) ? ATTN_DTYPE_BF16 : plan.q_dtype);
  plan.causal = row.flag("causal", true);
  plan.top_k = row.count("topk_blocks");
  for (const PlanField& field : kPlanFields) {
    if (row.knows(field.name) || std::ranges::count(kIndirectFields, field.name) > 0) continue;
    if (field.kind == PlanField::kSwitch) {
      field.set(plan, row.flag(field.name) ? 1 : 0);
    } else if (field.kind == PlanField::kDtype) {
      field.set(plan, row.dtype(field.name, ATTN_DTYPE_DEFAULT));
    } else if (field.kind != PlanField::kFactor) {
      field.set(plan, row.count(field.name));
    } else if (const auto factor = row.find(field.name)) {
      field.set(plan, static_cast<float>(factor->amount()));
    }
  }
}

void read_layout(RowReader& row, test::Case& c) {
  attn_plan_desc& plan = c.plan;
  test::Layout& layout = c.layout;
  const bool mla = row.flag("mla");
  const KvLayout usual = plan.top_k > 0 && !mla ? KvLayout::kPackedRows : KvLayout::kNhd;
  layout.kv = row.choose("layout", {"NHD", "HND", "packed"}, usual);
  layout.table = row.choose("page_table", {"dense", "rows", "CSR"}, test::Table::kDense);
  const bool wide = row.choose("page_table_dtype", {"int32", "int64"}, false);
  layout.index_dtype = wide ? ATTN_DTYPE_I64 : ATTN_DTYPE_I32;
  layout.rope_dim = row.count("rope_dim");
  layout.lse = row.flag("lse");
  layout.keep_padding = row.flag("keep_padding");
  if (row.flag("sinks")) c.sinks = ATTN_DTYPE_F32;
  plan.scale = static_cast<float>(1 / std::sqrt(mla ? kMlaHeadSize : plan.dim_qk));

  require(plan.page_size > 0 || layout.kv != KvLayout::kHnd, "the HND layout needs a page above 0");
  require(layout.rope_dim < plan.dim_qk, "rope_dim must be less than dim_qk");
  require(mla || plan.row_format == ATTN_ROW_PLAIN, "row_format needs mla");
  if (plan.extra_ratio > 0) layout.scaling = test::Scaling::kNone;
  if (!mla) return;
  require(plan.dim_v <= plan.dim_qk - layout.rope_dim,
          "with mla, dim_v must not exceed dim_qk - rope_dim");
  require(layout.kv != KvLayout::kPackedRows, "mla has no V of its own to pack");
  require(layout.kv == KvLayout::kNhd || plan.kv_heads == 1, "mla in HND needs one KV head");
  layout.kv = KvLayout::kVInK;
  plan.v_in_k = 1;
}

// What each request has besides its lengths.
void read_masks(RowReader& row, test::Case& c) {
  attn_plan_desc& plan = c.plan;
  const int32_t shortest = std::ranges::min(c.requests, {}, &Request::kv_len).kv_len;
  const int32_t span = row.count("span");
  const bool tree = row.flag("tree");
  require(span <= shortest, "span exceeds the shortest KV length");
  plan.spans = span > 0;
  plan.max_tree_len = tree ? longest(c, &Request::q_len) : 0;
  require(plan.max_tree_len <= kMaxTreeLen,
          std::format("a tree has at most {} queries", kMaxTreeLen));
  for (Request& request : c.requests) {
    if (span > 0) request.spans = {{request.kv_len - span, request.kv_len}};
    if (tree) request.tree_len = request.q_len;
  }

  const int32_t prefix = row.count("shared_prefix");
  if (prefix == 0) return;
  require(plan.page_size > 0, "shared_prefix needs a page above 0");
  require(prefix <= shortest, "shared_prefix exceeds the shortest KV length");
  require(prefix % plan.page_size == 0, "shared_prefix must be a multiple of page");
  plan.shared_prefixes = 1;
  c.prefixes = {{static_cast<int32_t>(c.requests.size()), prefix}};
  // Only one request needs those pages.
  const int64_t saved = (std::ssize(c.requests) - 1) * (prefix / plan.page_size);
  if (plan.cp_size <= 1)
    c.layout.spare_pages -= static_cast<int32_t>(std::min<int64_t>(saved, INT32_MAX));
}

void read_capacities(RowReader& row, test::Case& c) {
  attn_plan_desc& plan = c.plan;
  const auto tokens = static_cast<int32_t>(std::min<int64_t>(query_tokens(c), INT32_MAX));
  const auto at_least = [&](const char* key, int32_t least) {
    return row.count(key, least, least);
  };
  const int32_t rows = at_least("padded_tokens", tokens);
  plan.max_requests = at_least("padded_requests", static_cast<int32_t>(c.requests.size()));
  plan.max_query_len = at_least("max_query_len", longest(c, &Request::q_len));
  plan.max_tokens = std::max(rows, plan.max_query_len);
  plan.max_kv_len = std::max(kKvCapacity, longest(c, &Request::kv_len));
  require(plan.max_requests <= kMaxRequests, std::format("more than {} requests", kMaxRequests));
  require(rows <= kMaxTokens, std::format("more than {} query tokens", kMaxTokens));
  c.requests.resize(plan.max_requests);
  c.layout.rows_after = rows - tokens;
}

bool is_one_line(const std::string& name) {
  return std::ranges::none_of(name, [](unsigned char letter) { return letter < ' '; });
}

test::Case read_attention(RowReader& row) {
  test::Case c;
  c.block_padding = 0;
  c.requests = read_requests(row);
  read_plan(row, c.plan);
  read_layout(row, c);
  read_masks(row, c);
  read_capacities(row, c);
  return c;
}

struct Operation {
  Spec (*read)(RowReader& row);
  std::vector<std::string> required;
};

// In the order of kOperations.
const std::array<Operation, std::variant_size_v<Spec>> kReaders = {{
    {[](RowReader& row) -> Spec { return read_attention(row); },
     {"name", "q_heads", "dim_qk", "page", "requests"}},
    {[](RowReader& row) -> Spec { return read_select(row); },
     {"name", "q_heads", "dim", "page", "top_k", "requests"}},
    {[](RowReader& row) -> Spec { return read_recur(row); },
     {"name", "v_heads", "dim_k", "requests"}},
}};

RowReader keys_of(size_t operation) {
  RowReader blank(Json::parse("{}"));
  kReaders.at(operation).read(blank);
  return blank;
}

// Before any value is judged, since a row of the wrong operation breaks other rules too.
void check_keys(const Json& json, size_t operation, std::vector<std::string> known) {
  static const std::array kKeys = {keys_of(0), keys_of(1), keys_of(2)};
  known.insert(known.end(), kKeys.at(operation).known().begin(), kKeys.at(operation).known().end());
  for (const std::string& key : json.keys()) {
    if (std::ranges::count(known, key) > 0) continue;
    std::vector<std::string> owners;
    for (size_t other = 0; other < kKeys.size(); other++) {
      if (kKeys.at(other).knows(key.c_str())) owners.push_back(kOperations[other]);
    }
    std::string hint = suggest(key, known);
    if (!owners.empty()) {
      hint = std::format("it is for {} rows, and this row's \"operation\" is {}; {}",
                         join(owners, " and "), kOperations[operation], hint);
    }
    throw InputError("unknown key \"" + key + "\"; " + hint);
  }
}

Workload read_row(const Json& json) {
  RowReader row(json);
  Workload workload{.name = trim(row.text("name")), .baseline = row.text("baseline")};
  const size_t operation = row.choose("operation", kOperations, size_t{0});
  check_keys(json, operation, row.known());
  workload.spec = kReaders.at(operation).read(row);
  for (const std::string& key : kReaders.at(operation).required) {
    require(json.find(key).has_value(), "the key \"" + key + "\" is missing");
  }
  if (const test::Case* c = workload.attention()) {
    require(c->plan.q_heads % c->plan.kv_heads == 0, "kv_heads must divide q_heads");
    require(c->plan.page_size > 0 || c->plan.top_k == 0, "topk_blocks needs a page above 0");
  }
  require(!workload.name.empty(), "the name is empty");
  require(is_one_line(workload.name), "the name has a line break or another control character");
  return workload;
}

}  // namespace

std::vector<Request> read_requests(RowReader& row, bool with_kv_len) {
  const std::optional<Json> groups = row.find("requests");
  if (!groups) return {{1, 1}};
  const std::string shape =
      with_kv_len ? "[count, query length, KV length]" : "[count, query length]";
  std::vector<Request> requests;
  for (const Json& group : groups->list()) {
    if (!group.is_list() || group.list().size() != (with_kv_len ? 3 : 2)) group.refuse(shape);
    const std::vector<Json> numbers = group.list();
    const Request request = {numbers[1].count(1), numbers.back().count(1)};
    if (request.kv_len < request.q_len) {
      numbers[2].refuse("at least the query length, since the KV length includes the queries");
    }
    const size_t total = requests.size() + numbers[0].count(1);
    if (total > kMaxRequests) throw InputError(std::format("more than {} requests", kMaxRequests));
    requests.resize(total, request);
  }
  if (requests.empty()) groups->refuse("a list of at least one " + shape);
  return requests;
}

std::vector<Workload> parse_workloads(const std::string& text, const std::string& source) {
  std::vector<Workload> workloads;
  const auto seen = [&](const std::string& name) {
    return std::ranges::find(workloads, name, &Workload::name) != workloads.end();
  };
  std::string where = source;
  try {
    for (const Json& row : Json::parse(text).list()) {
      where = std::format("{}: row {}", source, workloads.size() + 1);
      const auto name = row.find("name");
      if (name && is_one_line(name->text())) where += " (" + name->text() + ")";
      Workload workload = read_row(row);
      require(!seen(workload.name), "an earlier row has the same name");
      require(workload.baseline.empty() || seen(workload.baseline),
              "baseline \"" + workload.baseline + "\" is not the name of an earlier row");
      workloads.push_back(std::move(workload));
    }
    require(!workloads.empty(), "it lists no workloads");
  } catch (const InputError& error) {
    throw InputError(where + ": " + error.what());
  }
  return workloads;
}

}  // namespace attn::cli
