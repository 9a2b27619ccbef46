// The Python module. Tensors arrive as addresses; shared_memory.py vouches for what lies there.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "rows.h"

namespace nb = nanobind;

namespace moe {
namespace {

using Address = std::uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

char* at(Address address) { return reinterpret_cast<char*>(address); }

std::vector<char*> at(const std::vector<Address>& addresses) {
  std::vector<char*> pointers;
  for (Address address : addresses) pointers.push_back(at(address));
  return pointers;
}

void construct(Channel* self, const std::vector<Address>& inboxes, int rank,
               std::size_t slice_bytes, double spin_seconds, Channel::Watch watch) {
  // Calling it runs Python, and so any signal handler that is due.
  new (self) Channel(at(inboxes), rank, slice_bytes, spin_seconds, std::move(watch));
}

nb::list gather_bytes(Channel& channel, nb::bytes data) {
  const std::string own(data.c_str(), data.size());
  std::vector<std::string> texts;
  {
    nb::gil_scoped_release release;
    texts = gather(channel, own);
  }
  nb::list result;
  for (const std::string& text : texts) result.append(nb::bytes(text.data(), text.size()));
  return result;
}

Route dispatch_rows(Channel& channel, const std::vector<std::pair<Address, std::size_t>>& sources,
                    Address slot_ids, std::size_t tokens, std::size_t k, int slots_per_rank,
                    int ep_size) {
  std::vector<Part> parts;
  for (const auto& [address, row_bytes] : sources) parts.emplace_back(at(address), row_bytes);
  const auto* ids = reinterpret_cast<const std::int32_t*>(slot_ids);
  return dispatch(channel, parts, ids, tokens, k, slots_per_rank, ep_size);
}

}  // namespace

NB_MODULE(_channel, m) {
  nb::set_leak_warnings(false);  // a group's channel may outlive the interpreter's modules
  nb::exception<Abandoned>(m, "Abandoned", PyExc_RuntimeError);
  nb::exception<PeerMessage>(m, "PeerMessage", PyExc_RuntimeError);
  m.def("inbox_bytes", &Channel::inbox_bytes);

  nb::class_<Route>(m, "Route")
      .def_ro("tokens", &Route::tokens)
      .def_ro("rows_received", &Route::rows_received)
      .def_ro("bytes_sent", &Route::bytes_sent)
      .def("unpack",
           [](const Route& route, const std::vector<Address>& parts) { route.unpack(at(parts)); });

  nb::class_<Channel>(m, "Channel")
      .def("__init__", construct)
      .def("gather", gather_bytes)
      .def("dispatch", dispatch_rows, WithoutGil())
      .def(
          "combine",
          [](Channel& channel, const Route& route, std::size_t hidden, Address rows, int element,
             Address sums, int sum_element) {
            return combine(channel, route, hidden, at(rows), Element(element), at(sums),
                           Element(sum_element));
          },
          WithoutGil())
      .def(
          "all_reduce",
          [](Channel& channel, Address values, std::size_t count, int element) {
            all_reduce(channel, at(values), count, Element(element));
          },
          WithoutGil());
}

}  // namespace moe
