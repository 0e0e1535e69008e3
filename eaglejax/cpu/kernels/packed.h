// x @ w.T on packed weights as they are stored, [out, in]; eaglejax/packed.py defines them.
//
// A block of outputs is transposed into the first-level cache, a chunk of inputs at a time. Each
// lane then holds one output, so a group's scale costs one multiplication for all its weights.
// As in product.h, a row's result does not depend on the other rows or on the threads.
#pragma once

#include <memory>
#include <numeric>
#include <vector>

#include "arithmetic.h"
#include "rows.h"
#include "threads.h"

#ifndef PF
#define PF 2
#endif

namespace eaglejax::packed {

constexpr int kChunk = 128;  // inputs. Their integer products cannot overflow 32 bits.
constexpr int kPanels = 2, kBlock = kPanels * kLanes;  // outputs
constexpr int kHeight = kLanes == 16 ? 8 : 6;          // rows whose sums stay in registers
constexpr int kBand = 128;                             // rows that share one unpacking

struct Matrix {
  const uint8_t* codes;  // [columns, depth * bits / 8]
  const void* scales;    // [columns, groups]
  const int8_t* zeros;   // likewise, or null
  bool has_narrow_scales;
  float* out;  // [rows, columns]
  int64_t columns;
};

// What the matrices of one call have in common. A group is a multiple of 8 inputs.
struct Format {
  Code code;
  int64_t depth, group;

  int64_t row_bytes() const { return depth * bits_of(code) / 8; }
  int64_t groups() const { return depth / group; }
  // Inputs that are summed before any scale applies.
  int64_t run() const { return std::gcd<int64_t>(group, kChunk); }
};

// The rows of x, as [chunk, row, kChunk], and a scale for each run of each row.
template <typename Arithmetic>
struct Inputs {
  Inputs(const float* x, int64_t rows, const Format& format)
      : rows(rows),
        runs(kChunk / format.run()),
        values(new typename Arithmetic::Input[ceil_div(format.depth, kChunk) * rows * kChunk]),
        scales(new float[ceil_div(format.depth, kChunk) * rows * runs]) {
    int64_t run = format.run();
    for_each_row(rows, [&](int64_t row) {
      for (int64_t k = 0, place = row; k < format.depth; place += rows) {
        for (int64_t i = 0; i < runs && k < format.depth; ++i, k += run) {
          auto* to = &values[place * kChunk + i * run];
          scales[place * runs + i] = Arithmetic::hold(x + row * format.depth + k, run, format.code, to);
        }
      }
    });
  }

  int64_t rows, runs;
  std::unique_ptr<typename Arithmetic::Input[]> values;
  std::unique_ptr<float[]> scales;
};

// One thread's work on blocks of a matrix, for a band of rows.
template <typename Arithmetic>
class BlockProduct {
 public:
  BlockProduct(const Inputs<Arithmetic>& inputs, const Format& format, const Matrix& matrix,
               int64_t top, int64_t rows)
      : inputs_(inputs), format_(format), matrix_(matrix), top_(top), rows_(rows),
        run_(format.run()), groups_(format.groups()),
        height_(even_height(rows, kHeight)),
        scales_(new Floats[2 * (groups_ + kLanes) * kPanels]),
        zeros_(&scales_[(groups_ + kLanes) * kPanels]) {}

  void run(int64_t column) {
    if (matrix_.has_narrow_scales) {
      turn(static_cast<const BFloat16*>(matrix_.scales), column, scales_.get());
    } else {
      turn(static_cast<const float*>(matrix_.scales), column, scales_.get());
    }
    if (matrix_.zeros) turn(matrix_.zeros, column, zeros_);
    std::fill_n(sums_[0], rows_ * kPanels, Floats{});
    ahead_ = uintptr_t(matrix_.codes) + (column + kBlock) * format_.row_bytes();
    for (int64_t k = 0; k < format_.depth; k += kChunk) {
      int64_t count = std::min<int64_t>(kChunk, format_.depth - k);
      for (int64_t i = 0; i * run_ < count; ++i) group_of_[i] = uint32_t(k + i * run_) / uint32_t(format_.group);
      unpack(column, k, count);
      for (int64_t row = 0; row < rows_; row += height_) {
        with_constant_height<kHeight>(std::min(height_, rows_ - row), [&](auto height) {
          multiply<height>(row, k / kChunk, count);
        });
      }
    }
    int64_t width = std::min<int64_t>(kBlock, matrix_.columns - column);
    for (int64_t row = 0; row < rows_; ++row) {
      float* to = matrix_.out + (top_ + row) * matrix_.columns + column;
      if (width == kBlock) std::memcpy(to, sums_[row], sizeof sums_[row]);  // stores, not a call
      else std::memcpy(to, sums_[row], width * sizeof(float));
    }
  }

