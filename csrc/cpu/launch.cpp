// Picks an instruction set, and shares the work out among threads.
#include "cpu/launch.h"

#include <cstdlib>
#include <memory>
#include <new>
#include <string_view>

#include "cpu/kernels.h"

namespace torch_ops::cpu {
namespace {

// Less work than this does not pay for waking a thread.
constexpr int64_t kGrainElements = 32768;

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

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

// Short runs of rows keep the fp32 sums accurate; an equal number a thread keeps all threads busy.
int64_t plan_partial_sums(const NormShape& shape, int64_t threads) {
  constexpr int64_t kRowsPerSum = 32, kMaxSums = 64;
  const int64_t busy_threads =
      std::min(threads, ceil_div(shape.rows * shape.width, kGrainElements));
  const int64_t wanted = std::min(ceil_div(shape.rows, kRowsPerSum), kMaxSums);
  return std::min(shape.rows, round_up(wanted, busy_threads));
}

// Adds `count` partial sums that lie `stride` apart, for the columns [begin, end).
template <class Parameter>
void add_partial_sums(const Compute<Parameter>* partials, int64_t count, int64_t stride,
                      int64_t begin, int64_t end, Parameter* total) {
  constexpr int64_t kColumns = 256;
  for (int64_t first = begin; first < end; first += kColumns) {
    const int64_t columns = std::min(kColumns, end - first);
    double sums[kColumns] = {};
    for (int64_t partial = 0; partial < count; ++partial) {
      for (int64_t i = 0; i < columns; ++i) sums[i] += partials[partial * stride + first + i];
    }
    for (int64_t i = 0; i < columns; ++i) total[first + i] = narrow<Parameter>(sums[i]);
  }
}

template <class Parameter>
void backward_with_parameter_grads(const NormBackward& args, Pool pool) {
  using Real = Compute<Parameter>;
  const int64_t rows = args.shape.rows, width = args.shape.width, stride = 2 * width;
  const int64_t count = plan_partial_sums(args.shape, pool.threads);
  // Aligned, or every vector of sums would straddle two cache lines.
  constexpr int64_t kLine = 64;
  const std::unique_ptr<Real, void (*)(void*)> partials(
      static_cast<Real*>(std::aligned_alloc(kLine, round_up(count * stride * sizeof(Real), kLine))),
      std::free);
  if (!partials) throw std::bad_alloc();

  pool.parallel_for(
      count, kGrainElements * count / (rows * width), [&](int64_t begin, int64_t end) {
        for (int64_t partial = begin; partial < end; ++partial) {
          Real* sums = partials.get() + partial * stride;
          std::fill_n(sums, stride, Real{0});
          kernels().norm_backward(args, rows * partial / count, rows * (partial + 1) / count, sums);
        }
      });
  pool.parallel_for(width, kGrainElements / (2 * count), [&](int64_t begin, int64_t end) {
    const auto add = [&](const Real* sums, void* total) {
      if (total) add_partial_sums(sums, count, stride, begin, end, static_cast<Parameter*>(total));
    };
    add(partials.get(), args.grad_weight);
    add(partials.get() + width, args.grad_bias);
  });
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

void launch(const NormForward& args, Pool pool) {
  pool.parallel_for(args.shape.rows, kGrainElements / args.shape.width,
                    [&](int64_t begin, int64_t end) { kernels().norm_forward(args, begin, end); });
}

void launch(const NormBackward& args, Pool pool) {
  if (args.wants_parameter_grads()) {
    return dispatch_floating(args.shape.parameter, [&](auto parameter) {
      backward_with_parameter_grads<decltype(parameter)>(args, pool);
    });
  }
  pool.parallel_for(
      args.shape.rows, kGrainElements / args.shape.width,
      [&](int64_t begin, int64_t end) { kernels().norm_backward(args, begin, end, nullptr); });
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
