// attn tune: times candidate kernels and split settings, and keeps the winners in a profile.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/text.h"
#include "src/cli/tune/search.h"
#include "src/formats/profile.h"

namespace attn::cli {
namespace {

// Rows that the library cannot tell apart when it makes their plans.
struct Group {
  attn_plan_desc key;
  std::vector<Workload> rows;

  [[nodiscard]] std::string name() const {
    return rows[0].name + (rows.size() > 1 ? std::format(" and {} more", rows.size() - 1) : "");
  }
};

// A line on a terminal that each measurement overwrites. Logs get only the results.
class StatusLine {
 public:
  ~StatusLine() { show(""); }

  void show(const std::string& line) const {
    if (enabled_) std::fprintf(stderr, "\r\033[K%.79s", line.c_str());
  }

 private:
  bool enabled_ = isatty(STDERR_FILENO) != 0;
};

// A file that is not a profile is refused, and so never overwritten.
formats::ProfileT open_profile(const std::string& path) {
  if (access(path.c_str(), F_OK) == 0) return formats::read_profile(path);
  return {};
}

// Keeps the other devices' sections, and this one's other entries. The file is read again each
// time, since a run on another device may have added to it.
void save(const std::string& path, const attn_device_info& device, const Group& group,
          const Winner& winner) {
  formats::ProfileT profile = open_profile(path);
  profile.format_version = formats::kFormatVersion;
  auto origin = formats::origin_of(device);
  auto section = std::ranges::find_if(
      profile.sections, [&](const auto& other) { return same_origin(*other->origin, *origin); });
  if (section == profile.sections.end()) {
    section = profile.sections.insert(section, std::make_unique<formats::SectionT>());
    (*section)->origin = std::move(origin);
  }
  auto& entries = (*section)->entries;
  std::erase_if(entries, [&](const auto& entry) {
    return formats::same_key(formats::tuning_key(formats::desc_of(*entry->plan)), group.key);
  });
  attn_plan_desc desc = group.key;
  winner.choice.apply(&desc);
  formats::EntryT& entry = *entries.emplace_back(std::make_unique<formats::EntryT>());
  entry.plan = formats::plan_of(desc);
  entry.choice = formats::choice_of(desc);
  entry.speedup = static_cast<float>(winner.speedup);
  formats::write_profile(profile, path);
}

attn_backend_desc without_profile(attn_backend_desc desc) {
  desc.profile = "";
  return desc;
}

class Tuner {
 public:
  explicit Tuner(const TuneSettings& settings)
      : settings_(settings), search_(without_profile(settings.backend)) {}

  // Returns whether every row could be tuned.
  bool run(const std::vector<Workload>& rows) {
    print("Tuning {}\n", formats::describe(*formats::origin_of(search_.device())));
    for (const Workload& row : rows) add(row);
    for (size_t g = 0; g < groups_.size(); g++) {
      tune(groups_[g], std::format("[{}/{}]", g + 1, groups_.size()));
    }
    if (saved_ == 0) {
      print("Nothing was tuned, so {} was not written\n", settings_.output);
      return false;
    }
    print("Wrote {}. Set ATTN_PROFILE to use it.\n", settings_.output);
    return complete_;
  }

 private:
  void add(const Workload& row) {
    if (std::get<test::Case>(row.spec).plan.batch_invariant != 0) {
      print("{}: skipped, since batch_invariant plans take no profile\n", row.name);
      return;
    }
    try {
      const attn_plan_desc key = formats::tuning_key(search_.describe(row));
      auto group = std::ranges::find_if(
          groups_, [&](const Group& other) { return formats::same_key(other.key, key); });
      if (group == groups_.end()) group = groups_.insert(group, {key});
      group->rows.push_back(row);
    } catch (const LibraryError& error) {
      print("{}: not tuned: {}\n", row.name, error.what());
      complete_ = false;
    }
  }

  void tune(const Group& group, const std::string& position) {
    const auto progress = [&](const Workload& row, const KernelFlags& candidate) {
      status_.show(position + " " + row.name + ": " + candidate.text());
    };
    std::string outcome;
    try {
      const Winner winner = search_.best(group.rows, settings_.noise_percent, progress);
      save(settings_.output, search_.device(), group, winner);
      saved_++;
      outcome = (winner.speedup > 1 ? std::format("{:.2f}x    ", winner.speedup) : "default  ") +
                winner.choice.text();
    } catch (const CannotTune& error) {
      outcome = std::string("not tuned: ") + error.what();
      complete_ = false;
    }
    status_.show("");
    print("{:8}{:36} {}\n", position, group.name(), outcome);
  }

  const TuneSettings& settings_;
  Search search_;
  StatusLine status_;
  std::vector<Group> groups_;
  int saved_ = 0;
  bool complete_ = true;
};

}  // namespace

int run_tune(const TuneSettings& settings) {
  const std::vector<Workload> rows = matching_workloads(
      parse_workloads(read_text(settings.workloads), settings.workloads), settings.only);
  for (const Workload& row : rows) {
    if (row.attention() != nullptr) continue;
    throw InputError(std::format(
        "{}: {} is a {} row, and a profile tunes only attention; choose other rows with --only",
        settings.workloads, row.name, kOperations[row.spec.index()]));
  }
  open_profile(settings.output);
  formats::require_writable(settings.output);
  return Tuner(settings).run(rows) ? 0 : kExitFailure;
}

}  // namespace attn::cli
