// CLI11 is slow to compile, so only this file includes it.
#include "src/cli/command_line.h"

#include <CLI/CLI.hpp>

#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

using Read = std::function<void(const std::string& value)>;

CLI::Option* add(CLI::App& command, const std::string& name, const char* placeholder,
                 const Read& read, const char* help) {
  const Read checked = [=](const std::string& value) {
    try {
      if (value.empty()) throw InputError("the value is empty");
      if (value.starts_with("--")) throw InputError("its value is missing before " + value);
      read(value);
    } catch (const InputError& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return command.add_option_function(name, checked, help)->type_name(placeholder);
}

Read text(std::string& target) {
  return [&target](const std::string& value) { target = value; };
}

// CLI11's own conversion would read 010 as 8.
Read count(int32_t& target) {
  return [&target](const std::string& value) { target = parse_count(value); };
}

Read amount(auto& target) {
  return [&target](const std::string& value) { target = parse_amount(value); };
}

void add_device_flags(CLI::App& command, attn_backend_desc& backend) {
  const Read device = [&backend](const std::string& name) { parse_device(name, &backend); };
  add(command, "--device", "NAME", device,
      "auto (the default), cpu, cuda or hip, or one such as cuda:1");
  add(command, "--threads", "N", count(backend.threads),
      "CPU threads (default: one for each core)");
}

void add_profile_flag(CLI::App& command, attn_backend_desc& backend) {
  const Read profile = [&backend,
                        path = std::make_shared<std::string>()](const std::string& value) {
    backend.profile = path->assign(value).c_str();
  };
  add(command, "--profile", "FILE", profile, "a tuning profile (default: $ATTN_PROFILE)");
}

void add_kernel_flags(CLI::App& command, KernelFlags& kernels) {
  add(command, "--decode-kernel", "NAME", text(kernels.decode),
      "use this decode kernel (see attn info)");
  add(command, "--prefill-kernel", "NAME", text(kernels.prefill), "use this prefill kernel");
  add(command, "--decode-workers", "N", count(kernels.decode_workers),
      "share decode work among at most this many");
  add(command, "--split-keys", "N", count(kernels.split_keys),
      "split decode work on multiples of this many keys");
}

void add_plan_flags(CLI::App& command, PlanEdits& edits) {
  for (const PlanFlag& flag : plan_flags()) {
    const Read read = [&edits, &flag](const std::string& value) { edits.add(flag, value); };
    if (flag.placeholder != nullptr) {
      add(command, flag.name, flag.placeholder, read, flag.help.c_str());
    } else {
      command.add_flag_callback(flag.name, [read] { read(""); }, flag.help);
    }
  }
  add_kernel_flags(command, edits.kernels);
}

void add_explain(CLI::App& app, ExplainSettings& settings) {
  CLI::App& command =
      *app.add_subcommand("explain", "Show the kernels that a plan or a model would get, and why");
  add(command, "--config", "FILE", text(settings.config),
      "a model's Hugging Face config.json; flags override it");
  add(command, "--workloads", "FILE", text(settings.workloads),
      "name the kernels for each row of a workloads file")
      ->excludes("--config");
  command.add_flag("--matrix", settings.matrix, "print the support matrix, as Markdown");
  add(command, "--architecture", "NAME", text(settings.architecture),
      "answer for a device that is absent, such as sm_90");
  add(command, "--shared-memory", "N", count(settings.backend.shared_memory_bytes),
      "bytes that a block may use");
  add_device_flags(command, settings.backend);
  add_profile_flag(command, settings.backend);
  add_plan_flags(command, settings.plan);
}

void add_check(CLI::App& app, CheckSettings& settings) {
  CLI::App& command = *app.add_subcommand("check", "Test every kernel of a device against float64");
  add(command, "--kernel", "NAME", text(settings.kernel), "check only this kernel (see attn info)");
  add(command, "--only", "REGEX", text(settings.only), "only cases whose KERNEL/CASE name matches");
  add(command, "--cases", "N", count(settings.cases), "random cases for each kernel (default: 40)");
  add(command, "--seed", "N", count(settings.seed), "the first random case's seed (default: 1)");
  command.add_flag("--quiet", settings.quiet, "print only failures and the totals");
  command.add_flag("--sanitized", settings.sanitized,
                   "for memory checkers: one process, no guard bytes, a patient watchdog");
  add(command, "--shared-memory", "N", count(settings.backend.shared_memory_bytes),
      "bytes that a block may use (default: the device's limit)");
  add_device_flags(command, settings.backend);
}

void add_bench(CLI::App& app, BenchSettings& settings) {
  CLI::App& command =
      *app.add_subcommand("bench", "Time workloads against their floor, target and best peer");
  add(command, "--workloads", "FILE", text(settings.workloads),
      "the rows to time (default: the standard ones)");
  add(command, "--only", "REGEX", text(settings.only),
      "only rows whose name matches, or is, REGEX");
  add(command, "--csv", "OUT", text(settings.csv), "also write the results to this file");
  add(command, "--compare", "OLD.csv", text(settings.compare),
      "fail if a row is slower than in this file");
  add(command, "--noise", "PERCENT", amount(settings.noise_percent),
      "the slowdown that --compare allows (default: 3)");
  add(command, "--timeout", "SECONDS", amount(settings.timeout),
      "give up on a row after this long (default: 60 on a GPU)");
  command.add_flag("--once", settings.once, "only launch each row a few times, for a profiler")
      ->excludes("--csv", "--compare");
  command
      .add_flag("--first-call", settings.first_call,
                "time each row's first result in a fresh process")
      ->excludes("--csv", "--compare", "--once");
  add_kernel_flags(command, settings.kernels);
  add_device_flags(command, settings.backend);
  add_profile_flag(command, settings.backend);
}

void add_tune(CLI::App& app, TuneSettings& settings) {
  CLI::App& command = *app.add_subcommand(
      "tune", "Find the fastest kernels and splits, and add them to a tuning profile");
  add(command, "--workloads", "FILE", text(settings.workloads),
      "the rows to tune, as for attn bench")
      ->required();
  add(command, "--only", "REGEX", text(settings.only),
      "only rows whose name matches, or is, REGEX");
  add(command, "--output", "PROFILE", text(settings.output),
      "the profile to add to (default: attn.profile)");
  add(command, "--noise", "PERCENT", amount(settings.noise_percent),
      "the gain that a candidate must exceed (default: 3)");
  add_device_flags(command, settings.backend);
}

void add_replay(CLI::App& app, ReplaySettings& settings) {
  CLI::App& command = *app.add_subcommand(
      "replay", "Run a captured call again, compare it with float64 and time it");
  add(command, "FILE", "", text(settings.path), "a file from attn_capture or its like")->required();
  command.add_flag("--json", settings.json,
                   "print the capture, without its tensors' values, and run nothing");
  command.add_flag("--all", settings.all, "compare every query, however long that takes");
  add_kernel_flags(command, settings.kernels);
  add_device_flags(command, settings.backend);
  add_profile_flag(command, settings.backend);
}

// CLI11 would name a word that it does not know, but not suggest another.
void refuse_unknown_words(const CLI::App& app) {
  for (const std::string& word : app.remaining()) {
    if (word == "--") continue;
    std::vector<std::string> known;
    for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
    for (const CLI::Option* option : app.get_options()) {
      if (option->nonpositional()) known.push_back(option->get_name());
    }
    const std::string name = word.substr(0, word.find('='));
    throw InputError("unknown argument \"" + name + "\"; " + suggest(name, known));
  }
  for (const CLI::App* command : app.get_subcommands()) refuse_unknown_words(*command);
}

std::string version() {
  const int number = attn_version();
  return std::format("libattn {}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

}  // namespace

int run_command_line(int argc, char** argv) {
  CLI::App app("Attention for LLM serving. attn SUBCOMMAND --help lists its flags.", "attn");
  app.set_version_flag("--version", version(), "Print the library's version and exit");
  app.option_defaults()->take_last()->disable_flag_override();
  app.allow_extras()->require_subcommand(0, 1);
  ExplainSettings explain;
  CheckSettings check;
  BenchSettings bench;
  TuneSettings tune;
  ReplaySettings replay;
  app.add_subcommand("info", "List this machine's devices and the kernels that run on them");
  add_explain(app, explain);
  add_check(app, check);
  add_bench(app, bench);
  add_tune(app, tune);
  add_replay(app, replay);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  refuse_unknown_words(app);
  if (explain.matrix && app.get_subcommand("explain")->parse_order().size() > 1) {
    throw InputError("--matrix goes with no other flag");
  }

  if (app.got_subcommand("info")) return run_info();
  if (app.got_subcommand("explain")) return run_explain(explain);
  if (app.got_subcommand("check")) return run_check(check);
  if (app.got_subcommand("bench")) return run_bench(bench);
  if (app.got_subcommand("tune")) return run_tune(tune);
  if (app.got_subcommand("replay")) return run_replay(replay);
  throw InputError("give a subcommand\n" + app.help());
}

PlanEdits parse_plan_flags(const std::string& line) {
  PlanEdits edits;
  CLI::App app;
  app.option_defaults()->take_last();
  add_plan_flags(app, edits);
  app.parse(line);
  return edits;
}

}  // namespace attn::cli
