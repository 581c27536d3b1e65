// The CPU kernels of the reductions over segments (segments.h has the terms): the LSQ gradients and
// the observers' ranges.
//
// Each column of a piece has running results of its own. If the run lies across segments, each
// column is a segment. If it lies along one, the columns are merged at the end of the task.

// Steps through the pieces of one task, and holds the two running results of each column.
template <class T>
class PieceIterator {
 public:
  using Real = Compute<T>;
  alignas(kVectorBytes) Real first[kSegmentPiece];
  alignas(kVectorBytes) Real second[kSegmentPiece];
  const int columns;

  PieceIterator(const SegmentTiling& tiling, const SegmentTask& task, Pair<Real> nothing)
      : columns(tiling.across ? task.slot.width : smaller(tiling.run, kSegmentPiece)),
        tiling_(tiling),
        task_(task) {
    for (int i = 0; i < round_up(columns, kLanes<T>); ++i) {
      first[i] = nothing.first;
      second[i] = nothing.second;
    }
  }

  // Calls `body(size)` for each piece. Within `body`, `read` and `write` refer to that piece.
  template <class Body>
  void for_each(Body body) {
    for (int64_t number = task_.first_item; number < task_.end_item; ++number) {
      item_ = tiling_.across ? tiling_.item_at<true>(task_.slot, number)
                             : tiling_.item_at<false>(task_.slot, number);
      size_ = smaller(tiling_.run - item_.column, kSegmentPiece);
      body(size_);
    }
  }

  // Returns the piece's elements. They are used in place if they are adjacent, and otherwise copied
  // to `buffer`.
  const T* read(int role, const void* tensor, T* buffer) const {
    const T* from = static_cast<const T*>(tensor) + offset(role);
    const int64_t stride = tiling_.run_strides[role];
    if (stride == 1) return from;
    for (int i = 0; i < size_; ++i) buffer[i] = from[i * stride];
    return buffer;
  }

  // Calls `fill(elements)`, and stores those elements in the piece of `tensor`. If `tensor` is
  // null, they are discarded.
  template <class Fill>
  void write(void* tensor, Fill fill) const {
    T buffer[kSegmentPiece];
    const int64_t stride = tiling_.run_strides[SegmentLayout::kWritten];
    T* to = tensor ? static_cast<T*>(tensor) + offset(SegmentLayout::kWritten) : buffer;
    fill(stride == 1 ? to : buffer);
    for (int i = 0; tensor && stride != 1 && i < size_; ++i) to[i * stride] = buffer[i];
  }

  // Writes the task's results, one for each segment of its slot.
  template <class Args>
  void hand_in() const {
    for (int i = 0; i < columns; ++i) {
      const Pair<double> column{first[i], second[i]};
      Pair<double>& result = task_.results[tiling_.across ? i : 0];
      result = tiling_.across || i == 0 ? column : Args::merge(result, column);
    }
  }

 private:
  int64_t offset(int role) const {
    return item_.offsets[role] + item_.column * tiling_.run_strides[role];
  }

  const SegmentTiling& tiling_;
  const SegmentTask& task_;
  SegmentTiling::Item item_;
  int size_;
};

__attribute__((flatten)) void quant_gradients(const QuantGradients& args,
                                              const SegmentTiling& tiling,
                                              const SegmentTask& task) {
  dispatch_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Compute<T>;
    using V = Lanes<T>;
    PieceIterator<T> pieces(tiling, task, QuantGradients::nothing<Real>());
    Real scales[kSegmentPiece], zero_points[kSegmentPiece];
    QParams<Real> qparams{};
    for (int i = 0; i < pieces.columns; ++i) {
      if (i < task.slot.width)
        qparams = args.qparams.at<Real>(qparam_offsets(task.slot.segment(tiling, i)));
      scales[i] = qparams.scale;
      zero_points[i] = qparams.zero_point;
    }
    const V quant_min = broadcast<Real>(args.qparams.quant_min);
    const V quant_max = broadcast<Real>(args.qparams.quant_max);
    const Rounding rounding = args.qparams.rounding;
    const uint32_t never_clipped = args.qparams.enabled.is_on() ? 0 : ~0u;
    T input_buffer[kSegmentPiece], grad_buffer[kSegmentPiece];
    pieces.for_each([&](int size) {
      const T* input = pieces.read(SegmentLayout::kInput, args.input, input_buffer);
      const T* grad = pieces.read(SegmentLayout::kGrad, args.grad, grad_buffer);
      pieces.write(args.grad_input, [&](T* grad_input) {
        for_each_vector<T>(size, [&](int64_t i, auto count) {
          const V x = load(input + i, count), g = load(grad + i, count);
          const V scale = load(scales + i, count), zero_point = load(zero_points + i, count);
          const Codes<Real> q(x, scale, zero_point, rounding, quant_min, quant_max);
          const uint32_t passing = equal_lanes(q.clamped, q.unclamped) | never_clipped;
          store_stored(grad_input + i, keep_lanes(load_stored(grad + i, count), passing), count);
          // Lanes past the end were loaded with an input and a scale of zero. Their codes are
          // therefore NaN, and add to neither sum.
          const V steps = q.clamped - zero_point;
          const V residual = fused_multiply_add(steps, scale, -x) * (1 / scale);
          const V slope = q.clamped == q.unclamped ? residual : steps;
          const V counted = q.unclamped == q.unclamped ? g * slope : V{};
          const V clipped = q.clamped < q.unclamped || q.clamped > q.unclamped ? g : V{};
          store(pieces.first + i, load(pieces.first + i, Full{}) + counted, Full{});
          store(pieces.second + i, load(pieces.second + i, Full{}) + clipped, Full{});
        });
      });
    });
    if (args.has_results()) pieces.template hand_in<QuantGradients>();
  });
}

__attribute__((flatten)) void quant_range(const Observation& args, const SegmentTiling& tiling,
                                          const SegmentTask& task) {
  dispatch_floating(args.dtype, [&](auto element) {
    using T = decltype(element);
    using V = Lanes<T>;
    PieceIterator<T> pieces(tiling, task, Observation::nothing<Compute<T>>());
    T buffer[kSegmentPiece];
    pieces.for_each([&](int size) {
      const T* input = pieces.read(SegmentLayout::kInput, args.input, buffer);
      for_each_vector<T>(size, [&](int64_t i, auto count) {
        const V x = load(input + i, count);
        const V low = load(pieces.first + i, Full{}), high = load(pieces.second + i, Full{});
        store(pieces.first + i, x < low || x != x ? x : low, count);
        store(pieces.second + i, x > high || x != x ? x : high, count);
      });
    });
    pieces.template hand_in<Observation>();
  });
}
