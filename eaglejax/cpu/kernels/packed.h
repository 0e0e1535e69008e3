// x @ w.T on packed weights, two panels at a time. A matrix that is stored as rows is turned into
// panels on the way.
//
// Each lane holds one output, so a group's scale costs one multiplication for all its weights.
// As in product.h, a row's result does not depend on the other rows or on the threads.
#pragma once

#include <memory>
#include <vector>

#include "arithmetic.h"
#include "format.h"
#include "rows.h"
#include "threads.h"

namespace eaglejax::packed {

// The rows of x, as the tiles read them.
template <typename Arithmetic>
struct Inputs {
  Inputs(const float* x, int64_t rows, const Format& format)
      : rows(rows),
        values(new typename Arithmetic::Input[ceil_div(format.depth, kChunk) * rows * kChunk]),
        scales(new float[format.depth / format.run() * rows]),
        sums(format.zero_bytes ? format.depth / format.run() * rows : 0) {
    int64_t run = format.run();
    for_each_row(rows, [&](int64_t row) {
      for (int64_t k = 0, place = row; k < format.depth; k += run, place += rows) {
        auto* held = at(row, k);
        scales[place] = Arithmetic::hold(x + row * format.depth + k, run, format.code, held);
        if (!sums.empty()) sums[place] = scales[place] * std::reduce(held, held + run, *held * 0);
      }
    });
  }

  auto* at(int64_t row, uint64_t k) const {
    return &values[(k / kChunk * rows + row) * kChunk + k % kChunk];
  }

  int64_t rows;
  std::unique_ptr<typename Arithmetic::Input[]> values;  // [chunk, row, kChunk]
  std::unique_ptr<float[]> scales;                       // [run, row]
  std::vector<float> sums;                               // likewise, if there are zero points
};

template <typename Arithmetic, Code kCode>
class Product {
 public:
  Product(const float* x, int64_t rows, const Format& format)
      : format_(format),
        rows_(rows),
        first_code_line_(format.first_code_line()),
        run_(format.run()),
        runs_in_group_(format.depth / format.groups / run_),
        inputs_(x, count_live_rows(x, rows, format.depth), format) {}

  void run(const std::vector<Matrix>& matrices) const {
    struct Pair {
      const Matrix* matrix;
      int64_t index;
    };
    int64_t live = inputs_.rows;
    std::vector<Pair> pairs;
    for (const Matrix& m : matrices) {
      std::fill(m.out + live * m.columns, m.out + rows_ * m.columns, 0.f);
      for (int64_t i = 0; i < ceil_div(m.columns, kWidth * kPanel); ++i) pairs.push_back({&m, i});
    }
    // A band of rows stays in the second-level cache while all the weights pass by.
    int64_t tile_bytes = kHeight * format_.depth * sizeof(typename Arithmetic::Input);
    int64_t band = even_height(live, kHeight * ceil_div(kBandBytes, tile_bytes));
    thread_pool->run(ceil_div(live, band) * pairs.size(), [&](int64_t task) {
      const Pair& pair = pairs[task % pairs.size()];
      int64_t top = task / pairs.size() * band;
      multiply_pair(*pair.matrix, pair.index, top, std::min(top + band, live));
    });
  }

 private:
  // A tile of sums. Integer codes seldom meet float inputs, and each height takes time to compile.
  static constexpr bool kIsRare = !Arithmetic::kIsScaled && kCode < Code::kFloat8;
  static constexpr int kWidth = 2, kHeight = kIsRare ? 4 : kLanes == 16 ? 12 : 6;
  static constexpr int kInWord = 32 / bits_of(kCode), kDepth = Arithmetic::kDepth;
  static constexpr int64_t kBandBytes = 256 << 10, kPrefetchBytes = 4096;

  struct Tile {
    const Line* panels[kWidth];
    int64_t columns[kWidth];
    uintptr_t ahead[kWidth];  // what to prefetch next
    int64_t pace;             // bytes of that for each line
    int lane;                 // the first, within the panels
  };

  // The two panels lie half the matrix apart: a core reads memory faster from several places.
  void multiply_pair(const Matrix& m, int64_t index, int64_t top, int64_t bottom) const {
    int64_t height = even_height(bottom - top, kHeight), count = ceil_div(m.columns, kPanel);
    // The passes over a panel share out the prefetching of the next, so memory never idles.
    int64_t passes = ceil_div(bottom - top, height) * (kPanel / kLanes), lines = format_.lines();
    Tile tile{.pace = ceil_div(sizeof(Line), passes)};
    for (int i = 0; i < kWidth; ++i) {
      int64_t other = index + i * ceil_div(count, kWidth), panel = other < count ? other : index;
      tile.columns[i] = panel * kPanel;
      if (m.panels) {
        tile.panels[i] = m.panels + panel * lines;
        tile.ahead[i] = uintptr_t(tile.panels[i] + lines) - lines * tile.pace + kPrefetchBytes;
      } else {
        thread_local std::vector<Line> turned[kWidth];
        turned[i].resize(lines + kLanes);
        make_panel(m, format_, panel, turned[i].data());
        tile.panels[i] = turned[i].data();
        tile.ahead[i] = uintptr_t(m.codes) + (panel + 1) * kPanel * format_.code_bytes();
      }
    }
    for (; tile.lane < kPanel; tile.lane += kLanes) {
      for (int64_t row = top; row < bottom; row += height) {
        multiply_tile(m, tile, row, std::min(height, bottom - row));
        for (uintptr_t& ahead : tile.ahead) ahead += lines * tile.pace;
      }
    }
  }

