// The subcommands. Each takes the command line from its own name on, and returns the exit status.
#pragma once

namespace attn::cli {

int run_info(int argc, char** argv);
int run_explain(int argc, char** argv);
int run_check(int argc, char** argv);
int run_bench(int argc, char** argv);
int run_tune(int argc, char** argv);
int run_replay(int argc, char** argv);

}  // namespace attn::cli
