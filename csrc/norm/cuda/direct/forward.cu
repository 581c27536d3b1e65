// Instantiates and launches the direct forward kernels for the plain norms, with or without a fused
// add. row.cuh has their loads and stores.
#include "norm/cuda/direct/row.cuh"

namespace torch_ops::cuda {
namespace {

template <class In, class Out, class Parameter>
bool try_plain(const NormCall<NormForward>& call) {
  constexpr int N = kPackSize<In, Out>;
  return try_direct_forward<N, Parameter, false>(
      call, [&](const ForwardPlan& plan, int64_t tiles, const auto& rows) {
        const auto run = [&](auto packs, auto clustered) {
          launch_forward<DirectRow<In, Out, Parameter, packs.value, clustered.value>>(
              call, plan, tiles, {plan.block_packs * N, rows});
        };
        if (plan.cluster_blocks > 1) {
          dispatch_constant<6, 8>(plan.packs_per_thread,
                                  [&](auto packs) { run(packs, std::true_type{}); });
        } else {
          dispatch_constant<2, 3, 4, 5, 6, 7, 8>(
              plan.packs_per_thread, [&](auto packs) { run(packs, std::false_type{}); });
        }
      });
}

// Says which combinations of types have a direct kernel. If the addend has the input's type, or
// there is none, the parameters must be at least as wide as the input. If a 16-bit addend is added
// to a float32 input, the output and the parameters must each be float32 or of the addend's type.
template <class In, class Addend, class Out, class Parameter>
constexpr bool kIsBuilt =
    sizeof(Addend) == sizeof(In) ? sizeof(Parameter) >= sizeof(In)
                                 : (sizeof(Out) > 2 || std::is_same_v<Out, Addend>) &&
                                       (sizeof(Parameter) > 2 || std::is_same_v<Parameter, Addend>);

}  // namespace

bool try_direct(const NormCall<NormForward>& call) {
  const NormTensor& addend = call.args.tensors[NormForward::kAddend];
  bool launched = false;
  dispatch_norm_with_parameter(call.args, NormForward::kOutput, [&](auto in, auto out, auto param) {
    using In = decltype(in);
    using Out = decltype(out);
    using Parameter = decltype(param);
    dispatch_addend<In>(addend.dtype, [&](auto type) {
      if constexpr (kIsBuilt<In, decltype(type), Out, Parameter>) {
        if (addend)
          launched = try_fused_forward<In, Out, Parameter, AddResidual, decltype(type)>(call);
      }
    });
    if constexpr (kIsBuilt<In, In, Out, Parameter>) {
      if (!addend) launched = try_plain<In, Out, Parameter>(call);
    }
  });
  return launched;
}

}  // namespace torch_ops::cuda
