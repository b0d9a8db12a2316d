#include "os/signals.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <utility>

namespace checked_nccl {
namespace {

using Handler = void (*)(int);

Handler handlerOf(int signal) {
  struct sigaction current{};
  ::sigaction(signal, nullptr, &current);
  return (current.sa_flags & SA_SIGINFO) != 0 ? SIG_ERR : current.sa_handler;
}

/// Keeps the signal's flags and mask.
void replaceHandler(int signal, Handler handler, int moreFlags = 0) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  action.sa_handler = handler;
  action.sa_flags |= moreFlags;
  ::sigaction(signal, &action, nullptr);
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

std::atomic<Handler> programsInterruptHandler = nullptr;
std::atomic<std::uint64_t> interrupts = 0;
std::atomic<int> watches = 0;

void onInterrupt(int signal) {
  programsInterruptHandler.load()(signal);
  ++interrupts;
}

}  // namespace

void termination::hold() {
  if (handlerOf(SIGTERM) == SIG_DFL) {
    holder = ::getpid();
    replaceHandler(SIGTERM, onTermination, SA_RESTART);
  }
}

bool termination::requested() { return terminationRequested && holder.load() == ::getpid(); }

void termination::release() {
  if (handlerOf(SIGTERM) == onTermination) {
    std::signal(SIGTERM, SIG_DFL);
  }
  if (requested()) {
    dieOfTermination();
  }
}

InterruptWatch::InterruptWatch() : taken_(interrupts) { ++watches; }

InterruptWatch::~InterruptWatch() {
  if (--watches == 0 && handlerOf(SIGINT) == onInterrupt) {
    replaceHandler(SIGINT, programsInterruptHandler);
  }
}

bool InterruptWatch::take() {
  const Handler current = handlerOf(SIGINT);
  if (current != onInterrupt && current != SIG_DFL && current != SIG_IGN && current != SIG_ERR) {
    programsInterruptHandler = current;
    replaceHandler(SIGINT, onInterrupt);
  }
  const std::uint64_t count = interrupts;
  return std::exchange(taken_, count) != count;
}

}  // namespace checked_nccl
