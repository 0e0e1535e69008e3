// One thread's share of an attention call.
//
// Slots are taken a block at a time. A block's keys and values are read from the pool once, for
// all the heads of a group and all the nodes of a tree.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "simd.h"
#include "softmax.h"

namespace eaglejax::attention {

struct Shape {
  int64_t tokens, heads, head_size, value_size, row_size;
  int64_t pages, kv_heads, page_size, sequences, max_pages, words;

  // A row that is only a key has its value at that key's start.
  int64_t value_start() const { return row_size == head_size ? 0 : head_size; }
};

struct Visibility {
  const int32_t *query_starts, *page_table, *kv_lengths, *first_visible, *tree_start;
  const uint32_t* ancestors;
};

template <typename Element>
struct Problem {
  Shape shape;
  Visibility visibility;
  const float* q;
  const Element* pool;
  float scale;
};

// Some neighbouring queries of one sequence, the heads of one group, and a range of slots.
struct Piece {
  int64_t sequence, first_token, tokens, kv_head, begin, end;
};

// The bits of [begin, end) that fall within a block.
INLINE uint64_t bit_range(int64_t begin, int64_t end) {
  auto below = [](int64_t bit) { return bit <= 0 ? 0 : bit >= 64 ? ~0ull : (1ull << bit) - 1; };
  return below(end) & ~below(begin);
}

// A vector of a slot's elements from `first` on, with zeros from `end` on.
template <typename Element>
INLINE Floats load_floats(const void* slot, int64_t first, int64_t end) {
  auto bytes = static_cast<const uint8_t*>(slot);
  if constexpr (sizeof(Element) == 4) return load_before<Floats>(bytes, 4 * first, 4 * end);
  Halves halves = load_before<Halves>(bytes, 2 * first, 2 * end);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

// A block of slots, and where the pool keeps those that some query sees.
struct Block {
  int64_t start;
  uint64_t wanted;
  const void* slots[kBlock];
};

// Fetches the next block a slot at a time, spread over the arithmetic on this one.
class Lookahead {
 public:
  // `ticks` is how often `tick` will be called before the block is needed.
  Lookahead(const Block& block, int64_t slot_bytes, int64_t ticks)
      : block_(block), left_(block.wanted), slot_bytes_(slot_bytes), period_(ticks / kBlock) {}

  INLINE void tick() {
    if (--countdown_ > 0 || left_ == 0) return;
    uintptr_t slot = uintptr_t(block_.slots[__builtin_ctzll(left_)]);
    for (int64_t byte = 0; byte < slot_bytes_; byte += kCacheLine) prefetch(slot + byte);
    left_ &= left_ - 1;
    countdown_ = period_;
  }

  void finish() {
    while (left_ != 0) tick();
  }

 private:
  const Block& block_;
  uint64_t left_;
  int64_t slot_bytes_;
  int period_, countdown_ = 0;
};

// c += a @ b, where a is [rows, depth] floats and b and c are `width` vectors wide.
struct MultiplyAdd {
  const float* a;
  int64_t a_stride;
  const Floats* b;
  Floats* c;
  int64_t depth, width;
  Lookahead& lookahead;

  INLINE void run(int64_t rows) const {
    for (int64_t column = 0; column < width; column += kTileWidth) {
      for (int64_t row = 0; row < rows; row += kTileHeight) {
        with_constant_height(std::min<int64_t>(kTileHeight, rows - row),
                             [&](auto height) { tile<height>(row, column); });
      }
    }
  }

  template <int kHeight>
  void tile(int64_t row, int64_t column) const {
    Floats sums[kHeight][kTileWidth];
    UNROLL for (int r = 0; r < kHeight; ++r) {
      UNROLL for (int v = 0; v < kTileWidth; ++v) sums[r][v] = c[(row + r) * width + column + v];
    }
    for (int64_t k = 0; k < depth; ++k) {
      lookahead.tick();
      Floats right[kTileWidth];
      UNROLL for (int v = 0; v < kTileWidth; ++v) right[v] = in_register(b[k * width + column + v]);
      UNROLL for (int r = 0; r < kHeight; ++r) {
        float left = a[(row + r) * a_stride + k];
        UNROLL for (int v = 0; v < kTileWidth; ++v) sums[r][v] += left * right[v];
      }
    }
    UNROLL for (int r = 0; r < kHeight; ++r) {
      UNROLL for (int v = 0; v < kTileWidth; ++v) c[(row + r) * width + column + v] = sums[r][v];
    }
  }
};

// Attends over one piece. A row is one head of one query, in the order [tokens, group].
template <typename Element>
class PieceAttention {
 public:
  PieceAttention(const Problem<Element>& problem, const Piece& piece)
      : problem_(problem),
        shape_(problem.shape),
        piece_(piece),
        group_(shape_.heads / shape_.kv_heads),
        rows_(piece.tokens * group_),
        width_(ceil_div(shape_.value_size, kLanes * kTileWidth) * kTileWidth),
        queries_(new float[rows_ * shape_.head_size]),
        keys_(new Floats[ceil_div(shape_.head_size, kLanes) * kLanes * kBlockVectors]),
        values_(new Floats[kBlock * width_]),
        scores_(new Floats[rows_ * kBlockVectors]),
        zeros_(shape_.row_size),
        sums_(rows_, width_) {}

  RunningSums run() && {
    gather_queries();
    Block block = locate(piece_.begin);
    Lookahead(block, slot_bytes(), 0).finish();
    while (block.start < piece_.end) {
      Block next = locate(block.start + kBlock);
      if (block.wanted != 0) attend_block(block, next);
      block = next;
    }
    return std::move(sums_);
  }

 private:
  int64_t slot_bytes() const { return shape_.row_size * sizeof(Element); }

  void gather_queries() {
    int64_t size = group_ * shape_.head_size;
    for (int64_t t = 0; t < piece_.tokens; ++t) {
      const float* q =
          problem_.q + ((piece_.first_token + t) * shape_.kv_heads + piece_.kv_head) * size;
      std::copy_n(q, size, &queries_[t * size]);
    }
  }

  uint64_t visible_slots(int64_t query, int64_t block) const {
    const Visibility& visibility = problem_.visibility;
    int64_t token = piece_.first_token + query;
    int64_t tree = visibility.tree_start[token] - block;
    uint64_t bits = bit_range(visibility.first_visible[token] - block, tree);
    for (int64_t word = 0; word < shape_.words; ++word) {
      uint64_t ancestors = visibility.ancestors[token * shape_.words + word];
      int64_t shift = tree + 32 * word;
      if (std::abs(shift) < kBlock) bits |= shift >= 0 ? ancestors << shift : ancestors >> -shift;
    }
    return bits & bit_range(0, piece_.end - block);
  }

  // A slot that no query sees may hold NaN or have no page, so it reads as zeros.
  Block locate(int64_t start) const {
    Block block{start, 0, {}};
    for (int64_t t = 0; t < piece_.tokens; ++t) block.wanted |= visible_slots(t, start);
    const int32_t* table = problem_.visibility.page_table + piece_.sequence * shape_.max_pages;
    int64_t entry = start / shape_.page_size, offset = start % shape_.page_size;
    for (int i = 0; i < kBlock; ++i) {
      block.slots[i] = zeros_.data();
      if (block.wanted >> i & 1) {
        int64_t page = std::clamp<int64_t>(table[entry], 0, shape_.pages - 1);
        int64_t row = (page * shape_.kv_heads + piece_.kv_head) * shape_.page_size + offset;
        block.slots[i] = problem_.pool + row * shape_.row_size;
      }
      if (++offset == shape_.page_size) offset = 0, ++entry;
    }
    return block;
  }

  void attend_block(const Block& block, const Block& next) {
    int64_t size = shape_.head_size, slots = kBlock - __builtin_clzll(block.wanted);
    int64_t tile_steps = (size * kBlockVectors + slots * width_) / kTileWidth;
    Lookahead lookahead(next, slot_bytes(), slots + ceil_div(rows_, kTileHeight) * tile_steps);
    stage_keys(block);
    stage_values(block, slots, lookahead);

    std::fill_n(scores_.get(), rows_ * kBlockVectors, Floats{});
    MultiplyAdd{queries_.get(), size, keys_.get(), scores_.get(), size, kBlockVectors, lookahead}
        .run(rows_);
    for (int64_t t = 0; t < piece_.tokens; ++t) {
      uint64_t seen = visible_slots(t, block.start);
      for (int64_t row = t * group_; row < (t + 1) * group_; ++row) {
        sums_.weigh(row, &scores_[row * kBlockVectors], problem_.scale, seen);
      }
    }
    const float* weights = reinterpret_cast<const float*>(scores_.get());
    MultiplyAdd{weights, kBlock, values_.get(), sums_.values.data(), slots, width_, lookahead}.run(
        rows_);
  }

  // Transposed to [head_size, slots], so that scores need no sums across lanes.
  void stage_keys(const Block& block) {
    int64_t size = shape_.head_size;
    for (int column = 0; column < kBlockVectors; ++column) {
      for (int64_t first = 0; first < size; first += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = load_floats<Element>(block.slots[column * kLanes + i], first, size);
        }
        transpose(square);
        Floats* to = &keys_[first * kBlockVectors + column];
        UNROLL for (int i = 0; i < kLanes; ++i) to[i * kBlockVectors] = square[i];
      }
    }
  }

  void stage_values(const Block& block, int64_t slots, Lookahead& lookahead) {
    int64_t start = shape_.value_start(), end = start + shape_.value_size;
    for (int64_t i = 0; i < slots; ++i) {
      lookahead.tick();
      Floats* to = &values_[i * width_];
      for (int64_t v = 0; v < width_; ++v) {
        to[v] = load_floats<Element>(block.slots[i], start + v * kLanes, end);
      }
    }
  }

  const Problem<Element>& problem_;
  const Shape shape_;
  const Piece piece_;
  const int64_t group_, rows_;
  const int64_t width_;  // the vectors in a value, rounded up to whole tiles
  std::unique_ptr<float[]> queries_;
  std::unique_ptr<Floats[]> keys_, values_, scores_;
  std::vector<Element> zeros_;
  RunningSums sums_;
};

}  // namespace eaglejax::attention
