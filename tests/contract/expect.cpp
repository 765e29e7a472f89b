// The expectations that need nothing of the runner but `expect`.
#include <cstring>

#include "tests/contract/test.h"

namespace attn::test {

void expect_near(double got, double want, double tolerance, const std::string& what) {
  if (got == want || std::fabs(got - want) <= tolerance) return;
  expect(false, std::format("{} is {:.9g}, but should be {:.9g} within {:.2g}", what, got, want,
                            tolerance));
}

void expect_row(const Tensor& tensor, int32_t token, int32_t head,
                const std::vector<double>& values, double slack, const char* what) {
  const attn_dtype dtype = tensor.array->dtype();
  const double scale = tensor.scale(head);
  for (int32_t d = 0; d < tensor.shape.dim; ++d) {
    const double margin = slack > 0 ? slack * (1 + std::fabs(values[d])) : 0;
    const double got = tensor.array->get(tensor.index(token, head) + d);
    if (got >= ref_round(dtype, (values[d] - margin) / scale) &&
        got <= ref_round(dtype, (values[d] + margin) / scale)) {
      continue;
    }
    expect(false, std::format("{}[{}, {}, {}] stores {:g}, but should store {:g} as {}", what,
                              token, head, d, got, values[d] / scale, ref_dtype_name(dtype)));
    return;
  }
}

void expect_error(attn_status got, attn_status want, std::initializer_list<const char*> words) {
  const char* message = got == ATTN_OK ? "" : attn_last_error();
  for (const char* word : words) {
    expect(got == want && std::strstr(message, word) != nullptr,
           std::format("got {} ({}), but wanted {} with \"{}\"", attn_status_name(got), message,
                       attn_status_name(want), word));
  }
}

void expect_fault(Target& target, attn_status returned, StatusRecord& record, attn_fault_kind kind,
                  int64_t index) {
  expect(returned == (target.is_gpu() ? ATTN_OK : ATTN_ERROR_METADATA),
         std::format("the call returned \"{}\"", attn_status_name(returned)));
  const attn_fault fault = record.take();
  expect(fault.kind == kind && fault.index == index,
         std::format("the record holds fault {} at {}, but should hold {} at {}", fault.kind,
                     fault.index, kind, index));
}

}  // namespace attn::test
