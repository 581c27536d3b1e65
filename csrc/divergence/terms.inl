// What one pair of logits adds to the `DivergenceSums` of its row. V is a number on the GPU and a
// vector on the CPU, and each row's maximum has been subtracted from its logits.

template <class V>
struct DivergenceTerms {
  V input_power, target_power, gap;
};

template <class V>
TORCH_OPS_DEVICE DivergenceTerms<V> divergence_terms(V input, V target) {
  const V power = exponential(target);
  // A token that the target rules out adds nothing, although its logits may be minus infinity.
  return {exponential(input), power, power == 0 ? V{} : power * (target - input)};
}
