/* A program outside the tree: merges two partial results of equal weight into their mean. */
#include <attn/attn.h>
#include <stdio.h>

int main(void) {
  const float values[2] = {1, 3};
  const float lse = 0;
  float mean = 0;
  attn_partial partials[2];
  for (int i = 0; i < 2; i++) {
    partials[i] = (attn_partial){.struct_size = sizeof(attn_partial),
                                 .out = &values[i],
                                 .out_bytes = sizeof(float),
                                 .lse = &lse,
                                 .lse_bytes = sizeof lse};
  }
  const attn_merge_args args = {.struct_size = sizeof args,
                                .num_partials = 2,
                                .partials = partials,
                                .num_tokens = 1,
                                .heads = 1,
                                .dim = 1,
                                .out = &mean,
                                .out_bytes = sizeof mean};
  const attn_backend_desc desc = {.struct_size = sizeof desc, .device_type = ATTN_DEVICE_CPU};
  attn_backend* backend = NULL;
  if (attn_backend_create(&desc, &backend) != ATTN_OK ||
      attn_merge(backend, &args, NULL) != ATTN_OK) {
    fprintf(stderr, "%s\n", attn_last_error());
    return 1;
  }
  attn_backend_destroy(backend);
  printf("libattn %d: the mean of 1 and 3 is %g\n", attn_version(), mean);
  return attn_version() == ATTN_VERSION && mean == 2 ? 0 : 1;
}
