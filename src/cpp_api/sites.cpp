#include "cpp_api/sites.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <map>
#include <mutex>
#include <span>
#include <string_view>

#include "core/base/containers.hpp"
#include "core/base/text.hpp"
#include "os/fork_guard.hpp"

#ifdef CHECKED_NCCL_BACKTRACE_HEADER
#include CHECKED_NCCL_BACKTRACE_HEADER
#endif

namespace checked_nccl {
namespace {

constexpr std::size_t kMostFrames = 48;
constexpr std::size_t kMostCachedSites = 4096;

bool isHiddenBinary(std::string_view path) {
  constexpr std::array kPrefixes = {"libchecked_nccl", "libtorch", "libc10",     "libc.so",
                                    "libstdc++",       "libc++",   "libpthread", "ld-"};
  return std::ranges::any_of(kPrefixes,
                             [&](const char* name) { return baseName(path).starts_with(name); });
}

/// Code from torch's headers and the standard library's is compiled into the user's binary.
bool isHidden(const Frame& frame) {
  constexpr std::array kFolders = {"/include/c++/", "/include/torch/", "/include/ATen/",
                                   "/include/c10/"};
  return frame.function == "_start" || std::ranges::any_of(kFolders, [&](const char* folder) {
           return frame.file.find(folder) != std::string::npos;
         });
}

std::string functionName(const char* symbol) {
  std::string name = symbol != nullptr ? boost::core::demangle(symbol) : "?";
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  for (std::size_t at = 0; (at = name.find(kAnonymous)) != std::string::npos;) {
    name.erase(at, kAnonymous.size());
  }
  name.erase(std::min(name.find('('), name.size()));
  return name.ends_with("operator") ? name + "()" : name;
}

/// One frame for each function that was inlined at this address, innermost first.
Stack sourceLines([[maybe_unused]] std::uintptr_t address) {
  Stack stack;
#ifdef CHECKED_NCCL_BACKTRACE_HEADER
  const auto ignore = [](void*, const char*, int) {};
  static backtrace_state* const state = backtrace_create_state(nullptr, 1, ignore, nullptr);
  const auto add = [](void* found, std::uintptr_t, const char* file, int line,
                      const char* function) {
    if (file != nullptr) {
      static_cast<Stack*>(found)->push_back({file, line, functionName(function)});
    }
    return 0;
  };
  backtrace_pcinfo(state, address, add, ignore, &stack);
#endif
  return stack;
}

SitePtr resolve(std::span<void* const> addresses) {
  Stack stack;
  for (void* const returnAddress : addresses) {
    const char* call = static_cast<const char*>(returnAddress) - 1;
    Dl_info binary{};
    if (::dladdr(call, &binary) == 0 || isHiddenBinary(binary.dli_fname)) {
      continue;
    }
    Stack frames = sourceLines(reinterpret_cast<std::uintptr_t>(call));
    if (frames.empty()) {
      const auto offset = static_cast<int>(call - static_cast<const char*>(binary.dli_fbase));
      frames = {{binary.dli_fname, offset, functionName(binary.dli_sname), true}};
    }
    std::ranges::copy_if(frames, std::back_inserter(stack), [](auto& f) { return !isHidden(f); });
  }
  return makeSite(std::move(stack));
}

struct Cache {
  std::mutex mutex;
  BoundedCache<std::map<std::string, SitePtr, std::less<>>, kMostCachedSites> sites;
};

}  // namespace

SitePtr nativeSite() {
  std::array<void*, kMostFrames> addresses{};
  const auto count = static_cast<std::size_t>(::backtrace(addresses.data(), kMostFrames));
  const std::string_view key(reinterpret_cast<const char*>(addresses.data()),
                             count * sizeof(void*));
  auto& cache = perProcess<Cache>();
  const std::scoped_lock lock(cache.mutex);
  return cache.sites.get(key, [&] { return resolve({addresses.data(), count}); });
}

}  // namespace checked_nccl
