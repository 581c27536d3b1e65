// Shares the rows of a KL divergence among the CPU's threads.
#include "core/cpu/launch.h"

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {

void launch(const Divergence& args, Pool pool) {
  pool.parallel_for(args.rows, kGrainElements / args.width,
                    [&](int64_t begin, int64_t end) { kernels().divergence(args, begin, end); });
}

}  // namespace torch_ops::cpu
