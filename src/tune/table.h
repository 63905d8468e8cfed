// The tuning file's results as lines of text, which the tuner writes beside it so that the library
// needs no JSON parser. The first line is a digest of the file.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "src/tune/results.h"

namespace foveate::tune {

// Where FOVEATE_TUNING_FILE says, or in the cache folder. Empty if there is neither.
std::string results_file();
constexpr const char* kTableSuffix = ".table";

// The device, the kernels' version, the key and the configuration. All are printable.
using Row = std::array<std::string, 4>;
std::string table_of(std::string_view file_content, const std::vector<Row>& rows);

// Those for this GPU and these kernels. If the table is not the file's, it says so and has none.
Results read_table(const std::string& device_name);

}  // namespace foveate::tune
