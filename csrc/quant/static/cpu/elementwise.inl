// The CPU kernels of static fake quantization's elementwise passes. They work on tiles of kTile
// consecutive elements. A tile's strided elements and its qparams are copied into small dense
// buffers, so that one vector loop serves every layout.

constexpr int kTile = 1024;

// Gives dense access to the elements [begin, begin + size) of a tensor. They are used in place if
// they are adjacent in memory, and otherwise pass through a buffer.
template <class T>
class DenseTile {
 public:
  DenseTile(const void* data, const QuantLayout& layout)
      : data_(static_cast<T*>(const_cast<void*>(data))), layout_(layout) {}

  // Selects a tile, and returns the address at which its elements are to be read or written.
  T* place(int64_t begin, int size) {
    begin_ = begin;
    size_ = size;
    const auto [offsets, length] = layout_.run_within(begin);
    is_buffered_ = layout_.strides(0)[0] != 1 || length < size;
    return is_buffered_ ? buffer_ : data_ + offsets[0];
  }

  const T* read(int64_t begin, int size) {
    const T* tile = place(begin, size);
    move([](T& buffered, const T& stored) { buffered = stored; });
    return tile;
  }

  // Copies the buffer back to the tensor, if the last call of `place` returned the buffer.
  void write() {
    move([](const T& buffered, T& stored) { stored = buffered; });
  }

 private:
  template <class Assign>
  void move(Assign assign) {
    const int64_t stride = layout_.strides(0)[0];
    for (int done = 0; is_buffered_ && done < size_;) {
      const auto [offsets, run_length] = layout_.run_within(begin_ + done);
      const int length = std::min<int64_t>(run_length, size_ - done);
      for (int i = 0; i < length; ++i) assign(buffer_[done + i], data_[offsets[0] + i * stride]);
      done += length;
    }
  }

  T* const data_;
  const QuantLayout& layout_;
  int64_t begin_;
  int size_;
  bool is_buffered_;
  T buffer_[kTile];
};

// Holds a scale and a zero point for each element of a tile.
template <class Real>
class QParamTile {
 public:
  Real scale[kTile], zero_point[kTile];

  QParamTile(const QParamTable& qparams, const QParamMap& map, int64_t count)
      : qparams_(qparams), map_(map), period_(map.period(count)) {}

  void lay_out(int64_t begin, int size) {
    // The previous tile's buffers can be kept if both tiles lie in one segment, or start at the
    // same place in the qparams' period. The key is equal in just those cases.
    const QParamMap::Run first = map_.run_at(begin);
    const bool has_one_qparams = map_.is_constant() && first.length >= size;
    const int64_t key = has_one_qparams ? -begin - first.length : begin % period_;
    if (key == key_) return;
    key_ = key;

    int filled = 0;
    while (filled < size && filled < period_) {
      QParamMap::Run run = map_.run_at(begin + filled);
      const int end = std::min<int64_t>(filled + run.length, size);
      const int sharing = map_.is_constant() ? end - filled : 1;
      for (; filled < end; filled += sharing, run.offsets.advance(1, map_.step())) {
        const QParams<Real> qparams = qparams_.at<Real>(run.offsets);
        for (int i = filled; i < filled + sharing; ++i) {
          scale[i] = qparams.scale;
          zero_point[i] = qparams.zero_point;
        }
      }
    }
    for (; filled < size; ++filled) {
      scale[filled] = scale[filled - period_];
      zero_point[filled] = zero_point[filled - period_];
    }
  }

 private:
  const QParamTable& qparams_;
  const QParamMap& map_;
  const int64_t period_;
  int64_t key_ = INT64_MIN;
};

template <class V>
V round_half_away(V value) {
  const V even = round_even(value), lost = value - even;
  const V tie = value > 0 ? V{} + 0.5f : V{} - 0.5f;
  return lost == tie ? value + tie : even;
}

// The codes of one vector, before and after clipping. The two compare unequal where an element was
// clipped, and also where it is NaN.
template <class Real>
struct Codes {
  using V = Lanes<Real>;
  V unclamped, clamped;

