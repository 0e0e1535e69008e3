// x @ w.T on weights as they are stored, [out, in], in bfloat16 or float32.
//
// Every output is a dot product that is summed in one fixed order. So a row's result does not
// depend on the other rows, on the tile that holds it or on the thread that computes it.
#pragma once

#include <memory>
#include <vector>

#include "rows.h"
#include "simd.h"
#include "threads.h"

namespace eaglejax {

template <typename Weight>
struct Projection {
  const Weight* weights;  // [columns, depth]
  float* out;             // [rows, columns]
  int64_t columns;
};

template <typename Weight>
class Product {
 public:
  // `depth` is at least 32, the longest step on any CPU.
  Product(const float* x, int64_t rows, int64_t depth)
      : rows_(rows),
        live_rows_(count_live_rows(x, rows, depth)),
        depth_(depth),
        steps_(ceil_div(depth, kStep)),
        height_(even_height(live_rows_, kTileHeight)),
        packed_(new Floats[live_rows_ * steps_ * kParts]) {
    for_each_row(live_rows_, [&](int64_t row) { pack(x, row); });
  }

  void run(const std::vector<Projection<Weight>>& projections) const {
    struct Strip {
      const Projection<Weight>* projection;
      int64_t begin, end;
    };
    int64_t width = ceil_div(kStripBytes, kStreams * depth_ * sizeof(Weight));
    std::vector<Strip> strips;
    for (const Projection<Weight>& p : projections) {
      std::fill(p.out + live_rows_ * p.columns, p.out + rows_ * p.columns, 0.f);
      int64_t sets = ceil_div(p.columns, kStreams);
      for (int64_t set = 0; set < sets; set += width) {
        strips.push_back({&p, set, std::min(set + width, sets)});
      }
    }
    // A band of rows stays in the second-level cache while all the weights pass by.
    int64_t band = height_ * ceil_div(kBandBytes, height_ * depth_ * sizeof(float));
    thread_pool->run(ceil_div(live_rows_, band) * strips.size(), [&](int64_t task) {
      const Strip& strip = strips[task % strips.size()];
      int64_t top = task / strips.size() * band;
      multiply(*strip.projection, top, std::min(top + band, live_rows_), strip.begin, strip.end);
    });
  }

 private:
  // One step loads a vector of weights, which widens to kParts vectors of floats.
  static constexpr int kParts = sizeof(float) / sizeof(Weight);
  static constexpr int kStep = kParts * kLanes;

  // A task is a band of rows times a strip of sets, each of kStreams columns.
  static constexpr int64_t kStreams = 8, kFewRows = 8;
  static constexpr int64_t kStripBytes = 32 << 10, kBandBytes = 256 << 10;
  static constexpr int64_t kPrefetchBytes = 512;  // beyond the start of the next set

  // A shift widens the even bfloat16 values of a vector and a mask the odd ones, with no shuffle.
  static INLINE Floats widen(const Weight* weights, int part) {
    Words bits = load<Words>(weights);
    if constexpr (kParts == 1) return Floats(bits);
    return Floats(part == 0 ? bits << 16 : bits & 0xffff0000u);
  }

  // A last, partial step backs up to stay inside the row, and meets zeros where it repeats.
  int64_t start_of(int64_t step) const { return std::min(step * kStep, depth_ - kStep); }

  // Copies a row of x into the order in which it is read, [tile, step, part, row], with its even
  // and odd elements parted to match `widen`.
  void pack(const float* x, int64_t row) {
    int64_t top = row - row % height_, height = std::min(height_, live_rows_ - top);
    Floats* to = &packed_[top * steps_ * kParts + row - top];
    for (int64_t step = 0; step < steps_; ++step, to += kParts * height) {
      Floats parts[kParts];
      std::memcpy(parts, x + row * depth_ + start_of(step), sizeof parts);
      int64_t repeated = step * kStep - start_of(step);
      if (repeated > 0) std::memset(parts, 0, repeated * sizeof(float));
      if constexpr (kParts == 1) {
        to[0] = parts[0];
      } else {
        to[0] = evens(parts[0], parts[1]);
        to[height] = odds(parts[0], parts[1]);
      }
    }
  }

