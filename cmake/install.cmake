# The component "cpp": the library, its headers, and what find_package(foveate) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveate)
# Every release keeps the programs of earlier ones working.
write_basic_package_version_file(foveate-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS foveate EXPORT foveate-targets
        ARCHIVE COMPONENT cpp FILE_SET HEADERS COMPONENT cpp)
install(EXPORT foveate-targets NAMESPACE foveate:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES cmake/foveate-config.cmake ${PROJECT_BINARY_DIR}/foveate-config-version.cmake
        DESTINATION ${package_folder} COMPONENT cpp)
