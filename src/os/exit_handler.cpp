#include "os/exit_handler.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "os/fork_guard.hpp"

namespace checked_nccl::process_exit {
namespace {

struct Wishes {
  std::atomic<bool> fail = false;
  std::atomic<int> skips = 0;
};

/// Handlers run newest first, so each wish adds one, ahead of those of all that is loaded by then.
void addHandler() {
  ::on_exit(
      [](int status, void* /*unused*/) {
        const bool fails = status == 0 && perProcess<Wishes>().fail;
        if (fails || perProcess<Wishes>().skips != 0) {
          std::fflush(nullptr);
          ::_exit(fails ? kStatus : status);
        }
      },
      nullptr);
}

}  // namespace

void now() { ::_exit(kStatus); }

void fail() {
  perProcess<Wishes>().fail = true;
  addHandler();
}

std::shared_ptr<void> skipTeardown() {
  auto& wishes = perProcess<Wishes>();
  ++wishes.skips;
  addHandler();
  return {&wishes, [](Wishes* made) { --made->skips; }};
}

}  // namespace checked_nccl::process_exit