  void multiply(const Projection<Weight>& p, int64_t top, int64_t bottom, int64_t begin,
                int64_t end) const {
    // Few rows wait for memory, which a core reads faster from several places at once: a set's
    // columns then lie far apart. Many rows write their outputs faster if they are neighbours.
    bool is_spread = live_rows_ <= kFewRows;
    int64_t apart = is_spread ? ceil_div(p.columns, kStreams) : 1;
    int64_t stride = is_spread ? 1 : kStreams;
    // The tiles of a band share out the prefetching of the next set, so memory never idles.
    int64_t pace = ceil_div(sizeof(Words), ceil_div(bottom - top, height_));
    for (int64_t set = begin; set < end; ++set) {
      int64_t last = std::min(set * stride + kStreams * apart, p.columns);
      for (int64_t column = set * stride; column < last; column += kTileWidth * apart) {
        int64_t ahead = kPrefetchBytes + stride * depth_ * sizeof(Weight);
        for (int64_t row = top; row < bottom; row += height_, ahead += pace * steps_) {
          with_constant_height(std::min(height_, bottom - row), [&](auto height) {
            multiply_tile<height>(p, row, column, apart, ahead, pace);
          });
        }
      }
    }
  }

  template <int kHeight>
  void multiply_tile(const Projection<Weight>& p, int64_t row, int64_t column, int64_t apart,
                     int64_t ahead, int64_t pace) const {
    int64_t columns[kTileWidth];  // past the last column, the first again
    const Weight* weights[kTileWidth];
    UNROLL for (int c = 0; c < kTileWidth; ++c) {
      columns[c] = column + c * apart < p.columns ? column + c * apart : column;
      weights[c] = p.weights + columns[c] * depth_;
    }
    const Floats* x = &packed_[row * steps_ * kParts];
    Floats sums[kHeight * kTileWidth];
    UNROLL for (int i = 0; i < kHeight * kTileWidth; ++i) sums[i] = Floats{};
    for (int64_t step = 0; step < steps_; ++step, x += kParts * kHeight, ahead += pace) {
      UNROLL for (int c = 0; c < kTileWidth; ++c) prefetch(uintptr_t(weights[c]) + ahead);
      accumulate<kHeight>(sums, x, weights, start_of(step));
    }
    sum_each<kHeight * kTileWidth>(sums);
    // Taking the address of `sums` itself would keep it in memory throughout.
    constexpr int kTotals = ceil_div(kHeight * kTileWidth, kLanes);
    Floats totals[kTotals];
    UNROLL for (int i = 0; i < kTotals; ++i) totals[i] = sums[i];
    UNROLL for (int r = 0; r < kHeight; ++r) {
      const float* from = reinterpret_cast<const float*>(totals) + r * kTileWidth;
      float* to = p.out + (row + r) * p.columns;
      if (columns[kTileWidth - 1] == column + kTileWidth - 1) {
        std::memcpy(to + column, from, kTileWidth * sizeof(float));  // one store, not a call
      } else {
        UNROLL for (int c = 0; c < kTileWidth; ++c) to[columns[c]] = from[c];
      }
    }
  }

  template <int kHeight>
  static INLINE void accumulate(Floats* sums, const Floats* x, const Weight** columns, int64_t k) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      // Hide that both parts load the same weights: keeping them would push sums out of registers.
      asm volatile("" : "+r"(k));
      Floats weights[kTileWidth];
      UNROLL for (int c = 0; c < kTileWidth; ++c) weights[c] = widen(columns[c] + k, part);
      UNROLL for (int r = 0; r < kHeight; ++r) {
        Floats inputs = in_register(x[part * kHeight + r]);
        UNROLL for (int c = 0; c < kTileWidth; ++c) sums[r * kTileWidth + c] += inputs * weights[c];
      }
    }
  }

  int64_t rows_, live_rows_, depth_, steps_, height_;
  std::unique_ptr<Floats[]> packed_;
};

}  // namespace eaglejax
