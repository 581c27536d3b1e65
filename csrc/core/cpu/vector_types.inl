// The vectors of an instruction set whose registers hold kVectorBytes.

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Compute<T>);

// One register of T's compute type.
template <class T>
using Lanes = Vector<Compute<T>, kLanes<T>>;

using Floats = Lanes<float>;
using Doubles = Lanes<double>;
using Words = Vector<uint32_t, kLanes<float>>;
using Shorts = Vector<uint16_t, kLanes<float>>;
