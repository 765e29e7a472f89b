#include "kernels/cpu/thread_pool.h"

#include <cmocka.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace attn {
namespace {

// Whether each task ran once, with scratch memory that no other task touched meanwhile.
bool runs_each_task_once(ThreadPool& pool, int count) {
  std::vector<int> runs(count);
  pool.for_each(count, [&](int64_t index, void* scratch) {
    auto* mine = static_cast<const int* volatile*>(scratch);
    *mine = &runs[index];
    if (index % 8 == 0) std::this_thread::yield();
    runs[index] += *mine == &runs[index] ? 1 : 2;
  });
  return std::ranges::count(runs, 1) == count;
}

void callers_may_share_a_pool(void** /*state*/) {
  for (const int threads : {1, 4}) {
    ThreadPool pool(threads);
    std::atomic<int> good = 0;
    std::vector<std::thread> callers(3);
    for (std::thread& caller : callers) {
      caller = std::thread([&] {
        for (int count = 0; count < 40; ++count) good += runs_each_task_once(pool, count) ? 1 : 0;
      });
    }
    for (std::thread& caller : callers) caller.join();
    assert_int_equal(good, 3 * 40);
  }
}

bool three_threads_meet(ThreadPool& pool) {
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  pool.for_each(3, [&](int64_t /*index*/, void* /*scratch*/) {
    ++arrived;
    while (arrived < 3 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (arrived == 3) ++met;
  });
  return met == 3;
}

void all_threads_take_part_whether_they_poll_or_sleep(void** /*state*/) {
  ThreadPool pool(3);
  for (int pause = 0; pause < 1000; pause += 10) {
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    assert_true(three_threads_meet(pool));
  }
}

void a_forked_child_can_use_and_destroy_the_pool(void** /*state*/) {
  auto pool = std::make_unique<ThreadPool>(3);
  assert_true(runs_each_task_once(*pool, 20));
  const pid_t child = fork();
  assert_true(child >= 0);
  if (child == 0) {
    alarm(60);
    const bool good = runs_each_task_once(*pool, 20);
    pool.reset();
    _exit(good ? 0 : 1);
  }
  int status = -1;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);
}

}  // namespace
}  // namespace attn

int main() {
  const CMUnitTest tests[] = {
      cmocka_unit_test(attn::callers_may_share_a_pool),
      cmocka_unit_test(attn::all_threads_take_part_whether_they_poll_or_sleep),
      cmocka_unit_test(attn::a_forked_child_can_use_and_destroy_the_pool),
  };
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
