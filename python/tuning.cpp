// What the tuner steers calls with.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "python/conversions.h"
#include "src/tune/table.h"

namespace foveate {

void define_tuning(nb::module_& module) {
  using tune::Job;
  using tune::Steering;
  nb::class_<Job>(module, "Job")
      .def_ro("key", &Job::key)
      .def_ro("config", &Job::config)
      .def_ro("candidates", &Job::candidates)
      .def_ro("smaller", &Job::smaller)
      .def_ro("variations", &Job::variations);
  nb::class_<Steering>(module, "Steering")
      .def(nb::init<bool, std::string, std::string, bool>(), nb::kw_only(),
           nb::arg("uses_results") = true, nb::arg("key") = "", nb::arg("trial") = "",
           nb::arg("surveys") = false)
      .def_prop_ro(
          "jobs", [](const Steering& steering) { return steering.jobs; }, nb::rv_policy::move);
  tune::start_without_results();  // The package reads the file, and warns if it is damaged.
  module.def("tuning_file", tune::results_file);
  module.def("tuning_table", [](const nb::bytes& content, const std::vector<tune::Row>& rows) {
    return tune::table_of({content.c_str(), content.size()}, rows);
  });
  module.attr("TABLE_SUFFIX") = tune::kTableSuffix;
  module.def("set_tuning_results", tune::set_results);
  module.attr("KERNEL_VERSION") = tune::kernel_version();
}

}  // namespace foveate
