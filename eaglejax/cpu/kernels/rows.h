// How both products treat the rows of x.
#pragma once

#include "simd.h"
#include "threads.h"

namespace eaglejax {

// Callers pad with rows of zeros at the end, which need no arithmetic.
inline int64_t count_live_rows(const float* x, int64_t rows, int64_t depth) {
  auto is_zero = [](float value) { return value == 0; };
  while (rows > 0 && std::all_of(x + (rows - 1) * depth, x + rows * depth, is_zero)) --rows;
  return rows;
}

// Tiles of equal height: eight rows run faster as 4 + 4 than as 6 + 2.
constexpr int64_t even_height(int64_t rows, int64_t most) {
  return rows ? ceil_div(rows, ceil_div(rows, most)) : 1;
}

template <typename Body>
void for_each_row(int64_t rows, Body body) {
  constexpr int64_t kShare = 16;  // fewer are not worth a thread
  thread_pool->run(ceil_div(rows, kShare), [&](int64_t task) {
    for (int64_t row = task * kShare; row < std::min((task + 1) * kShare, rows); ++row) body(row);
  });
}

}  // namespace eaglejax
