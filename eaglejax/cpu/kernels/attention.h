// Paged tree attention, cut into pieces for the threads. ops/attention/layout.py defines the
// pool and what a query sees.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "piece.h"
#include "threads.h"

namespace eaglejax::attention {

constexpr int kMaxRows = 96;            // queries times grouped heads, in one piece
constexpr int kEnoughTasks = 12;        // with fewer pieces, long ones are split by slots
constexpr int kPartSlots = 4 * kBlock;  // what makes a part worth its fixed costs

// One piece for each run of queries and each KV head, over all the slots that the run can see.
inline std::vector<Piece> plan(const Shape& shape, const Visibility& visibility) {
  int64_t run = std::max<int64_t>(1, kMaxRows / (shape.heads / shape.kv_heads));
  auto start_of = [&](int64_t sequence) {
    return std::clamp<int64_t>(visibility.query_starts[sequence], 0, shape.tokens);
  };
  std::vector<Piece> pieces;
  for (int64_t sequence = 0; sequence < shape.sequences; ++sequence) {
    int64_t length =
        std::min<int64_t>(visibility.kv_lengths[sequence], shape.max_pages * shape.page_size);
    for (int64_t token = start_of(sequence); token < start_of(sequence + 1); token += run) {
      int64_t tokens = std::min(run, start_of(sequence + 1) - token);
      const int32_t *firsts = visibility.first_visible + token,
                    *trees = visibility.tree_start + token;
      int64_t begin = std::max(0, *std::min_element(firsts, firsts + tokens));
      int64_t end = std::min(length, *std::max_element(trees, trees + tokens) + 32 * shape.words);
      end = std::max(begin, end);
      for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
        pieces.push_back({sequence, token, tokens, kv_head, begin, end});
      }
    }
  }
  return pieces;
}

// Part `index` of `count`, in whole blocks. It may be empty.
inline Piece split(Piece piece, int64_t index, int64_t count) {
  int64_t blocks = ceil_div(piece.end - piece.begin, kBlock);
  piece.end = std::min(piece.end, piece.begin + blocks * (index + 1) / count * kBlock);
  piece.begin += blocks * index / count * kBlock;
  return piece;
}

inline void write(const Shape& shape, const Piece& piece, const RunningSums& sums, float* out) {
  int64_t group = shape.heads / shape.kv_heads;
  for (int64_t row = 0; row < piece.tokens * group; ++row) {
    int64_t token = piece.first_token + row / group, head = piece.kv_head * group + row % group;
    sums.write_mean(row, out + (token * shape.heads + head) * shape.value_size, shape.value_size);
  }
}

template <typename Element>
void attend(const Problem<Element>& problem, float* out) {
  const Shape& shape = problem.shape;
  std::fill_n(out, shape.tokens * shape.heads * shape.value_size, 0.f);
  std::vector<Piece> pieces = plan(shape, problem.visibility);
  if (pieces.empty()) return;
  int64_t longest = 1;
  for (const Piece& piece : pieces) longest = std::max(longest, piece.end - piece.begin);
  int64_t parts = std::min(ceil_div(kEnoughTasks, pieces.size()), ceil_div(longest, kPartSlots));

  // Whichever thread finishes the last part of a piece joins them, always in the same order.
  std::vector<std::optional<RunningSums>> results(pieces.size() * parts);
  std::vector<std::atomic<int>> finished(pieces.size());
  thread_pool->run(results.size(), [&](int64_t task) {
    int64_t index = task / parts;
    results[task] = PieceAttention(problem, split(pieces[index], task % parts, parts)).run();
    if (++finished[index] < parts) return;
    RunningSums sums = std::move(*results[index * parts]);
    for (int64_t part = 1; part < parts; ++part) sums.absorb(*results[index * parts + part]);
    write(shape, pieces[index], sums, out);
  });
}

}  // namespace eaglejax::attention
