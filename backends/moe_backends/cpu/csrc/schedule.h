// Sorting tokens to experts, and dividing the products among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "kernels.h"

namespace moe {

// Consecutive sorted rows that go to one expert.
struct RowBlock {
  Index slot, first;
  int rows;
};

constexpr int kWholeExperts = 1 << 30;  // as `task_rows`

// Cuts an expert's rows into near-equal blocks of whole tiles: of 4 rows and of 6, or AMX's 32.
template <class Take>
void in_blocks(Index first, Index count, int task_rows, Take take) {
  static_assert(kTaskRows % 12 == 0 && kAmxTaskRows % 32 == 0);
  const int multiple = task_rows == kAmxTaskRows ? 32 : 12;
  for (Index parts = ceil_div(count, task_rows); parts; --parts) {
    const int rows = least(round_up(ceil_div(count, parts), multiple), count);
    take(first, rows);
    first += rows, count -= rows;
  }
}

inline void add_blocks(std::vector<RowBlock>& blocks, Index slot, Index first, Index count,
                       int task_rows) {
  in_blocks(first, count, task_rows, [&](Index at, int rows) { blocks.push_back({slot, at, rows}); });
}

// A pair is one of a token's choices: pair = token * top_k + choice.
struct SortedPairs {
  std::vector<Index> row_of_pair;  // -1 if the pair has no expert here
  std::vector<Index> token_of_row, slot_of_row;
  std::vector<RowBlock> blocks;

  void sort(const std::int32_t* ids, Index tokens, Index top_k, Index slots, int task_rows) {
    const auto is_here = [&](Index id) { return id >= 0 && id < slots; };
    // Each id is read once, so that a caller who writes to them meanwhile cannot break the counts.
    row_of_pair.assign(ids, ids + tokens * top_k);
    next_row_.assign(slots, 0);
    for (const Index id : row_of_pair) {
      if (is_here(id)) ++next_row_[id];
    }
    blocks.clear();
    Index row = 0;
    for (Index slot = 0; slot < slots; ++slot) {
      const Index count = next_row_[slot];
      add_blocks(blocks, slot, row, count, task_rows);
      next_row_[slot] = row, row += count;
    }
    token_of_row.resize(row), slot_of_row.resize(row);
    for (Index token = 0, pair = 0; token < tokens; ++token) {
      for (Index choice = 0; choice < top_k; ++choice, ++pair) {
        const Index id = row_of_pair[pair];
        row_of_pair[pair] = row = is_here(id) ? next_row_[id]++ : -1;
        if (row >= 0) token_of_row[row] = token, slot_of_row[row] = id;
      }
    }
  }

 private:
  std::vector<Index> next_row_;
};

struct Task {
  Index block, first_panel;
  int panels;
};

// The work is every panel of every row block, in that order. Each thread starts on a contiguous
// share of near-equal cost, so that it reads one run of weights, and then helps with the others'.
class Division {
 public:
  // Every task starts at a multiple of `grain` panels, which divides kTaskPanels.
  void divide(const std::vector<RowBlock>& blocks, Index panels, int threads, int grain = 1) {
    if (threads > capacity_) shares_ = std::make_unique<Share[]>(threads), capacity_ = threads;
    panels_ = panels, threads_ = threads;
    Index total = 0;
    for (const RowBlock& block : blocks) total += cost(block) * panels;
    Index block = 0, before = 0, start = 0;
    for (int thread = 0; thread < threads; ++thread) {
      const Index target = total * (thread + 1) / threads;
      while (block < Index(blocks.size()) && before + cost(blocks[block]) * panels <= target) {
        before += cost(blocks[block++]) * panels;
      }
      const Index part = target > before ? (target - before) / cost(blocks[block]) : 0;
      const Index end = block * panels + part / grain * grain;
      shares_[thread].next.store(start, std::memory_order_relaxed);
      shares_[thread].end = start = end;
    }
  }

  // Takes the next task of one thread's share, if any is left.
  bool claim(int thread, Task& task) {
    Share& share = shares_[thread];
    Index at = share.next.load(std::memory_order_relaxed);
    do {
      if (at >= share.end) return false;
      task.block = at / panels_, task.first_panel = at % panels_;
      const Index bands_left = kTaskPanels - task.first_panel % kTaskPanels;
      task.panels = std::min({bands_left, panels_ - task.first_panel, share.end - at});
    } while (!share.next.compare_exchange_weak(at, at + task.panels, std::memory_order_relaxed));
    return true;
  }

  template <class Body>
  void work(int thread, Body body) {
    Task task;
    for (int i = 0; i < threads_; ++i) {
      while (claim((thread + i) % threads_, task)) body(task);
    }
  }

 private:
  struct alignas(2 * kLine) Share {
    std::atomic<Index> next;
    Index end;
  };

  // Up to a few rows, the time goes to reading the weights.
  static Index cost(const RowBlock& block) { return std::max(block.rows, 4); }

  std::unique_ptr<Share[]> shares_;
  int capacity_ = 0, threads_ = 0;
  Index panels_ = 0;
};

}  // namespace moe