 private:
  static constexpr int kDepth = Arithmetic::kDepth;

  static INLINE Floats as_lanes(const float* scales) { return widen(scales); }
  static INLINE Floats as_lanes(const BFloat16* scales) { return widen(scales); }
  static INLINE Floats as_lanes(const uint8_t* codes) { return load<Floats>(codes); }
  static INLINE Floats as_lanes(const int8_t* zeros) {
    return Floats(__builtin_convertvector(load<Bytes>(zeros), Ints));
  }

  // A vector from each of kLanes rows of an array, transposed. Past its end lie zeros.
  template <typename Element>
  INLINE void load_square(const Element* array, int64_t width, int64_t row, int64_t offset,
                          Floats (&square)[kLanes]) const {
    constexpr int64_t kMost = sizeof(Floats) / sizeof(Element);
    int64_t first = row * width + offset, end = matrix_.columns * width;
    const Element* from = array + first;
    Element padded[kLanes * kMost];
    if (__builtin_expect(first + (kLanes - 1) * width + kMost > end, false)) {
      std::fill_n(padded, kLanes * kMost, 0);
      for (int64_t i = 0; i < kLanes && first < end; ++i, first += width) {
        std::copy_n(array + first, std::min(kMost, end - first), padded + i * kMost);
      }
      from = padded, width = kMost;
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = as_lanes(from + i * width);
    transpose(square);
  }

  // A block's scales or zeros, as [group, panel].
  template <typename Element>
  void turn(const Element* array, int64_t column, Floats* to) const {
    int64_t bytes = kBlock * groups_ * sizeof(Element);
    uintptr_t next = uintptr_t(array + column * groups_) + bytes;
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(next + byte);
    for (int panel = 0; panel < kPanels; ++panel) {
      for (int64_t group = 0; group < groups_; group += kLanes) {
        Floats square[kLanes];
        load_square(array, groups_, column + panel * kLanes, group, square);
        UNROLL for (int i = 0; i < kLanes; ++i) to[(group + i) * kPanels + panel] = square[i];
      }
    }
  }

  void unpack(int64_t column, int64_t k, int64_t count) {
    bool is_offset = matrix_.zeros;
    if (format_.code == Code::kInt4) {
      is_offset ? unpack<Code::kInt4, true>(column, k, count) : unpack<Code::kInt4, false>(column, k, count);
    } else if (format_.code == Code::kInt8) {
      is_offset ? unpack<Code::kInt8, true>(column, k, count) : unpack<Code::kInt8, false>(column, k, count);
    } else {
      unpack<Code::kFloat8, false>(column, k, count);
    }
  }

  template <Code kCode, bool kIsOffset>
  __attribute__((noinline)) void unpack(int64_t column, int64_t k, int64_t count) {
    constexpr int kInWord = 32 / bits_of(kCode), kParts = kInWord / kDepth;
    int64_t row_bytes = format_.row_bytes();
    int shift = __builtin_ctz(run_);
    for (int panel = 0; panel < kPanels; ++panel) {
      for (int first = 0; first < count; first += kLanes * kInWord) {
        Floats square[kLanes];
        int64_t offset = (k + first) * bits_of(kCode) / 8;
        load_square(matrix_.codes, row_bytes, column + panel * kLanes, offset, square);
#if PF == 0
        UNROLL for (int i = 0; i < kLanes; ++i) prefetch(ahead_ + (panel * kLanes + i) * row_bytes + offset);
#elif PF == 1
        UNROLL for (int i = 0; i < kLanes; ++i) prefetch(ahead_ + i * 64);
        ahead_ += kLanes * 64;
#elif PF == 3
        UNROLL for (int i = 0; i < kLanes; ++i) prefetch(ahead_ + (i % 4) * 8 * row_bytes + i / 4 * 64);
        ahead_ += kLanes * 16;
#endif
        UNROLL for (int i = 0; i < kLanes; ++i) {
          int input = first + i * kInWord;
          Ints zeros = {};
          if (kIsOffset && input < count) zeros = Ints(zeros_[group_of_[input >> shift] * kPanels + panel]);
          UNROLL for (int part = 0; part < kParts; ++part) {
            weights_[input / kDepth + part][panel] =
                Arithmetic::template unpack<kCode>(Words(square[i]), part, zeros);
          }
        }
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void multiply(int64_t row, int64_t chunk, int64_t count) {
    int64_t place = chunk * inputs_.rows + top_ + row, runs = inputs_.runs, steps = run_ / kDepth;
    const auto* x = &inputs_.values[place * kChunk];
    const float* x_scales = &inputs_.scales[place * runs];
    const auto* weights = weights_;
    for (int64_t i = 0; i * run_ < count; ++i) {
      typename Arithmetic::Sum sums[kRows * kPanels];
      for (int64_t step = 0; step < steps; ++step, x += kDepth, ++weights) {
#if PF == 2
        if (row == 0) { prefetch(ahead_); ahead_ += 64; }
#endif
        Words own[kPanels];
        UNROLL for (int p = 0; p < kPanels; ++p) own[p] = in_register((*weights)[p]);
        UNROLL for (int r = 0; r < kRows; ++r) {
          Words inputs = in_register(Words{} + load<uint32_t>(x + r * kChunk));
          UNROLL for (int p = 0; p < kPanels; ++p) sums[r * kPanels + p].add(own[p], inputs);
        }
      }
      Floats scales[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) scales[p] = scales_[group_of_[i] * kPanels + p];
      UNROLL for (int r = 0; r < kRows; ++r) {
        float x_scale = x_scales[r * runs + i];
        UNROLL for (int p = 0; p < kPanels; ++p) {
          sums_[row + r][p] += sums[r * kPanels + p].value() * (scales[p] * x_scale);
        }
      }
    }
  }

  const Inputs<Arithmetic>& inputs_;
  const Format format_;
  const Matrix matrix_;
  const int64_t top_, rows_, run_, groups_, height_;
  std::unique_ptr<Floats[]> scales_;
  Floats* zeros_;
  uintptr_t ahead_;
  int64_t group_of_[kChunk / 8];  // each run of the chunk
  Words weights_[kChunk / kDepth][kPanels];
  Floats sums_[kBand][kPanels];
};

template <typename Arithmetic>
void project(const float* x, int64_t rows, const Format& format, const std::vector<Matrix>& matrices) {
  constexpr int64_t kStripBytes = 32 << 10;
  struct Strip {
    const Matrix* matrix;
    int64_t begin, end;
  };
  int64_t live = count_live_rows(x, rows, format.depth);
  int64_t width = kBlock * ceil_div(kStripBytes, kBlock * format.row_bytes());
  std::vector<Strip> strips;
  for (const Matrix& m : matrices) {
    std::fill(m.out + live * m.columns, m.out + rows * m.columns, 0.f);
    for (int64_t column = 0; column < m.columns; column += width) {
      strips.push_back({&m, column, std::min(column + width, m.columns)});
    }
  }
  Inputs<Arithmetic> inputs(x, live, format);
  int64_t band = even_height(live, kBand);
  thread_pool->run(ceil_div(live, band) * strips.size(), [&](int64_t task) {
    const Strip& strip = strips[task % strips.size()];
    int64_t top = task / strips.size() * band;
    BlockProduct<Arithmetic> product(inputs, format, *strip.matrix, top, std::min(band, live - top));
    for (int64_t column = strip.begin; column < strip.end; column += kBlock) product.run(column);
  });
}

}  // namespace eaglejax::packed
