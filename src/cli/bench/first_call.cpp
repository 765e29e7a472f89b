#include "src/cli/bench/first_call.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <climits>

#include "src/cli/bench/model.h"
#include "src/cli/bench/row_plan.h"
#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

// The library was loaded before main() began, so this times dlopen on a copy of it in memory.
double time_dlopen() {
  Dl_info library{};
  dladdr(attn_status_name(ATTN_OK), &library);
  const int original = open(library.dli_fname, O_RDONLY);
  const int copy = memfd_create("libattn", 0);
  while (sendfile(copy, original, nullptr, INT_MAX / 2) > 0) {
  }
  const std::string path = std::format("/proc/self/fd/{}", copy);
  void* handle = nullptr;
  const double us = wall_us([&] { handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); });
  close(original);
  close(copy);
  if (handle == nullptr) throw std::runtime_error(dlerror());
  return us;
}

double time_step(test::Target& target, const Model& model) {
  return wall_us([&] {
    require_ok(model.schedule());
    require_ok(model.run(0));
    target.finish();
  });
}

// One more request, and other lengths.
template <typename Case>
Spec unseen(Case c) {
  c.requests.push_back({.q_len = 1, .kv_len = 1});
  for (test::Request& request : c.requests) {
    if (request.q_len > 1) request.q_len--;
    request.kv_len++;
  }
  c.plan.max_requests++;
  c.plan.max_tokens++;
  c.plan.max_kv_len++;
  return c;
}

Spec unseen(test::RecurCase c) {
  c.requests.push_back({.tokens = 1});
  for (test::RecurRequest& request : c.requests) {
    if (request.tokens > 1) request.tokens--;
  }
  c.plan.max_requests++;
  c.plan.max_tokens++;
  return c;
}

void measure_into(const attn_backend_desc& desc, const Spec& c, FirstCall& call) {
  std::shared_ptr<device_context> context;
  Backend backend;
  Plan plan;
  call.context_us = wall_us(
      [&] { context.reset(device_open(desc.device_type, desc.device_index), device_close); });
  call.load_us = time_dlopen();
  call.backend_us = wall_us([&] { backend = create_backend(desc); });
  call.plan_us = wall_us([&] { plan = create_plan(backend.get(), c); });
  test::Target target(timed_target(desc));
  {
    const std::unique_ptr<Model> model = make_model(target, c, 1);
    call.step_us = time_step(target, *model);
    model->finish();
  }
  const Spec other = std::visit([](const auto& row) { return unseen(row); }, c);
  const std::unique_ptr<Model> model = make_model(target, other, 1);
  call.new_shape_first_us = time_step(target, *model);
  call.new_shape_later_us = median_of_runs([&] { return time_step(target, *model); });
  model->finish();
}

}  // namespace

FirstCall measure_first_call(const Setup& setup, const Spec& row) {
  FirstCall call;
  try {
    measure_into(setup.backend, with_kernels(row, setup.kernels), call);
  } catch (const std::exception& error) {
    call.failure = error.what();
  }
  return call;
}

void print_first_call_header(const attn_device_info& device) {
  print("{} ({}), a fresh process for each row, timed by the wall clock.\n", device.name,
        device.architecture);
  print("{:28} {:>9} {:>35} | {}\n", "", "", "until the first result, in ms",
        "step of a new shape, in us");
  print("{:28} {:>9} {:>6} {:>7} {:>6} {:>6} {:>6} | {:>10} {:>10}\n", "workload", "(context)",
        "dlopen", "backend", "plan", "step", "total", "first", "later");
}

void print_first_call(const std::string& name, const FirstCall& call) {
  if (*call.failure.c_str() != '\0') {
    print("{:28} failed: {}\n", name, call.failure.c_str());
    return;
  }
  const double total_us = call.load_us + call.backend_us + call.plan_us + call.step_us;
  print("{:28} {:9.1f} {:6.2f} {:7.2f} {:6.2f} {:6.2f} {:6.1f} | {:10.1f} {:10.1f}\n", name,
        call.context_us / 1e3, call.load_us / 1e3, call.backend_us / 1e3, call.plan_us / 1e3,
        call.step_us / 1e3, total_us / 1e3, call.new_shape_first_us, call.new_shape_later_us);
}

}  // namespace attn::cli
