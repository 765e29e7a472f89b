#include "src/cli/replay/show.h"

#include <flatbuffers/minireflect.h>

#include <cmath>

#include "src/cli/explain/plan_flags.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

// The base class rounds floats, and writes some floats and strings as JSON does not allow.
struct JsonWriter final : flatbuffers::ToStringVisitor {
  JsonWriter() : ToStringVisitor("\n", /*quotes=*/true, "  ", /*vdelimited=*/false) {}

  void Float(float x) override {
    s += std::isfinite(x) ? std::format("{:.9g}", x) : std::format("\"{}\"", x);
  }

  void String(const flatbuffers::String* text) override {
    std::string escaped;
    const bool is_utf8 =
        flatbuffers::EscapeString(text->c_str(), text->size(), &escaped, false, false);
    s += is_utf8 ? escaped : "null";
  }
};

template <class Native>
std::string json_of(const Native& table) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Native::TableType::Pack(builder, &table));
  JsonWriter writer;
  IterateFlatBuffer(builder.GetBufferPointer(), Native::TableType::MiniReflectTypeTable(), &writer);
  return writer.s;
}

template <class Native>
std::string json_without_data(Native& capture) {
  for (const formats::ShapedTensor& shaped : tensors_of(capture)) shaped.tensor->data = {};
  return json_of(capture);
}

// The fields that are not zero, on one line.
template <class Native>
std::string fields_of(const Native& plan) {
  std::string json = json_of(plan);
  std::erase_if(json, [](char letter) {
    return std::string_view("{}\"\n ").find(letter) != std::string_view::npos;
  });
  std::string line;
  for (const char letter : json) {
    line += letter == ':' ? ' ' : letter;
    if (letter == ',') line += ' ';
  }
  return line;
}

template <class Native>
std::string summary_of(const Native& capture, const std::string& plan, const std::string& memory) {
  const formats::ChoiceT& choice = *capture.choice;
  return "captured  on " + formats::describe(*capture.origin) + ", by " +
         trim(choice.decode_kernel + " " + choice.prefill_kernel) + "\nplan      " + plan +
         std::format("\nbatch     {} requests, {} rows of Q, {}{}\n", capture.batch->num_requests,
                     capture.num_tokens, memory,
                     capture.has_tensors ? "" : "; no tensors, so the inputs are random");
}

}  // namespace

std::string summary(const formats::CaptureT& capture) {
  return summary_of(capture, as_flags(formats::desc_of(*capture.plan)),
                    capture.pages ? std::format("{} pages", capture.pages->original_ids.size())
                                  : std::format("{} rows of K and V", capture.kv_tokens));
}

std::string summary(const formats::RecurCaptureT& capture) {
  return summary_of(capture, "attn_recur: " + fields_of(*capture.plan),
                    std::format("{} slots", capture.original_slots.size()));
}

std::string summary(const formats::SelectCaptureT& capture) {
  return summary_of(capture, "attn_select: " + fields_of(*capture.plan),
                    std::format("{} pages", capture.pages->original_ids.size()));
}

std::string to_json(formats::CaptureT&& capture) { return json_without_data(capture); }
std::string to_json(formats::SelectCaptureT&& capture) { return json_without_data(capture); }

std::string to_json(formats::RecurCaptureT&& capture) {
  for (formats::WeightsT* weights :
       {capture.a_log.get(), capture.dt_bias.get(), capture.conv_weight.get()}) {
    if (weights != nullptr) weights->data = {};
  }
  return json_without_data(capture);
}

}  // namespace attn::cli
