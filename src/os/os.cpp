#include "os/os.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <thread>

#include "core/base/text.hpp"
#include "os/fork_guard.hpp"

namespace checked_nccl {

[[gnu::hot]] Time monotonicNow() { return std::chrono::steady_clock::now().time_since_epoch(); }

Time sinceEpoch() { return std::chrono::system_clock::now().time_since_epoch(); }

[[gnu::hot]] std::int64_t threadId() {
  thread_local std::pair<std::int64_t, unsigned> known;
  if (known.first == 0 || known.second != forkGeneration()) [[unlikely]] {
    known = {::syscall(SYS_gettid), forkGeneration()};
  }
  return known.first;
}

void sleepFor(Time duration) { std::this_thread::sleep_for(duration); }

void yieldCore() { std::this_thread::yield(); }

void relaxCore() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

SystemCall systemCallOf(std::int64_t thread) {
  std::ifstream file(cat("/proc/self/task/", thread, "/syscall"));
  file.imbue(std::locale::classic());
  SystemCall call;
  file >> call.number >> std::hex;
  for (std::uintptr_t& argument : call.arguments) {
    file >> argument;
  }
  return file ? call : SystemCall{};
}

std::uintptr_t sleepAddress(std::int64_t thread) {
  const SystemCall call = systemCallOf(thread);
  const auto [address, cpuCall, value, limit] = call.arguments;
  return call.number == SYS_futex && (cpuCall & FUTEX_PRIVATE_FLAG) != 0 && limit == 0 ? address
                                                                                       : 0;
}

void printLine(const std::string& text) {
  const std::string line = text + "\n";
  for (std::size_t done = 0; done < line.size();) {
    const long count = ::write(STDERR_FILENO, line.data() + done, line.size() - done);
    if (count < 0 && errno != EINTR) {
      return;
    }
    done += static_cast<std::size_t>(std::max(count, 0L));
  }
}

}  // namespace checked_nccl
