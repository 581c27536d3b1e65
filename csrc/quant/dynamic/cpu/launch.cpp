// Shares the groups of a dynamic scheme among the CPU's threads.
#include "core/cpu/launch.h"

#include <vector>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {

bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout, Pool pool) {
  // The CPU has no kernel for both stages at once, so the caller launches them one after the other.
  if (scheme.after_float8) return false;
  const int64_t size = layout.members * layout.rows;
  int64_t scratch_bytes = 0;
  for (int role = 0; role < GroupLayout::kNumber; ++role) {
    if (!layout.is_adjacent(role)) scratch_bytes += size * element_bytes(pass.dtype);
  }
  const int64_t grain = ceil_div(kGrainElements, size);
  const auto kernel = scheme.searches ? kernels().search_pass : kernels().scheme_pass;
  pool.parallel_for(layout.count, grain, [&](int64_t begin, int64_t end) {
    std::vector<double> scratch(ceil_div(scratch_bytes, sizeof(double)));
    kernel(pass, scheme, layout, begin, end, scratch.empty() ? nullptr : scratch.data());
  });
  return true;
}

}  // namespace torch_ops::cpu
