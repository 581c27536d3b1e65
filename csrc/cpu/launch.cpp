// Picks an instruction set, and shares elementwise work out among threads.
#include "cpu/launch.h"

#include <cstdlib>
#include <string_view>

#include "cpu/kernels.h"

namespace torch_ops::cpu {
namespace {

const Kernels& choose_kernels() {
#ifdef __x86_64__
  // Torch's own switch for holding its kernels to an older instruction set.
  const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = variable ? variable : "";
  // No processor has AVX2 without F16C, which older compilers cannot ask for.
  if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 && limit != "avx2" ? avx512::kKernels : avx2::kKernels;
  }
#endif
  return portable::kKernels;
}

// Threads must not share a mask byte, and should not share a cache line of them.
template <class Args>
void launch_elementwise(const Args& args, Pool pool,
                        void (*kernel)(const Args&, int64_t, int64_t)) {
  constexpr int64_t kUnit = 512;
  const int64_t count = args.pass.count;
  pool.parallel_for(ceil_div(count, kUnit), kGrainElements / kUnit,
                    [&](int64_t begin, int64_t end) {
                      kernel(args, begin * kUnit, std::min(end * kUnit, count));
                    });
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

void launch(const QuantForward& args, Pool pool) {
  launch_elementwise(args, pool, kernels().quant_forward);
}

void launch(const QuantBackward& args, Pool pool) {
  launch_elementwise(args, pool, kernels().quant_backward);
}

const char* instruction_set() {
  return kernels().name;
}

}  // namespace torch_ops::cpu
