// Fake quantization, a tile at a time. A strided source and the channels' grids are laid out
// densely in small buffers first, so that one vector loop serves every case.

constexpr int kTile = 1024;

// The source's elements [begin, begin + size), in place if they are dense and in `buffer` if not.
template <class T>
const T* source_tile(const QuantPass& pass, int64_t begin, int size, T* buffer) {
  const T* source = static_cast<const T*>(pass.source);
  const int64_t stride = pass.source_layout.strides(0)[0];
  for (int filled = 0; filled < size;) {
    const auto [offsets, run_length] = pass.source_layout.run_at(begin + filled);
    const int length = std::min<int64_t>(run_length, size - filled);
    if (stride == 1 && length == size) return source + offsets[0];
    for (int i = 0; i < length; ++i) buffer[filled + i] = source[offsets[0] + i * stride];
    filled += length;
  }
  return buffer;
}

// The grid of each element of a tile.
template <class Real>
class GridTile {
 public:
  Real scale[kTile], zero_point[kTile];

  void lay_out(const Grids& grids, int64_t begin, int size) {
    Grids::Position position = grids.locate(begin);
    // Within one channel, or where the channels' period divides a tile, tiles repeat.
    const Grids::Position start{position.channel, std::min<int64_t>(position.left, kTile)};
    if (start.channel == start_.channel && start.left == start_.left) return;
    start_ = start;

    const int64_t period = grids.run.divisor() * grids.channels.divisor();
    int filled = 0;
    for (; filled < size && filled < period; position = grids.next_run(position)) {
      const Grid<Real> grid = grids.at<Real>(position.channel);
      const int end = std::min<int64_t>(filled + position.left, size);
      for (; filled < end; ++filled) {
        scale[filled] = grid.scale;
        zero_point[filled] = grid.zero_point;
      }
    }
    for (; filled < size; ++filled) {
      scale[filled] = scale[filled - period];
      zero_point[filled] = zero_point[filled - period];
    }
  }

 private:
  Grids::Position start_{-1, 0};
};

// The `count` bits of the vector at `index`: two bytes, one byte or a part of one.
template <class T>
void write_mask_bits(uint8_t* mask, int64_t index, uint32_t bits, int count) {
  bits &= (1u << count) - 1;
  uint8_t* byte = mask + index / 8;
  if constexpr (kLanes<T> < 8) {
    *byte = index % 8 == 0 ? bits : *byte | bits << index % 8;
  } else {
    byte[0] = bits;
    if (count > 8) byte[1] = bits >> 8;
  }
}

inline uint32_t read_mask_bits(const uint8_t* mask, int64_t index, int count) {
  const uint8_t* byte = mask + index / 8;
  return count > 8 ? byte[0] | byte[1] << 8 : byte[0] >> index % 8;
}

// What torch's CPU kernel does with a floating zero point. Its CUDA kernel stays in float.
template <class Real>
Lanes<Real> dequantize_in_double(Lanes<Real> q, Lanes<Real> zero_point, Lanes<Real> scale) {
  using Wide = Vector<double, kLanes<Real>>;
  const Wide steps = __builtin_convertvector(q, Wide) - __builtin_convertvector(zero_point, Wide);
  return __builtin_convertvector(steps * __builtin_convertvector(scale, Wide), Lanes<Real>);
}

template <class T>
__attribute__((flatten)) void quant_forward_range(const QuantForward& args, int64_t begin,
                                                  int64_t end) {
  using Real = Compute<T>;
  using V = Lanes<T>;
  const V quant_min = broadcast<Real>(args.grids.quant_min);
  const V quant_max = broadcast<Real>(args.grids.quant_max);
  const bool fractional_zero_point = args.grids.fractional_zero_point;
  T buffer[kTile];
  GridTile<Real> grids;
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const int size = std::min<int64_t>(kTile, end - tile);
    const T* input = source_tile(args.pass, tile, size, buffer);
    T* output = static_cast<T*>(args.pass.destination) + tile;
    uint8_t* mask = args.mask ? args.mask + tile / 8 : nullptr;
    grids.lay_out(args.grids, tile, size);
    for_each_vector<T>(size, [&](int64_t i, auto count) {
      const V x = load(input + i, count);
      const V scale = load(grids.scale + i, count);
      const V zero_point = load(grids.zero_point + i, count);
      const V q = fractional_zero_point ? round_even(fused_multiply_add(x, 1 / scale, zero_point))
                                        : round_even(x * (1 / scale)) + zero_point;
      // In this order a NaN fails both comparisons and stays.
      const V raised = q < quant_min ? quant_min : q;
      const V clamped = raised > quant_max ? quant_max : raised;
      store(output + i,
            fractional_zero_point ? dequantize_in_double<Real>(clamped, zero_point, scale)
                                  : (clamped - zero_point) * scale,
            count);
      if (mask) write_mask_bits<T>(mask, i, equal_lanes(clamped, q), lanes_in<T>(count));
    });
  }
}

template <class T>
__attribute__((flatten)) void quant_backward_range(const QuantBackward& args, int64_t begin,
                                                   int64_t end) {
  T buffer[kTile];
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const int size = std::min<int64_t>(kTile, end - tile);
    const T* grad = source_tile(args.pass, tile, size, buffer);
    T* grad_input = static_cast<T*>(args.pass.destination) + tile;
    const uint8_t* mask = args.mask + tile / 8;
    for_each_vector<T>(size, [&](int64_t i, auto count) {
      const uint32_t bits = read_mask_bits(mask, i, lanes_in<T>(count));
      store_stored(grad_input + i, keep_lanes(load_stored(grad + i, count), bits), count);
    });
  }
}

void quant_forward(const QuantForward& args, int64_t begin, int64_t end) {
  dispatch_floating(args.pass.dtype, [&](auto element) {
    quant_forward_range<decltype(element)>(args, begin, end);
  });
}

void quant_backward(const QuantBackward& args, int64_t begin, int64_t end) {
  dispatch_floating(args.pass.dtype, [&](auto element) {
    quant_backward_range<decltype(element)>(args, begin, end);
  });
}
