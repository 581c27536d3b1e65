// The group norm's arithmetic on single elements, which the CPU and CUDA share. V is a number on
// the GPU and a vector on the CPU. Include this file after norm/activation.inl and
// norm/arithmetic.inl, whose functions it calls.

template <bool kSilu, class V>
TORCH_OPS_DEVICE V channel_output(const ChannelAffine<V>& channel, V x) {
  const V y = multiply_add(x - channel.mean, channel.scale, channel.shift);
  return kSilu ? silu(y).value : y;
}

// Turns the output's gradient into the gradient of the value before the activation.
template <bool kSilu, class V>
TORCH_OPS_DEVICE V before_activation(const ChannelAffine<V>& channel, V x, V grad) {
  return kSilu ? grad * silu(channel_output<false>(channel, x)).slope : grad;
}

// Adds one element to a channel's two sums: that of the gradient before the activation, and that of
// the same gradient times x - mean.
template <bool kSilu, class TwoSums, class V>
TORCH_OPS_DEVICE void add_channel_terms(TwoSums& sums, const ChannelAffine<V>& channel, V x,
                                        V grad) {
  add_gradient_terms(sums, before_activation<kSilu>(channel, x, grad), x - channel.mean);
}

template <bool kSilu, class V>
TORCH_OPS_DEVICE V input_gradient(const ChannelAffine<V>& channel, const GroupPull<V>& pull, V x,
                                  V grad) {
  return multiply_add(before_activation<kSilu>(channel, x, grad), channel.scale,
                      -multiply_add(x - channel.mean, pull.slope, pull.offset));
}

// Calls `body` with `args.silu` as a compile-time constant, so that the loops in it have no branch.
template <class Body>
TORCH_OPS_DEVICE void dispatch_silu(const GroupNormProblem& args, Body body) {
  args.silu ? body(std::true_type{}) : body(std::false_type{});
}
