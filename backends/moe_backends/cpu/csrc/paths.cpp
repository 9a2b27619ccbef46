#include "paths.h"

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The build lists what the compiler could make: MOE_BUILT(name) MOE_BUILT(name) ...
#include "built_paths.h"

namespace moe {

#define MOE_BUILT(name)   \
  namespace name {        \
  void install(Kernels&); \
  }
MOE_BUILT_PATHS
#undef MOE_BUILT

namespace {

struct Requirement {
  const char* name;
  const char* extends;
  bool is_met;
};

#if defined(__x86_64__)
// Linux saves the tiles only for a process that has asked, and some virtual machines refuse.
bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bf16, tiles and int8
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmx) == kAmx &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<Requirement> requirements() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const unsigned newer = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) ? eax : 0;
  // Unlike cpuid, these also ask whether the operating system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return {{"avx2", "portable", avx2},
          {"avx2_vnni", "avx2", (newer & 1 << 4) != 0},
          {"avx512", "portable", avx2 && avx512},
          {"avx512_vnni", "avx512", __builtin_cpu_supports("avx512vnni") != 0},
          {"avx512_bf16", "avx512_vnni", (newer & 1 << 5) != 0},
          {"amx", "avx512_bf16", may_use_amx()}};
}
#elif defined(__aarch64__) && defined(__linux__)
std::vector<Requirement> requirements() {
  // Older headers lack the names.
  constexpr unsigned long kDotProduct = 1 << 20, kBf16 = 1 << 14, kI8mm = 1 << 13;
  return {{"neon_dot", "portable", (getauxval(AT_HWCAP) & kDotProduct) != 0},
          {"neon_bf16", "neon_dot", (getauxval(AT_HWCAP2) & kBf16) != 0},
          {"neon_i8mm", "neon_bf16", (getauxval(AT_HWCAP2) & kI8mm) != 0}};
}
#elif defined(__aarch64__) && defined(__APPLE__)
std::vector<Requirement> requirements() {
  return {{"neon_dot", "portable", true}};  // every Arm Mac has it
}
#else
std::vector<Requirement> requirements() { return {}; }
#endif

std::vector<Path> find_paths() {
  const struct {
    std::string name;
    void (*install)(Kernels&);
  } built[] = {
#define MOE_BUILT(name) {#name, name::install},
      MOE_BUILT_PATHS
#undef MOE_BUILT
  };
  std::vector<Path> paths = {{"portable", {}}};
  portable::install(paths[0].kernels);
  for (const Requirement& requirement : requirements()) {
    const auto is_base = [&](const Path& path) { return path.name == requirement.extends; };
    const auto base = std::find_if(paths.begin(), paths.end(), is_base);
    if (!requirement.is_met || base == paths.end()) continue;
    Path path = {requirement.name, base->kernels};
    for (const auto& candidate : built) {
      if (candidate.name != path.name) continue;
      candidate.install(path.kernels);
      paths.push_back(path);
    }
  }
  return paths;
}

}  // namespace

const std::vector<Path>& available_paths() {
  static const std::vector<Path> paths = find_paths();
  return paths;
}

}  // namespace moe
