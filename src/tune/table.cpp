#include "src/tune/table.h"

#include <filesystem>
#include <fstream>
#include <iostream>

#include "foveate/context.h"
#include "src/common/text.h"
#include "src/tune/choice.h"

namespace foveate::tune {

std::string results_file() {
  if (const auto chosen = environment("FOVEATE_TUNING_FILE"); !chosen.empty()) {
    return std::string(chosen);
  }
  const std::string folder = cache_folder();
  return folder.empty() ? "" : folder + "/tuning.json";
}

std::string table_of(std::string_view file_content, const std::vector<Row>& rows) {
  std::string table = digest_of(file_content) + "\n";
  for (const Row& row : rows) table += join(row, "\t") + "\n";
  return table;
}

Results read_table(const std::string& device_name) {
  std::error_code missing;
  const std::string file = std::filesystem::canonical(results_file(), missing);
  if (!std::filesystem::is_regular_file(file, missing)) return {};
  std::ifstream table(file + kTableSuffix);
  std::string line;
  std::getline(table, line);
  if (line != digest_of(concat(std::ifstream(file, std::ios::binary).rdbuf()))) {
    std::clog << concat("foveate: the results in ", file, " are not used, since its ", kTableSuffix,
                        " file is missing or out of date. Run: foveate cache merge ", file, "\n");
    return {};
  }
  Results results;
  const std::string version = kernel_version();
  while (std::getline(table, line)) {
    const std::vector<std::string_view> row = split(line, '\t');
    if (row.size() == std::tuple_size_v<Row> && row[0] == device_name && row[1] == version) {
      results[std::string(row[2])] = row[3];
    }
  }
  return results;
}

}  // namespace foveate::tune
