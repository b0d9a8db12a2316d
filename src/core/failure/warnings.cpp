#include "core/failure/warnings.hpp"

#include "core/base/timing.hpp"

namespace checked_nccl {

void Warnings::raise(Rank first, const Warning& warning, Time now) {
  if (!known_.insert(warning.key).second) {
    return;
  }
  if (first == peers_.self() || peers_.gone(first)) {
    environment_.notify({Event::Type::Authored, {}, warning.report});
  } else {
    environment_.send(first, warning);
    unconfirmed_[warning.key] = {now + kArbiterSilences * kSilence, warning.report};
  }
}

void Warnings::receive(Rank from, const Warning& warning) {
  if (known_.insert(warning.key).second) {
    environment_.notify({Event::Type::Authored, {}, warning.report});
  }
  environment_.send(from, WarningHeard{warning.key});
}

void Warnings::tick(Time now) {
  std::erase_if(unconfirmed_, [&](const auto& entry) {
    const auto& [deadline, report] = entry.second;
    if (now >= deadline) {
      environment_.notify({Event::Type::Authored, {}, report});
    }
    return now >= deadline;
  });
}

}  // namespace checked_nccl
