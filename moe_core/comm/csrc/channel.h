// An all-to-all of byte strings between processes that share memory.
//
// Every rank has an inbox, in which every sender owns a slice. A slice is a ring with two flags:
// how much the sender has written, and how much the receiver has consumed.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

namespace moe {

enum class Kind : std::uint64_t { kText, kDispatch, kCombine, kReduce };

// The bytes of one rank for another. On the wire they follow their length and kind.
class Message {
 public:
  Message() = default;
  Message(Kind kind, std::size_t size);

  Kind kind() const { return header().kind; }
  std::size_t size() const { return header().size; }
  char* data() const { return bytes_.get() + sizeof(Header); }

 private:
  friend class Channel;
  struct Header {
    std::uint64_t size;
    Kind kind;
  };
  const Header& header() const { return *reinterpret_cast<const Header*>(bytes_.get()); }

  std::shared_ptr<char[]> bytes_;  // one message may go to every rank
};

// Some rank has given up an exchange, so the ranks may be out of step. It lasts.
struct Abandoned : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Channel {
 public:
  // Gets the ranks that are awaited, and the seconds since the last progress. It may throw.
  using Watch = std::function<void(const std::vector<int>&, double)>;

  static std::size_t inbox_bytes(int size, std::size_t slice_bytes);

  // The inboxes are zeroed and 64-byte aligned, and `slice_bytes` is a multiple of 64.
  Channel(std::vector<char*> inboxes, int rank, std::size_t slice_bytes, double spin_seconds,
          Watch watch);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(inboxes_.size()); }

  // Sends outgoing[r] to rank r, and returns what each rank sent here. All are of one kind.
  std::vector<Message> exchange(std::vector<Message> outgoing);

 private:
  struct Head;
  struct Slice;
  struct Progress;

  Head& head(int owner) const;
  Slice& slice(int owner, int sender) const;
  bool send(int receiver, const Message& message, std::size_t& done);
  bool receive(int sender, Progress& progress);
  std::size_t consume(int sender, char* to, std::size_t most);
  void wait(const std::function<bool()>& advance, const std::function<std::vector<int>()>& awaited);
  void wake(int rank);
  void check_peers();
  void give_up();

  std::vector<char*> inboxes_;
  int rank_;
  std::size_t slice_bytes_;
  double spin_seconds_;
  Watch watch_;
  std::atomic<bool> is_busy_{false};
};

}  // namespace moe
