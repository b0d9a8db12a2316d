#include "os/signals.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <utility>

#include "os/fork_guard.hpp"

namespace checked_nccl {
namespace {

using Action = struct sigaction;

/// What a handler reads and writes. It counts only in the `owner`, and not in a forked child.
struct Watched {
  std::atomic<int> users = 0;
  std::atomic<int> delays = 0;
  std::atomic<std::uint64_t> came = 0;
  std::atomic<std::uint64_t> handled = 0;
  std::atomic<int> untaken = 0;  ///< Graces that have yet to see the latest signal.
  std::atomic<int> unended = 0;
  std::atomic<bool> fatal = false;  ///< The process is to die when they have all ended.
};
std::array<Watched, NSIG> watched;
std::atomic<pid_t> owner = 0;
std::atomic<bool> holding = false;
std::atomic<bool> terminationRequested = false;

Watched& stateOf(int signal) { return watched.at(static_cast<std::size_t>(signal)); }

/// Each of the program's handlers has one of ours to itself. A library that keeps ours, to call it
/// or put it back, then still gets what it had replaced.
constexpr std::size_t kMostHandlers = 16;
std::array<Action, kMostHandlers> replaced;
std::size_t replacedCount = 0;

Action actionOf(int signal) {
  Action action{};
  ::sigaction(signal, nullptr, &action);
  return action;
}

void dieOf(int signal) {
  std::signal(signal, SIG_DFL);
  ::kill(::getpid(), signal);
}

/// Graces may never come to it, if this thread was interrupted with a lock that they need.
void awaitDelays(Watched& state) {
  constexpr int kStepMs = 2;
  constexpr int kUntilTakenMs = 200;
  constexpr int kUntilEndedMs = 1200;
  state.untaken = state.unended = state.delays.load();
  ++state.came;
  for (int waited = 0;
       state.unended > 0 && waited < (state.untaken > 0 ? kUntilTakenMs : kUntilEndedMs);
       waited += kStepMs) {
    ::poll(nullptr, 0, kStepMs);
  }
}

using Front = void (*)(int, siginfo_t*, void*);

void passOn(const Action& next, Front self, int signal, siginfo_t* details, void* context) {
  const int errorBefore = errno;
  Watched& state = stateOf(signal);
  const bool own = owner == ::getpid();
  const bool held = own && signal == SIGTERM && holding;
  if (own) {
    awaitDelays(state);
  }
  if (next.sa_handler != SIG_DFL) {
    (next.sa_flags & SA_SIGINFO) != 0 ? next.sa_sigaction(signal, details, context)
                                      : next.sa_handler(signal);
    ++state.handled;
  } else if (actionOf(signal).sa_sigaction != self) {
    // A later handler has called this one, where it would have found none to call.
  } else if (held && holding) {
    terminationRequested = true;
  } else if (!own || state.fatal.exchange(true) || state.unended <= 0) {
    dieOf(signal);
  }
  errno = errorBefore;
}

template <std::size_t kIndex>
void front(int signal, siginfo_t* details, void* context) {
  passOn(replaced[kIndex], front<kIndex>, signal, details, context);
}

constexpr auto kFronts = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<Front, kMostHandlers>{front<kIndex>...};
}(std::make_index_sequence<kMostHandlers>());

/// Guards `replaced`, and makes this process the owner.
std::unique_lock<std::mutex> lockHandlers() {
  std::unique_lock lock(perProcess<std::mutex>());
  if (owner != ::getpid()) {
    for (Watched& state : watched) {
      state.users = state.delays = state.unended = 0;
      state.fatal = false;
    }
    holding = terminationRequested = false;
    owner = ::getpid();
  }
  return lock;
}

bool isSame(const Action& a, const Action& b) {
  return a.sa_handler == b.sa_handler && a.sa_flags == b.sa_flags;
}

void stepInFront(int signal, bool ofDefault) {
  const auto lock = lockHandlers();
  const Action current = actionOf(signal);
  if (std::ranges::count(kFronts, current.sa_sigaction) != 0 || current.sa_handler == SIG_IGN ||
      (current.sa_handler == SIG_DFL && !ofDefault)) {
    return;
  }
  std::size_t index = 0;
  while (index < replacedCount && !isSame(replaced.at(index), current)) {
    ++index;
  }
  if (index == kMostHandlers) {
    return;
  }
  if (index == replacedCount) {
    replaced.at(replacedCount++) = current;
  }
  Action ours = current;
  ours.sa_sigaction = kFronts.at(index);
  ours.sa_flags |= SA_SIGINFO | (current.sa_handler == SIG_DFL ? SA_RESTART : 0);
  Action found{};
  ::sigaction(signal, &ours, &found);
  if (!isSame(found, current)) {  // The program has just set another.
    ::sigaction(signal, &found, nullptr);
  }
}

void countUser(int signal, int change) {
  const auto lock = lockHandlers();
  const auto* ours = std::ranges::find(kFronts, actionOf(signal).sa_sigaction);
  const int users = stateOf(signal).users += change;
  if (users == 0 && ours != kFronts.end()) {
    ::sigaction(signal, &replaced.at(static_cast<std::size_t>(ours - kFronts.begin())), nullptr);
  }
}

}  // namespace

void termination::hold() {
  stepInFront(SIGTERM, true);
  if (!holding.exchange(true)) {
    countUser(SIGTERM, 1);
  }
}

bool termination::requested() { return terminationRequested && owner == ::getpid(); }

void termination::release() {
  if (owner == ::getpid() && holding.exchange(false)) {
    countUser(SIGTERM, -1);
  }
  if (requested()) {
    dieOf(SIGTERM);
  }
}

InterruptWatch::InterruptWatch() : taken_(stateOf(SIGINT).handled) { countUser(SIGINT, 1); }

InterruptWatch::~InterruptWatch() { countUser(SIGINT, -1); }

bool InterruptWatch::take() {
  stepInFront(SIGINT, false);
  const std::uint64_t count = stateOf(SIGINT).handled;
  return std::exchange(taken_, count) != count;
}

SignalDelay::SignalDelay(int signal) : signal_(signal), taken_(stateOf(signal).came) {
  countUser(signal, 1);
  ++stateOf(signal).delays;
  stepInFront(signal, true);
}

SignalDelay::~SignalDelay() {
  --stateOf(signal_).delays;
  take();
  end();
  countUser(signal_, -1);
}

bool SignalDelay::take() {
  stepInFront(signal_, true);
  Watched& state = stateOf(signal_);
  const std::uint64_t count = state.came;
  if (std::exchange(taken_, count) == count) {
    return false;
  }
  --state.untaken;
  return running_ = true;
}

void SignalDelay::end() {
  Watched& state = stateOf(signal_);
  if (std::exchange(running_, false) && --state.unended <= 0 && state.fatal.exchange(false)) {
    dieOf(signal_);
  }
}

}  // namespace checked_nccl
