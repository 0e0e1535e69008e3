// How a packed matrix lies in memory. quantised.py and cpu/prepack.py define it.
#pragma once

#include <numeric>

#include "simd.h"

namespace eaglejax::packed {

enum class Code { kInt4, kInt8, kFloat8, kBFloat16 };

constexpr int bits_of(Code code) {
  return code == Code::kInt4 ? 4 : code == Code::kBFloat16 ? 16 : 8;
}

constexpr int kChunk = 128;  // inputs whose integer products cannot overflow 32 bits
constexpr int kPanel = 16;   // outputs

// The same 32-bit word of each row of a panel. A panel is lines of scales, of zeros, and of codes.
struct Line {
  uint32_t words[kPanel];
};

// What the matrices of one call have in common. A group is a multiple of 8 inputs.
struct Format {
  Code code;
  int64_t depth, groups;
  int64_t scale_bytes, zero_bytes;  // of one; 0 if there are none

  int64_t code_bytes() const { return depth * bits_of(code) / 8; }
  int64_t first_zero_line() const { return ceil_div(groups * scale_bytes, 4); }
  int64_t first_code_line() const { return first_zero_line() + ceil_div(groups * zero_bytes, 4); }
  int64_t lines() const { return first_code_line() + code_bytes() / 4; }
  // Inputs that are summed before any scale applies.
  int64_t run() const { return std::gcd<int64_t>(depth / groups, kChunk); }
};

// Either its panels, or its parts as rows.
struct Matrix {
  const Line* panels;
  const uint8_t *scales, *zeros, *codes;
  float* out;  // [rows, columns]
  int64_t columns;
};

// Transposes one panel's rows of a part. Bytes past a row's end or the last row are never used.
inline void turn(const uint8_t* part, int64_t row_bytes, int64_t rows, int64_t panel, Line* to) {
  int64_t end = rows * row_bytes;
  for (int64_t byte = 0; byte < row_bytes; byte += sizeof(Words)) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      int64_t first = (panel * kPanel + lane) * row_bytes + byte;
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i, first += row_bytes) {
        square[i] = load_before<Floats>(part, first, end);
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        std::memcpy(&to[byte / 4 + i].words[lane], &square[i], sizeof(Floats));
      }
    }
  }
}

// `to` has room for kLanes lines more than a panel. Each part overwrites the last one's overrun.
inline void make_panel(const Matrix& matrix, const Format& format, int64_t panel, Line* to) {
  int64_t rows = matrix.columns;
  turn(matrix.scales, format.groups * format.scale_bytes, rows, panel, to);
  turn(matrix.zeros, format.groups * format.zero_bytes, rows, panel, to + format.first_zero_line());
  turn(matrix.codes, format.code_bytes(), rows, panel, to + format.first_code_line());
}

}  // namespace eaglejax::packed
