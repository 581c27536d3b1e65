// The vector types of one instruction set. The isa_*.cpp file that includes this one first defines
// kVectorBytes, the size of its registers.

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Compute<T>);

// A vector that fills one register with values of T's compute type.
template <class T>
using Lanes = Vector<Compute<T>, kLanes<T>>;

using Floats = Lanes<float>;
using Doubles = Lanes<double>;
using Words = Vector<uint32_t, kLanes<float>>;
using Shorts = Vector<uint16_t, kLanes<float>>;
