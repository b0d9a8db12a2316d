#include "core/failure/warnings.hpp"

#include "core/base/timing.hpp"

namespace checked_nccl {

void Warnings::print(const Warning& warning) {
  warning.report ? environment_.notify({Event::Type::Authored, {}, warning.report})
                 : environment_.notice(warning.notice);
}

void Warnings::raise(Rank first, const Warning& warning, Time now) {
  if (!known_.insert(warning.key).second || (!warning.report && warning.notice.empty())) {
    return;
  }
  if (first == peers_.self() || peers_.gone(first)) {
    print(warning);
  } else {
    environment_.send(first, warning);
    unconfirmed_[warning.key] = {now + kArbiterSilences * kSilence, warning};
  }
}

void Warnings::receive(Rank from, const Warning& warning) {
  if (known_.insert(warning.key).second) {
    print(warning);
  }
  environment_.send(from, WarningHeard{warning.key});
}

void Warnings::tick(Time now) {
  std::erase_if(unconfirmed_, [&](const auto& entry) {
    const auto& [deadline, warning] = entry.second;
    if (now >= deadline) {
      print(warning);
    }
    return now >= deadline;
  });
}

}  // namespace checked_nccl
