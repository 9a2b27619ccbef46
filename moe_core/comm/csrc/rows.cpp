#include "rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

namespace moe {
namespace {

// Above this, each rank sums a share and passes it on, which moves fewer bytes in two exchanges.
constexpr std::size_t kMostBytesForAll = 1 << 16;

// memcpy, for tensors that may be empty and so have no address.
void copy(char* to, const char* from, std::size_t bytes) {
  if (bytes) std::memcpy(to, from, bytes);
}

template <class T>
T load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

std::size_t bytes_of(Element element, std::size_t count) {
  if (element == Element::kScaledFp8) return count + sizeof(float);
  return count * (element == Element::kFloat ? 4 : 2);
}

const std::array<float, 256> kFp8Values = [] {
  std::array<float, 256> values{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code >> 3, mantissa = code & 7;
    values[code] = code == 127 ? NAN
                   : exponent  ? std::ldexp(8.f + mantissa, exponent - 10)
                               : std::ldexp(float(mantissa), -9);
    values[code + 128] = -values[code];
  }
  return values;
}();

void add(float* sums, const char* row, Element element, std::size_t count) {
  if (element == Element::kFloat) {
    for (std::size_t i = 0; i < count; ++i) sums[i] += load<float>(row + 4 * i);
  } else if (element == Element::kBfloat16) {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint32_t bits = std::uint32_t(load<std::uint16_t>(row + 2 * i)) << 16;
      sums[i] += load<float>(reinterpret_cast<const char*>(&bits));
    }
  } else {
    const float scale = load<float>(row + count);
    for (std::size_t i = 0; i < count; ++i) sums[i] += kFp8Values[std::uint8_t(row[i])] * scale;
  }
}

void store(char* to, const float* sums, Element element, std::size_t count) {
  if (element == Element::kFloat) return copy(to, reinterpret_cast<const char*>(sums), 4 * count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto bits = load<std::uint32_t>(reinterpret_cast<const char*>(sums + i));
    const std::uint16_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const std::uint16_t rounded = sums[i] != sums[i] ? 0x7fc0 : nearest_even;
    std::memcpy(to + 2 * i, &rounded, 2);
  }
}

Message message_of(Kind kind, const char* bytes, std::size_t size) {
  Message message(kind, size);
  copy(message.data(), bytes, size);
  return message;
}

std::vector<Message> exchange_rows(Channel& channel, std::vector<Message> outgoing) {
  const Kind kind = outgoing[0].kind();
  std::vector<Message> incoming = channel.exchange(std::move(outgoing));
  for (std::size_t r = 0; r < incoming.size(); ++r) {
    const Message& message = incoming[r];
    if (message.kind() == kind) continue;
    const std::string text = message.kind() == Kind::kText
                                 ? std::string(message.data(), message.size())
                                 : R"({"action": "in another exchange of rows"})";
    throw PeerMessage(std::to_string(r) + " " + text);
  }
  return incoming;
}

void expect(bool fits, std::size_t rank) {
  if (!fits) throw std::length_error("rank " + std::to_string(rank) + " sent rows of another size");
}

// The sum of the ranks' messages, each of `count` values.
void sum_into(char* to, const std::vector<Message>& parts, Element element, std::size_t count) {
  for (std::size_t r = 0; r < parts.size(); ++r)
    expect(parts[r].size() == bytes_of(element, count), r);
  std::array<float, 1024> sums;
  for (std::size_t first = 0; first < count; first += sums.size()) {
    const std::size_t n = std::min(sums.size(), count - first), at = bytes_of(element, first);
    sums.fill(0);
    for (const Message& part : parts) add(sums.data(), part.data() + at, element, n);
    store(to + at, sums.data(), element, n);
  }
}

}  // namespace

std::vector<std::string> gather(Channel& channel, const std::string& text) {
  const Message own = message_of(Kind::kText, text.data(), text.size());
  std::vector<std::string> texts;
  for (const Message& message : channel.exchange(std::vector<Message>(channel.size(), own)))
    texts.emplace_back(message.data(), message.kind() == Kind::kText ? message.size() : 0);
  return texts;
}