  Codes(V x, V scale, V zero_point, Rounding rounding, V quant_min, V quant_max) {
    if (rounding == Rounding::kTorch) {
      unclamped = round_even(x * (1 / scale)) + zero_point;
    } else if (rounding == Rounding::kFractional) {
      unclamped = round_even(fused_multiply_add(x, 1 / scale, zero_point));
    } else {
      const V steps = x / scale;
      unclamped =
          (rounding == Rounding::kOnnx ? round_even(steps) : round_half_away(steps)) + zero_point;
    }
    clamped = at_most(at_least(unclamped, quant_min), quant_max);
  }
};

// Writes the mask's `count` bits for the vector that starts at element `index`. They fill up to two
// bytes, or only a part of one if a vector has fewer than eight lanes.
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

// Computes (q - zero_point) * scale in double, as torch's CPU kernel does for a floating zero
// point. Torch's CUDA kernel stays in float.
template <class Real>
Lanes<Real> dequantize_in_double(Lanes<Real> q, Lanes<Real> zero_point, Lanes<Real> scale) {
  using Wide = Vector<double, kLanes<Real>>;
  const Wide steps = __builtin_convertvector(q, Wide) - __builtin_convertvector(zero_point, Wide);
  return __builtin_convertvector(steps * __builtin_convertvector(scale, Wide), Lanes<Real>);
}

__attribute__((flatten)) void quant_forward(const QuantForward& args, int64_t begin, int64_t end) {
  dispatch_floating(args.pass.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Compute<T>;
    using V = Lanes<T>;
    const V quant_min = broadcast<Real>(args.qparams.quant_min);
    const V quant_max = broadcast<Real>(args.qparams.quant_max);
    const Rounding rounding = args.qparams.rounding;
    const bool is_enabled = args.qparams.enabled.is_on();
    DenseTile<T> source(args.pass.source, args.pass.source_layout);
    DenseTile<T> destination(args.pass.destination, args.pass.destination_layout);
    QParamTile<Real> qparams(args.qparams, args.map, args.pass.count);
    for (int64_t tile = begin; tile < end; tile += kTile) {
      const int size = std::min<int64_t>(kTile, end - tile);
      const T* input = source.read(tile, size);
      T* output = destination.place(tile, size);
      uint8_t* mask = args.mask ? args.mask + tile / 8 : nullptr;
      if (is_enabled) qparams.lay_out(tile, size);
      for_each_vector<T>(size, [&](int64_t i, auto count) {
        uint32_t inside = ~0u;
        if (is_enabled) {
          const V scale = load(qparams.scale + i, count);
          const V zero_point = load(qparams.zero_point + i, count);
          const Codes<Real> q(load(input + i, count), scale, zero_point, rounding, quant_min,
                              quant_max);
          store(output + i,
                rounding == Rounding::kFractional
                    ? dequantize_in_double<Real>(q.clamped, zero_point, scale)
                    : (q.clamped - zero_point) * scale,
                count);
          inside = equal_lanes(q.clamped, q.unclamped);
        } else {
          store_stored(output + i, load_stored(input + i, count), count);
        }
        if (mask) write_mask_bits<T>(mask, i, inside, lanes_in<T>(count));
      });
      destination.write();
    }
  });
}

__attribute__((flatten)) void quant_backward(const QuantBackward& args, int64_t begin,
                                             int64_t end) {
  dispatch_floating(args.pass.dtype, [&](auto element) {
    using T = decltype(element);
    DenseTile<T> source(args.pass.source, args.pass.source_layout);
    for (int64_t tile = begin; tile < end; tile += kTile) {
      const int size = std::min<int64_t>(kTile, end - tile);
      const T* grad = source.read(tile, size);
      T* grad_input = static_cast<T*>(args.pass.destination) + tile;
      const uint8_t* mask = args.mask + tile / 8;
      for_each_vector<T>(size, [&](int64_t i, auto count) {
        const uint32_t bits = read_mask_bits(mask, i, lanes_in<T>(count));
        store_stored(grad_input + i, keep_lanes(load_stored(grad + i, count), bits), count);
      });
    }
  });
}
