// Makes a list of recorded calls again, with no Python between them. recording.py writes the list.
#include "simd.h"

namespace {

constexpr int WORDS = 32, DOUBLES = 8;

// The same fields as _CALL in recording.py. `words` are the integers and the pointers, in the order of the arguments.
struct Call {
  void (*kernel)();
  Index words[WORDS];
  double doubles[DOUBLES];
};

// On x86-64 and on 64-bit Arm, up to eight doubles travel in registers of their own, wherever they stand among the
// words, and a function ignores any arguments after its last. So this one signature serves every kernel.
template <size_t... W, size_t... D>
void make(const Call& call, Index rows, std::index_sequence<W...>, std::index_sequence<D...>) {
  using Kernel = void (*)(Index, decltype(Index(W))..., decltype(double(D))...);
  reinterpret_cast<Kernel>(call.kernel)(rows, call.words[1 + W]..., call.doubles[D]...);
}

}  // namespace

// `rows` takes the place of each call's first argument.
EXPORT void replay(Index rows, const Call* calls, Index count) {
  for (Index i = 0; i < count; ++i) make(calls[i], rows, std::make_index_sequence<WORDS - 1>{}, std::make_index_sequence<DOUBLES>{});
}
