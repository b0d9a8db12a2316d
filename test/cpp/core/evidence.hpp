#pragma once

// Every sentence of a report has a pair of scenes that differ in one piece of evidence. It must
// appear in one, and not in the other.

#include <gmock/gmock.h>

#include <functional>

#include "core/scene.hpp"

namespace checked_nccl::test {

/// What a rank would report of the scene.
inline Finding findingIn(const Scene& scene, SitePolicy policy = SitePolicy::Warn) {
  constexpr Time kWaited = std::chrono::seconds(2);
  const StuckCall stuck = scene.stuck(policy);
  std::optional<Diagnosis> found = diagnoseDevice(stuck);
  if (!found && !scene.pending.callId.p2p) {
    found = scene.pending.matched ? diagnoseRefusal(stuck) : diagnoseMismatch(stuck);
  }
  found = found ? found : diagnoseDeparture(stuck);
  found = found ? found : diagnoseLink(stuck);
  if (std::optional<Cycle> cycle = found ? std::nullopt : diagnoseCycle(stuck)) {
    noteDoubt(*cycle, kWaited);
    found = cycle->diagnosis;
  }
  Finding finding = (found ? *found : diagnoseLateness(stuck, kWaited)).finding;
  addHistory(stuck, finding);
  addCause(stuck, finding);
  return finding;
}

/// `build(true)` must give a finding with all of these sentences, and `build(false)` one with none.
inline void needs(std::initializer_list<std::string_view> codes,
                  const std::function<Finding(bool)>& build, int line = __builtin_LINE()) {
  for (const bool given : {true, false}) {
    const Finding finding = build(given);
    std::vector<std::string_view> said;
    for (const Row& row : finding.rows) {
      said.push_back(row.state.code.name);
    }
    for (const auto* sentences : {&finding.notes, &finding.helps}) {
      for (const Sentence& sentence : *sentences) {
        said.push_back(sentence.code.name);
      }
    }
    for (const std::string_view code : codes) {
      EXPECT_EQ(std::ranges::count(said, code) != 0, given)
          << "line " << line << ": " << code << " in\n"
          << render(finding, 1)->text;
    }
  }
}

/// The same for a scene of `size` ranks, which `arrange(scene, given)` sets.
inline void needs(std::initializer_list<std::string_view> codes, std::size_t size,
                  const std::function<void(Scene&, bool)>& arrange, int line = __builtin_LINE()) {
  needs(
      codes,
      [&](bool given) {
        Scene scene(size);
        arrange(scene, given);
        return findingIn(scene);
      },
      line);
}

}  // namespace checked_nccl::test
