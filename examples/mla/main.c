/* One DeepSeek-shaped MLA layer over a paged cache: a chunked prefill, and then a decode step. */
#include <stdio.h>

#include "examples/mla/layer.h"

static const double kErrorLimit = 5e-3;
static const int kContextLens[kRequests] = {300, 70}; /* Cached by earlier steps. */
static const int kPromptLens[kRequests] = {340, 94};

static int report(const char* what, double error) {
  printf("%s: error %.1e against plain attention, limit %.0e: %s.\n", what, error, kErrorLimit,
         error <= kErrorLimit ? "ok" : "WRONG");
  return error <= kErrorLimit ? 0 : 1;
}

int main(void) {
  Layer layer;
  create_layer(&layer);
  model_create();
  const Rows context = rows_between((int[kRequests]){0}, kContextLens);
  write_tokens(&layer, &context);

  int failed = report("Chunked prefill", prefill(&layer, kContextLens, kPromptLens));
  failed |= report("Absorbed decode", decode(&layer, kPromptLens));
  attn_cache_destroy(layer.cache);
  machine_close(&layer.machine);
  return failed;
}
