// Which sets of kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace moe {

struct Path {
  std::string name;
  Kernels kernels;
};

// The best comes last.
const std::vector<Path>& available_paths();

}  // namespace moe
