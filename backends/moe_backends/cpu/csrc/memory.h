// Large buffers. Streaming through small pages spends much of its time on address translation.
#pragma once

#include <sys/mman.h>

#include <new>

#include "kernels.h"

namespace moe {

// A hint, which works on memory that has not been touched yet.
inline void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = round_up(address, kHugePage),
                       last = (address + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory, aligned to a line. It grows, and forgets its contents when it does.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(); }

  char* reserve(Index bytes) {
    if (bytes > size_) {
      release();
      data_ = static_cast<char*>(::operator new (bytes, std::align_val_t{kLine}));
      size_ = bytes;
      prefer_huge_pages(data_, size_);
    }
    return data_;
  }

  Index size() const { return size_; }

 private:
  void release() {
    ::operator delete (data_, std::align_val_t{kLine});
    data_ = nullptr, size_ = 0;
  }

  char* data_ = nullptr;
  Index size_ = 0;
};

}  // namespace moe
