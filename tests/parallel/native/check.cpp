// The shared-memory exchanges, with threads for ranks so that a sanitizer sees both sides.
// The slices are tiny, so most messages wrap round and wait for room.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "rows.h"

namespace {

using moe::Channel;
using moe::Element;

constexpr std::size_t kSliceBytes = 256, kHidden = 5, kSlotsPerRank = 2;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::abort();
}

char* bytes(std::vector<float>& values) { return reinterpret_cast<char*>(values.data()); }

template <class Work>
void on_ranks(int size, double spin_seconds, Channel::Watch watch, Work work) {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<std::vector<Line>> memory;
  std::vector<char*> inboxes;
  for (int r = 0; r < size; ++r)
    inboxes.push_back(memory.emplace_back(Channel::inbox_bytes(size, kSliceBytes) / 64)[0].bytes);
  std::vector<std::thread> threads;
  for (int r = 0; r < size; ++r) {
    threads.emplace_back([&, r] {
      Channel channel(inboxes, r, kSliceBytes, spin_seconds, watch);
      work(channel);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// Each token names one slot or none, and that slot's rank returns it times rank + 1.
void check_rows(Channel& channel, std::mt19937& random) {
  const std::size_t tokens = random() % 40;
  std::vector<float> x(tokens * kHidden), sums(x.size());
  std::vector<std::int32_t> ids(tokens);
  for (float& value : x) value = random() % 1000;
  for (std::int32_t& id : ids) id = int(random() % (channel.size() * kSlotsPerRank + 1)) - 1;
  const moe::Route route = moe::dispatch(channel, {{bytes(x), 4 * kHidden}}, ids.data(), tokens, 1,
                                         kSlotsPerRank, channel.size());
  std::vector<float> rows(route.rows_received * kHidden);
  route.unpack({bytes(rows)});
  for (float& value : rows) value *= channel.rank() + 1;
  moe::combine(channel, route, kHidden, bytes(rows), Element::kFloat, bytes(sums), Element::kFloat);
  for (std::size_t i = 0; i < x.size(); ++i) {
    const int id = ids[i / kHidden];
    require(sums[i] == (id < 0 ? 0 : x[i] * (id / kSlotsPerRank + 1)), "a token's sum");
  }
}

void check_all_reduce(Channel& channel, std::size_t count) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = i * (channel.rank() + 1);
  moe::all_reduce(channel, bytes(values), count, Element::kFloat);
  const int factor = channel.size() * (channel.size() + 1) / 2;
  for (std::size_t i = 0; i < count; ++i) require(values[i] == i * factor, "an all-reduce");
}

void check_texts(Channel& channel, int round) {
  auto text = [&](int rank) { return std::string((round * 37 + rank) % 700, 'a' + rank); };
  const std::vector<std::string> texts = moe::gather(channel, text(channel.rank()));
  for (int r = 0; r < channel.size(); ++r) require(texts[r] == text(r), "a text");
}

void soak(Channel& channel) {
  std::mt19937 random(channel.rank());
  for (int round = 0; round < 1000; ++round) {
    if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    check_rows(channel, random);
    check_all_reduce(channel, round % 250 ? round % 100 : 20001);
    check_texts(channel, round);
  }
}

struct Timeout {};

// The last rank never comes. Whoever's watch throws first releases the others.
void wait_in_vain(Channel& channel) {
  if (channel.rank() == channel.size() - 1) return;
  try {
    moe::gather(channel, "anybody?");
    require(false, "giving up");
  } catch (const Timeout&) {
  } catch (const moe::Abandoned&) {
  }
}

}  // namespace

int main() {
  auto limit = [](double most) {
    return [most](const std::vector<int>&, double seconds) {
      if (seconds > most) throw Timeout();
    };
  };
  for (int size : {2, 3, 4}) {
    for (double spin_seconds : {0.0, 1e-4}) on_ranks(size, spin_seconds, limit(60), soak);
    on_ranks(size, 0, limit(0.05), wait_in_vain);
  }
  std::puts("the shared-memory exchanges passed");
}
