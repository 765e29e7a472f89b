#include "src/cli/bench/csv.h"

#include <algorithm>

#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

struct Record {
  int line;
  std::vector<std::string> cells = {""};
  bool unclosed = false;  // A quote in it runs to the end of the file.
};

// A spreadsheet takes a cell that starts with one of these for a formula, unless the guard comes
// first. Text that starts with the guard gets one too, so that reading can always drop it.
constexpr char kGuard = '\'';
bool needs_guard(const std::string& text) { return text.find_first_of("=+-@\t\r'") == 0; }

// RFC 4180, with any kind of line ending. Blanks around a cell are dropped.
std::vector<Record> split(const std::string& text, char separator) {
  std::vector<Record> records = {{.line = 1}};
  int line = 1;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); i++) {
    const char c = text[i];
    if (c == '\r' && text[i + 1] == '\n') continue;
    const bool line_ends = c == '\n' || c == '\r';
    line += line_ends ? 1 : 0;
    std::string& cell = records.back().cells.back();
    if (c == '"' && quoted && text[i + 1] == '"') {
      cell += text[++i];
    } else if (c == '"' && (quoted || trim(cell).empty())) {
      quoted = !quoted;
    } else if (c == separator && !quoted) {
      records.back().cells.emplace_back();
    } else if (line_ends && !quoted) {
      records.push_back({.line = line});
    } else {
      cell += c;
    }
  }
  records.back().unclosed = quoted;
  for (Record& record : records) {
    for (std::string& cell : record.cells) {
      cell = trim(cell);
      if (cell.starts_with(kGuard) && needs_guard(cell.substr(1))) cell.erase(0, 1);
    }
  }
  return records;
}

bool names_all(const Record& record, const std::vector<std::string>& columns) {
  return std::ranges::all_of(columns, [&](const std::string& column) {
    return std::ranges::count(record.cells, column, lower) == 1;
  });
}

bool is_blank(const std::string& cell) { return cell.empty(); }

}  // namespace

std::optional<double> CsvRow::number(const std::string& column) const {
  std::string text = cells.at(column);
  if (text.empty()) return std::nullopt;
  if (decimal_comma) std::ranges::replace(text, ',', '.');
  const std::optional<double> value = parse_number(text);
  if (!value || *value <= 0) {
    throw InputError(std::format("{}: {} is \"{}\", but must be a positive number such as 1234.56",
                                 where, column, cells.at(column)));
  }
  return value;
}

std::vector<CsvRow> parse_csv(const std::string& text, const std::string& source,
                              const std::vector<std::string>& columns) {
  for (const char separator : {',', ';', '\t'}) {
    const std::vector<Record> records = split(text, separator);
    const auto header = std::ranges::find_if(
        records, [&](const Record& record) { return names_all(record, columns); });
    if (header == records.end()) continue;
    const size_t width = header->cells.size();
    std::vector<CsvRow> rows;
    for (auto record = header + 1; record != records.end(); ++record) {
      const std::vector<std::string>& cells = record->cells;
      if (std::ranges::all_of(cells, is_blank) || names_all(*record, columns)) continue;
      CsvRow& row = rows.emplace_back();
      row.where = std::format("{}: line {}", source, record->line);
      if (record->unclosed) throw InputError(row.where + ": a quote is never closed");
      // Spreadsheets may leave out a row's empty last cells, but they end its line.
      if (cells.size() < width && record + 1 == records.end()) {
        throw InputError(row.where + " is cut short: the file ends before the row's last cell");
      }
      row.decimal_comma = separator == ';';
      for (size_t i = 0; i < std::max(width, cells.size()); i++) {
        if (i < width) {
          row.cells[lower(header->cells[i])] = i < cells.size() ? cells[i] : "";
        } else if (!is_blank(cells[i])) {
          throw InputError(row.where + " has more cells than the header");
        }
      }
    }
    return rows;
  }
  throw InputError(source + ": no line names each of the columns " + join(columns) + " once");
}

std::string csv_line(std::vector<std::string> cells) {
  for (std::string& cell : cells) {
    if (needs_guard(cell)) cell.insert(0, 1, kGuard);
    if (cell.find_first_of(",\"\r\n") == std::string::npos) continue;
    std::string quoted = "\"";
    for (const char c : cell) quoted.append(c == '"' ? 2 : 1, c);
    cell = quoted + '"';
  }
  return join(cells, ",") + "\n";
}

}  // namespace attn::cli
