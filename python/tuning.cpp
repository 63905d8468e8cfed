// What the tuner steers calls with.
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "python/conversions.h"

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
  module.def("set_tuning_results", tune::set_results);
  module.attr("KERNEL_VERSION") = tune::kernel_version();
}

}  // namespace foveate
