/* Preloaded into the attn command, this makes the CPU backend pose as another device, or go wrong.
 * $DEVICE_NAME renames it. $FAULT says what happens to plans with a window of 13, or with "refuse"
 * to all plans. With $FAST_KEYS only runs move the clock, and those with that split_keys by half as
 * much; with $FAULT "cold", so do all after the first plan that ran. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <attn/attn.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static int marked;
static int split_keys;
static int plans_since_first_run = -1;
static int64_t nanoseconds;

static int fault_is(const char* name) {
  const char* fault = getenv("FAULT");
  return fault != NULL && strcmp(fault, name) == 0;
}

static int is_fast(void) {
  const char* keys = getenv("FAST_KEYS");
  if (fault_is("cold")) return plans_since_first_run > 0;
  return keys != NULL && strtol(keys, NULL, 10) == split_keys;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int clock_gettime(clockid_t clock, struct timespec* now) {
  if (getenv("FAST_KEYS") == NULL) return REAL(clock_gettime)(clock, now);
  now->tv_sec = nanoseconds / 1000000000;
  now->tv_nsec = nanoseconds % 1000000000;
  return 0;
}

attn_status attn_backend_info(const attn_backend* backend, attn_device_info* info) {
  const attn_status status = REAL(attn_backend_info)(backend, info);
  const char* name = getenv("DEVICE_NAME");
  if (name != NULL) snprintf(info->name, sizeof info->name, "%s", name);
  return status;
}

attn_status attn_plan_create(const attn_backend* backend, const attn_plan_desc* desc,
                             attn_plan** plan) {
  attn_plan_desc changed = *desc;
  marked = desc->window == 13;
  split_keys = desc->split_keys;
  if (plans_since_first_run >= 0) plans_since_first_run++;
  if (marked && fault_is("wrong")) changed.window++;
  if (marked && fault_is("hasty") && is_fast()) changed.window++;
  return fault_is("refuse") ? ATTN_ERROR_UNSUPPORTED
                            : REAL(attn_plan_create)(backend, &changed, plan);
}

attn_status attn_run(const attn_plan* plan, const attn_cache* cache, const attn_run_args* args,
                     void* stream) {
  if (plans_since_first_run < 0) plans_since_first_run = 0;
  nanoseconds += is_fast() ? 50000 : 100000;
  if (marked && fault_is("idle")) return ATTN_OK;
  if (marked && fault_is("error")) return ATTN_ERROR_DEVICE;
  if (marked && fault_is("crash")) raise(SIGTERM);
  if (marked && fault_is("hang")) pause();
  return REAL(attn_run)(plan, cache, args, stream);
}

attn_status attn_select_plan_create(const attn_backend* backend, const attn_select_desc* desc,
                                    attn_plan** plan) {
  return fault_is("refuse") ? ATTN_ERROR_UNSUPPORTED
                            : REAL(attn_select_plan_create)(backend, desc, plan);
}

attn_status attn_recur_plan_create(const attn_backend* backend, const attn_recur_desc* desc,
                                   attn_plan** plan) {
  return fault_is("refuse") ? ATTN_ERROR_UNSUPPORTED
                            : REAL(attn_recur_plan_create)(backend, desc, plan);
}

/* With that fault, the first value that `first` was offered. Otherwise `now`. */
static const void* stuck(const char* fault, const void** first, const void* now) {
  if (*first == NULL) *first = now;
  return fault_is(fault) ? *first : now;
}

/* In these two calls, "one-input" gives every layer the first one's Q, "one-memory" its cache or
 * state, and "no-result" does nothing. */
attn_status attn_select(const attn_plan* plan, const attn_cache* cache,
                        const attn_select_args* args, void* stream) {
  static const void* first_q;
  static const void* first_cache;
  attn_select_args changed = *args;
  changed.q = stuck("one-input", &first_q, args->q);
  if (fault_is("no-result")) return ATTN_OK;
  return REAL(attn_select)(plan, stuck("one-memory", &first_cache, cache), &changed, stream);
}

attn_status attn_recur(const attn_plan* plan, const attn_state* state, const attn_recur_args* args,
                       void* stream) {
  static const void* first_q;
  static const void* first_state;
  attn_recur_args changed = *args;
  changed.q = stuck("one-input", &first_q, args->q);
  if (fault_is("no-result")) return ATTN_OK;
  return REAL(attn_recur)(plan, stuck("one-memory", &first_state, state), &changed, stream);
}