Route dispatch(Channel& channel, const std::vector<Part>& parts, const std::int32_t* slot_ids,
               std::size_t tokens, std::size_t k, int slots_per_rank, int ep_size) {
  Route route;
  route.tokens = tokens;
  route.tokens_for.resize(std::max(channel.size(), ep_size));
  for (std::size_t pair = 0; pair < tokens * k; ++pair) {
    const int holder = slot_ids[pair] < 0 ? ep_size : slot_ids[pair] / slots_per_rank;
    if (holder >= ep_size) continue;
    std::vector<std::size_t>& chosen = route.tokens_for[holder];
    if (chosen.empty() || chosen.back() != pair / k) chosen.push_back(pair / k);
  }
  for (const Part& part : parts) route.row_bytes.push_back(part.second);
  const std::size_t row = std::reduce(route.row_bytes.begin(), route.row_bytes.end());

  std::vector<Message> outgoing;
  for (int r = 0; r < channel.size(); ++r) {
    if (r >= ep_size) route.tokens_for[r] = route.tokens_for[r % ep_size];
    char* to = outgoing.emplace_back(Kind::kDispatch, route.tokens_for[r].size() * row).data();
    for (const auto& [from, bytes] : parts) {
      for (std::size_t token : route.tokens_for[r]) copy(to, from + token * bytes, bytes), to += bytes;
    }
    if (r != channel.rank()) route.bytes_sent += outgoing[r].size();
  }
  route.arrived = exchange_rows(channel, std::move(outgoing));
  for (std::size_t r = 0; r < route.arrived.size(); ++r) {
    expect(route.arrived[r].size() % row == 0, r);
    route.rows_received += route.rows_from.emplace_back(route.arrived[r].size() / row);
  }
  return route;
}

void Route::unpack(const std::vector<char*>& parts) const {
  std::size_t first = 0;
  for (std::size_t r = 0; r < arrived.size(); first += rows_from[r++]) {
    const char* from = arrived[r].data();
    for (std::size_t p = 0; p < row_bytes.size(); from += rows_from[r] * row_bytes[p++]) {
      if (rows_from[r]) copy(parts.at(p) + first * row_bytes[p], from, rows_from[r] * row_bytes[p]);
    }
  }
}

std::size_t combine(Channel& channel, const Route& route, std::size_t hidden, const char* rows,
                    Element element, char* sums, Element sum_element) {
  const std::size_t row = bytes_of(element, hidden);
  std::vector<Message> outgoing;
  for (std::size_t count : route.rows_from) {
    outgoing.push_back(message_of(Kind::kCombine, rows, count * row));
    if (count) rows += count * row;
  }
  const std::vector<Message> partials = exchange_rows(channel, std::move(outgoing));
  for (std::size_t r = 0; r < partials.size(); ++r)
    expect(partials[r].size() == route.tokens_for[r].size() * row, r);

  std::vector<float> sum(hidden);
  std::vector<std::size_t> next(partials.size());  // each rank's rows are in the tokens' order
  for (std::size_t token = 0; token < route.tokens; ++token) {
    std::fill(sum.begin(), sum.end(), 0.f);
    for (std::size_t r = 0; r < partials.size(); ++r) {
      if (next[r] < route.tokens_for[r].size() && route.tokens_for[r][next[r]] == token)
        add(sum.data(), partials[r].data() + row * next[r]++, element, hidden);
    }
    store(sums + token * bytes_of(sum_element, hidden), sum.data(), sum_element, hidden);
  }
  return (route.rows_received - route.rows_from[channel.rank()]) * row;
}

void all_reduce(Channel& channel, char* values, std::size_t count, Element element) {
  const std::size_t size = channel.size(), rank = channel.rank();
  if (bytes_of(element, count) <= kMostBytesForAll) {
    const Message own = message_of(Kind::kReduce, values, bytes_of(element, count));
    return sum_into(values, exchange_rows(channel, std::vector<Message>(size, own)), element, count);
  }
  auto first = [&](std::size_t r) { return count * r / size; };
  auto share_bytes = [&](std::size_t r) { return bytes_of(element, first(r + 1) - first(r)); };
  std::vector<Message> shares;
  for (std::size_t r = 0; r < size; ++r)
    shares.push_back(message_of(Kind::kReduce, values + bytes_of(element, first(r)), share_bytes(r)));
  const Message own(Kind::kReduce, share_bytes(rank));
  sum_into(own.data(), exchange_rows(channel, std::move(shares)), element, first(rank + 1) - first(rank));
  const std::vector<Message> sums = exchange_rows(channel, std::vector<Message>(size, own));
  for (std::size_t r = 0; r < size; ++r) {
    expect(sums[r].size() == share_bytes(r), r);
    copy(values + bytes_of(element, first(r)), sums[r].data(), share_bytes(r));
  }
}

}  // namespace moe