  void multiply_tile(const Matrix& m, const Tile& tile, int64_t top, int64_t rows) const {
    for (int64_t line = 0; line < first_code_line_; ++line) look_ahead(tile, line);
    Floats totals[kHeight][kWidth];
    with_constant_height<kHeight>(rows, [&](auto height) { sum_runs<height>(tile, top, totals); });
    if (format_.zero_bytes) take_off_zeros(tile, top, rows, totals);
    for (int64_t r = 0; r < rows; ++r) {
      float* out = m.out + (top + r) * m.columns;
      UNROLL for (int c = 0; c < kWidth; ++c) {
        store_before(totals[r][c], out, tile.columns[c] + tile.lane, m.columns);
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void sum_runs(const Tile tile, int64_t top,
                                          Floats (*__restrict totals)[kWidth]) const {
    typename Arithmetic::Sum sums[kRows][kWidth];
    UNROLL for (int i = 0; i < kRows * kWidth; ++i) totals[i / kWidth][i % kWidth] = Floats{};
    const float* x_scales = &inputs_.scales[top];
    int64_t line = first_code_line_, group = 0, left = runs_in_group_;
    for (int64_t k = 0; k < format_.depth; k += run_, x_scales += inputs_.rows) {
      UNROLL for (int i = 0; i < kRows * kWidth; ++i) sums[i / kWidth][i % kWidth].clear();
      const auto *x = inputs_.at(top, k), *end = x + run_;
      do {
        look_ahead(tile, line);
        accumulate<kRows>(sums, x, tile, line++);
      } while ((x += kInWord) < end);
      Floats scales[kWidth];
      UNROLL for (int c = 0; c < kWidth; ++c) scales[c] = scales_of(tile, c, group);
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int c = 0; c < kWidth; ++c) {
          Floats scale = Arithmetic::kIsScaled ? scales[c] * x_scales[r] : scales[c];
          totals[r][c] += sums[r][c].value() * scale;
        }
      }
      if (--left == 0) ++group, left = runs_in_group_;
    }
  }

  // (codes - zero) . x is codes . x less zero times the sum of x.
  void take_off_zeros(const Tile& tile, int64_t top, int64_t rows, Floats (*totals)[kWidth]) const {
    const float* sums = &inputs_.sums[top];
    for (int64_t group = 0; group < format_.groups; ++group) {
      for (int64_t i = 0; i < runs_in_group_; ++i, sums += inputs_.rows) {
        UNROLL for (int c = 0; c < kWidth; ++c) {
          Floats offsets = scales_of(tile, c, group) * zeros_of(tile, c, group);
          for (int64_t r = 0; r < rows; ++r) totals[r][c] -= offsets * sums[r];
        }
      }
    }
  }

  template <int kRows>
  static INLINE void accumulate(typename Arithmetic::Sum (&sums)[kRows][kWidth],
                                const typename Arithmetic::Input* x, const Tile& tile,
                                int64_t line) {
    UNROLL for (int part = 0; part < kInWord / kDepth; ++part) {
      Words weights[kWidth];
      UNROLL for (int c = 0; c < kWidth; ++c) {
        weights[c] = Arithmetic::template unpack<kCode>(words_of(tile, c, line), part);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        Words inputs = in_register(Words{} + load<uint32_t>(x + r * kChunk + part * kDepth));
        UNROLL for (int c = 0; c < kWidth; ++c) sums[r][c].add(weights[c], inputs);
      }
    }
  }

  static INLINE void look_ahead(const Tile& tile, int64_t line) {
    UNROLL for (int c = 0; c < kWidth; ++c) prefetch(tile.ahead[c] + line * tile.pace);
  }

  static INLINE Words words_of(const Tile& tile, int c, int64_t line) {
    return load<Words>(&tile.panels[c][line].words[tile.lane]);
  }

  INLINE Floats scales_of(const Tile& tile, int c, uint64_t group) const {
    if constexpr (kCode == Code::kBFloat16) return splat(1);
    if (format_.scale_bytes == sizeof(float)) return Floats(words_of(tile, c, group));
    Words two = words_of(tile, c, group / 2);
    return Floats(group % 2 ? two & 0xffff0000 : two << 16);
  }

  INLINE Floats zeros_of(const Tile& tile, int c, uint64_t group) const {
    Words four = words_of(tile, c, format_.first_zero_line() + group / 4);
    return Floats(FloatArithmetic::unpack<Code::kInt8>(four, group % 4));
  }

  const Format format_;
  const int64_t rows_, first_code_line_, run_, runs_in_group_;
  const Inputs<Arithmetic> inputs_;
};

inline void project(const float* x, int64_t rows, const Format& format, bool rounds_inputs,
                    const std::vector<Matrix>& matrices) {
  switch (format.code) {
    case Code::kInt4:
      if (rounds_inputs)
        return Product<IntegerArithmetic, Code::kInt4>(x, rows, format).run(matrices);
      return Product<FloatArithmetic, Code::kInt4>(x, rows, format).run(matrices);
    case Code::kInt8:
      if (rounds_inputs)
        return Product<IntegerArithmetic, Code::kInt8>(x, rows, format).run(matrices);
      return Product<FloatArithmetic, Code::kInt8>(x, rows, format).run(matrices);
    case Code::kFloat8:
      return Product<FloatArithmetic, Code::kFloat8>(x, rows, format).run(matrices);
    case Code::kBFloat16:
      return Product<FloatArithmetic, Code::kBFloat16>(x, rows, format).run(matrices);
  }
}

}  // namespace eaglejax::packed
