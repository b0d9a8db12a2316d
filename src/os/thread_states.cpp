#include "os/thread_states.hpp"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "core/base/text.hpp"
#include "os/fork_guard.hpp"
#include "os/os.hpp"

namespace checked_nccl {
namespace {

constexpr std::array kNames = {"pt_gloo_runloop", "pt_thread_pool", "TP_UV_loop"};

/// 0 if it cannot be read.
std::uintptr_t wordAt(std::uintptr_t address) {
  std::uintptr_t word = 0;
  return copyFrom(address, &word, sizeof word) ? word : 0;
}

/// The one descriptor that the call waits to read from, or -1.
int awaitedDescriptor(const SystemCall& call) {
  const auto [first, second, third, fourth] = call.arguments;
  switch (call.number) {
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
      return static_cast<int>(first);
#ifdef SYS_poll
    case SYS_poll:
    case SYS_restart_syscall:  // How a poll goes on, with its arguments, after the process's pause.
#endif
    case SYS_ppoll: {
      pollfd only{};
      return second == 1 && copyFrom(first, &only, sizeof only) && (only.events & POLLIN) != 0
                 ? only.fd
                 : -1;
    }
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:  // As readline waits.
      return first == 1 && second != 0 ? STDIN_FILENO : -1;
    default:
      return -1;
  }
}

/// What the signal's handler is to run, and on which thread.
struct Interruption {
  static constexpr std::int64_t kRunning = -1;
  std::atomic<std::int64_t> thread = 0;
  const FunctionRef<void()>* handler = nullptr;
} interruption;

struct OneAtATime {
  std::mutex mutex;
};

/// Takes a real-time signal that the program does not use. 0 if there is none.
int freeSignal() {
  static const int number = [] {
    struct sigaction action{};
    int free = SIGRTMAX - 1;
    while (free >= SIGRTMIN &&
           (::sigaction(free, nullptr, &action), action.sa_handler != SIG_DFL)) {
      --free;
    }
    action.sa_flags = SA_RESTART;
    action.sa_handler = [](int) {
      std::int64_t own = ::syscall(SYS_gettid);
      if (interruption.thread.compare_exchange_strong(own, Interruption::kRunning)) {
        (*interruption.handler)();
        interruption.thread = 0;
      }
    };
    return free >= SIGRTMIN && ::sigaction(free, &action, nullptr) == 0 ? free : 0;
  }();
  return number;
}

}  // namespace

bool interruptThread(std::int64_t thread, FunctionRef<void()> handler) {
  const std::scoped_lock lock(perProcess<OneAtATime>().mutex);
  interruption.handler = &handler;
  interruption.thread = thread;
  const bool sent =
      freeSignal() != 0 && ::syscall(SYS_tgkill, ::getpid(), thread, freeSignal()) == 0;
  for (const Time limit = monotonicNow() + std::chrono::milliseconds(sent ? 100 : 0);
       interruption.thread != 0; sleepFor(std::chrono::microseconds(200))) {
    if (std::int64_t unanswered = thread;
        monotonicNow() >= limit && interruption.thread.compare_exchange_strong(unanswered, 0)) {
      return false;
    }
  }
  return sent;
}

std::vector<NativeFrame> nativeStackOf(std::int64_t thread, bool insist) {
  std::array<void*, 40> addresses{};
  int size = 0;
  ::backtrace(addresses.data(), 1);  // Its first use loads a library.
  if (const long call = systemCallOf(thread).number; insist || call == -1 || call == SYS_futex) {
    interruptThread(thread, [&] { size = ::backtrace(addresses.data(), addresses.size()); });
  }
  std::vector<NativeFrame> frames;
  for (void* address : std::span(addresses).first(size)) {
    if (Dl_info found{}; ::dladdr(address, &found) != 0) {
      frames.push_back({std::string(baseName(found.dli_fname)),
                        found.dli_sname != nullptr ? found.dli_sname : ""});
    }
  }
  return frames;
}

std::string threadNameOf(std::int64_t thread) {
  std::string name;
  std::ifstream(cat("/proc/self/task/", thread, "/comm")) >> name;
  return name;
}

bool copyFrom(std::uintptr_t address, void* copy, std::size_t size) {
  const iovec to{copy, size};
  const iovec from{reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
  return std::cmp_equal(::process_vm_readv(::getpid(), &to, 1, &from, 1, 0), size);
}

std::vector<std::int64_t> threadIds() {
  std::vector<std::int64_t> ids;
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end;
       !error && task != end; task.increment(error)) {
    ids.push_back(std::stoll(task->path().filename()));
  }
  return error ? std::vector<std::int64_t>{} : ids;
}

std::vector<ThreadState> callbackThreads() {
  std::vector<ThreadState> working;
  for (const std::int64_t id : threadIds()) {
    const std::string name = threadNameOf(id);
    if (std::ranges::count(kNames, name) != 0 && sleepAddress(id) == 0 &&
        std::ifstream(cat("/proc/self/task/", id, "/syscall"))) {
      working.push_back({.id = id, .gloo = name == kNames.front()});
    }
  }
  return working;
}

bool isCallbackThread() {
  thread_local const bool known = std::ranges::count(kNames, threadNameOf(threadId())) != 0;
  return known;
}

void addCallbackThreads(ThreadSample& sample, const std::vector<ThreadState>& working) {
  for (const ThreadState& thread : working) {
    const auto known = std::ranges::find(sample.threads, thread.id, &ThreadState::id);
    if (known == sample.threads.end()) {
      sample.threads.push_back(thread);
    } else if (known->stack.empty()) {
      *known = thread;
    }
  }
}

// Each library can have its own table of virtual functions for a type, so this goes by the name.
// An object starts with a pointer into that table, just after the address of its type_info, whose
// second word points to the name.
bool liesWithin(std::uintptr_t address, const std::type_info& type, std::size_t size) {
  constexpr std::size_t kWord = sizeof(std::uintptr_t);
  const std::string_view wanted(type.name());
  std::string name(wanted.size() + 1, '?');
  for (std::uintptr_t start = address / kWord * kWord; address - start < size; start -= kWord) {
    const std::uintptr_t text = wordAt(wordAt(wordAt(start) - kWord) + kWord);
    if (copyFrom(text, name.data(), name.size()) && name.back() == '\0' &&
        name.starts_with(wanted)) {
      return true;
    }
  }
  return false;
}

Blockage blockageOf(std::int64_t thread) {
  const SystemCall call = systemCallOf(thread);
  const std::uintptr_t command = call.arguments[1];
  if (call.number == SYS_flock ||
      (call.number == SYS_fcntl && (command == F_SETLKW || command == F_OFD_SETLKW))) {
    return {BlockedOn::FileLock};
  }
  const int descriptor = awaitedDescriptor(call);
  if (descriptor == STDIN_FILENO || ::isatty(descriptor) != 0) {
    return {BlockedOn::Input};
  }
  sockaddr_in6 peer{};  // The port is at the same place for IPv4.
  socklen_t size = sizeof peer;
  const bool tcp = ::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
                   (peer.sin6_family == AF_INET || peer.sin6_family == AF_INET6);
  return {.port = tcp ? ntohs(peer.sin6_port) : 0};
}

}  // namespace checked_nccl
