#include "channel.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>

namespace moe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr long kNapNanoseconds = 20'000'000;  // between two calls of the watch

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// All accesses are sequentially consistent. A sleeper sets `is_asleep` and then looks at the
// flags, a sender sets a flag and then looks at `is_asleep`, so one of them sees the other.
struct alignas(64) Channel::Head {
  std::atomic<std::uint32_t> bell, is_asleep;
  std::atomic<std::uint32_t> gave_up;  // 0, or the first rank that did, plus 1
};

struct Channel::Slice {
  alignas(64) std::atomic<std::uint64_t> written;
  alignas(64) std::atomic<std::uint64_t> consumed;
  char* ring() { return reinterpret_cast<char*>(this + 1); }
};

struct Channel::Progress {
  std::size_t sent = 0, received = 0;  // headers included
  Message::Header header{};
  Message message;

  bool has_all() const { return received == sizeof header + header.size; }
};

static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "other processes share the flags");

Message::Message(Kind kind, std::size_t size) : bytes_(new char[sizeof(Header) + size]) {
  new (bytes_.get()) Header{size, kind};
}

std::size_t Channel::inbox_bytes(int size, std::size_t slice_bytes) {
  return sizeof(Head) + (size - 1) * (sizeof(Slice) + slice_bytes);
}

Channel::Channel(std::vector<char*> inboxes, int rank, std::size_t slice_bytes,
                 double spin_seconds, Watch watch)
    : inboxes_(std::move(inboxes)),
      rank_(rank),
      slice_bytes_(slice_bytes),
      spin_seconds_(spin_seconds),
      watch_(std::move(watch)) {}

Channel::Head& Channel::head(int owner) const { return *reinterpret_cast<Head*>(inboxes_[owner]); }

Channel::Slice& Channel::slice(int owner, int sender) const {
  const std::size_t index = sender - (sender > owner);  // the owner needs none
  char* first = inboxes_[owner] + sizeof(Head);
  return *reinterpret_cast<Slice*>(first + index * (sizeof(Slice) + slice_bytes_));
}

std::vector<Message> Channel::exchange(std::vector<Message> outgoing) {
  if (is_busy_.exchange(true))
    throw std::runtime_error("two threads are using one process group's shared memory at once");
  const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> release(
      &is_busy_, [](std::atomic<bool>* flag) { *flag = false; });
  check_peers();

  std::vector<Progress> peers(size());
  auto is_awaited = [&](int r) {
    const std::size_t length = sizeof(Message::Header) + outgoing[r].size();
    return r != rank_ && (peers[r].sent < length || !peers[r].has_all());
  };
  auto advance = [&] {
    bool has_moved = false;
    for (int step = 1; step < size(); ++step) {
      const int r = (rank_ + step) % size();
      has_moved |= send(r, outgoing[r], peers[r].sent);
      has_moved |= receive(r, peers[r]);
    }
    return has_moved;
  };
  auto awaited = [&] {
    std::vector<int> ranks;
    for (int r = 0; r < size(); ++r) {
      if (is_awaited(r)) ranks.push_back(r);
    }
    return ranks;
  };
  try {
    for (int r = 0; r < size(); ++r) {
      while (is_awaited(r)) {
        if (!advance()) wait(advance, awaited);
      }
    }
  } catch (...) {  // the rings now hold parts of messages
    give_up();
    throw;
  }
  for (int r = 0; r < size(); ++r) {
    if (r != rank_) outgoing[r] = std::move(peers[r].message);
  }
  return outgoing;
}

bool Channel::send(int receiver, const Message& message, std::size_t& done) {
  const std::size_t left = sizeof(Message::Header) + message.size() - done;
  if (!left) return false;
  Slice& own = slice(receiver, rank_);
  const std::uint64_t written = own.written;
  // A quarter of the ring at a time, so that the receiver copies while this rank does.
  const std::size_t room = slice_bytes_ - (written - own.consumed);
  const std::size_t count = std::min({left, room, slice_bytes_ / 4});
  if (!count) return false;
  const std::size_t at = written % slice_bytes_, first = std::min(count, slice_bytes_ - at);
  const char* from = message.bytes_.get() + done;
  std::memcpy(own.ring() + at, from, first);
  std::memcpy(own.ring(), from + first, count - first);
  own.written = written + count;
  done += count;
  wake(receiver);
  return true;
}

bool Channel::receive(int sender, Progress& progress) {
  constexpr std::size_t kHeader = sizeof progress.header;
  const std::size_t before = progress.received;
  std::size_t& done = progress.received;
  if (done < kHeader) {
    done += consume(sender, reinterpret_cast<char*>(&progress.header) + done, kHeader - done);
    if (done == kHeader) progress.message = Message(progress.header.kind, progress.header.size);
  }
  if (done >= kHeader) {
    const std::size_t left = kHeader + progress.header.size - done;
    done += consume(sender, progress.message.bytes_.get() + done, left);
  }
  return done != before;
}

std::size_t Channel::consume(int sender, char* to, std::size_t most) {
  if (!most) return 0;
  Slice& theirs = slice(rank_, sender);
  const std::uint64_t consumed = theirs.consumed;
  const std::size_t count = std::min<std::size_t>(most, theirs.written - consumed);
  if (!count) return 0;
  const std::size_t at = consumed % slice_bytes_, first = std::min(count, slice_bytes_ - at);
  std::memcpy(to, theirs.ring() + at, first);
  std::memcpy(to + first, theirs.ring(), count - first);
  theirs.consumed = consumed + count;
  wake(sender);
  return count;
}

// Until `advance` gets further.
void Channel::wait(const std::function<bool()>& advance,
                   const std::function<std::vector<int>()>& awaited) {
  const Clock::time_point start = Clock::now();
  while (seconds_since(start) < spin_seconds_) {
    for (int round = 0; round < 64; ++round) {
      if (advance()) return;
      relax();
    }
    sched_yield();  // the awaited rank may be queued for this very core
  }
  Head& own = head(rank_);
  for (;;) {
    const std::uint32_t bell = own.bell;
    own.is_asleep = 1;
    const bool has_given_up = own.gave_up;  // before `advance`, which may find its last bytes
    const bool has_moved = advance();
    if (!has_moved && !has_given_up) {
      const timespec nap{0, kNapNanoseconds};
      syscall(SYS_futex, &own.bell, FUTEX_WAIT, bell, &nap, nullptr, 0);
    }
    own.is_asleep = 0;
    if (has_moved || advance()) return;
    check_peers();
    const double seconds = seconds_since(start);
    if (seconds * 1e9 >= kNapNanoseconds) watch_(awaited(), seconds);
  }
}

void Channel::wake(int rank) {
  Head& theirs = head(rank);
  if (theirs.is_asleep) {
    ++theirs.bell;
    syscall(SYS_futex, &theirs.bell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

void Channel::check_peers() {
  if (const std::uint32_t gave_up = head(rank_).gave_up)
    throw Abandoned("rank " + std::to_string(gave_up - 1) + " gave up waiting");
}

void Channel::give_up() {
  for (int r = 0; r < size(); ++r) {
    std::uint32_t nobody = 0;
    head(r).gave_up.compare_exchange_strong(nobody, rank_ + 1);
    wake(r);
  }
}

}  // namespace moe
