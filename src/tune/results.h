// The tuning results that calls on each device use.
#pragma once

#include <map>
#include <memory>
#include <string>

namespace foveate::tune {

// The name of a configuration for each key.
using Results = std::map<std::string, std::string>;

// Null if there are none. A GPU starts with those that are stored for it. They never change: new
// results have a new address.
std::shared_ptr<const Results> results_of(int device);
void set_results(int device, Results results);
// For a caller that reads the file itself, and sets what it finds.
void start_without_results();

// A digest of the device code. Results for other code are not used.
std::string kernel_version();

}  // namespace foveate::tune
