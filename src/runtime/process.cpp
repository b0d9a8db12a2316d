#include "runtime/process.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>

#include "core/text.hpp"
#include "transport/fork_guard.hpp"

namespace checked_nccl {
namespace {

std::atomic<Interpreter*>& currentInterpreter() {
  static std::atomic<Interpreter*> current = new Interpreter;
  return current;
}

std::atomic<pid_t> holder = 0;
std::atomic<bool> terminationRequested = false;

void dieOfTermination() {
  std::signal(SIGTERM, SIG_DFL);
  ::kill(::getpid(), SIGTERM);
}

void onTermination(int /*signal*/) {
  if (holder.load() == ::getpid()) {
    terminationRequested = true;
  } else {  // A forked child has inherited the handler.
    dieOfTermination();
  }
}

bool terminationHandlerIs(void (*handler)(int)) {
  struct sigaction current{};
  return ::sigaction(SIGTERM, nullptr, &current) == 0 && current.sa_handler == handler;
}

}  // namespace

ContextPtr& threadContext() {
  thread_local ContextPtr context;
  return context;
}

Interpreter& interpreter() { return *currentInterpreter().load(); }

void setInterpreter(Interpreter& replacement) { currentInterpreter().store(&replacement); }

Time monotonicNow() { return std::chrono::steady_clock::now().time_since_epoch(); }

std::int64_t threadId() {
  thread_local std::int64_t id = 0;
  thread_local unsigned generation = 0;
  if (id == 0 || generation != forkGeneration()) {
    id = ::syscall(SYS_gettid);
    generation = forkGeneration();
  }
  return id;
}

bool sleepsOn(std::int64_t thread, const void* object, std::size_t size) {
  std::ifstream file(cat("/proc/self/task/", thread, "/syscall"));
  file.imbue(std::locale::classic());
  long call = -1;
  std::uintptr_t address = 0;
  file >> call >> std::hex >> address;
  return file && call == SYS_futex && address - reinterpret_cast<std::uintptr_t>(object) < size;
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

void termination::hold() {
  if (terminationHandlerIs(SIG_DFL)) {
    holder = ::getpid();
    struct sigaction action{};
    action.sa_handler = onTermination;
    action.sa_flags = SA_RESTART;
    ::sigaction(SIGTERM, &action, nullptr);
  }
}

bool termination::requested() { return terminationRequested && holder.load() == ::getpid(); }

void termination::release() {
  if (terminationHandlerIs(onTermination)) {
    std::signal(SIGTERM, SIG_DFL);
  }
  if (requested()) {
    dieOfTermination();
  }
}

}  // namespace checked_nccl
