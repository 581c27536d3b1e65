// Chooses, at run time, the instruction set whose kernels this process uses.
#include <cstdlib>
#include <string_view>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {
namespace {

const Kernels& choose_kernels() {
#ifdef __x86_64__
  // This variable limits torch's own kernels to an older instruction set, so ours obey it too.
  const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = variable ? variable : "";
  // The kernels also need F16C, which older compilers cannot test for. Every processor with AVX2
  // has it.
  if (limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 && limit != "avx2" ? avx512::kKernels : avx2::kKernels;
  }
#endif
  return portable::kKernels;
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

}  // namespace torch_ops::cpu
