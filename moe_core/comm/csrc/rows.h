// A layer's exchanges, each made of the channel's. T tokens, K experts per token, H hidden size.
#pragma once

#include <string>
#include <utility>

#include "channel.h"

namespace moe {

// A row of kScaledFp8 is H codes in E4M3, and then their fp32 scale.
enum class Element : int { kFloat, kBfloat16, kScaledFp8 };

// A rank sent a text, such as its error, where the others sent rows. `what` is the rank, a space,
// and the text. The exchange is complete on every rank, so the channel stays in step.
struct PeerMessage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One of the tensors that travel with a token: its address, and the bytes in a row.
using Part = std::pair<const char*, std::size_t>;

// What one dispatch sent and received.
struct Route {
  std::size_t tokens = 0, rows_received = 0, bytes_sent = 0;
  std::vector<std::vector<std::size_t>> tokens_for;  // by rank
  std::vector<std::size_t> rows_from;                // by rank
  std::vector<std::size_t> row_bytes;                // by part
  std::vector<Message> arrived;                      // by rank: each part's rows in turn

  // Writes each part's rows, in the order of their ranks.
  void unpack(const std::vector<char*>& parts) const;
};

// A rank that is exchanging rows meanwhile gives an empty text.
std::vector<std::string> gather(Channel& channel, const std::string& text);

// Rank r holds the slots from (r % ep_size) * slots_per_rank on. Ids outside all slots go nowhere.
Route dispatch(Channel& channel, const std::vector<Part>& parts, const std::int32_t* slot_ids,
               std::size_t tokens, std::size_t k, int slots_per_rank, int ep_size);

// Sums each token's rows in fp32 and in the order of the ranks. Returns the bytes sent.
std::size_t combine(Channel& channel, const Route& route, std::size_t hidden, const char* rows,
                    Element element, char* sums, Element sum_element);

// In place, and in fp32 in the order of the ranks.
void all_reduce(Channel& channel, char* values, std::size_t count, Element element);

}  // namespace moe
