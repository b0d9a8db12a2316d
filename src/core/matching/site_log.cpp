#include "core/matching/site_log.hpp"

namespace checked_nccl {
namespace {

constexpr std::size_t kFirstKept = 2;
constexpr std::size_t kMostKept = 6;
constexpr std::size_t kMostPlaces = 4096;

}  // namespace

bool SiteLog::record(Seq seq, const StepCall& call, const Vote& result) {
  if (result.apart()) {
    part({seq, call.whole()}, result);
    const bool metAtBoth =
        meetingPlaces_.contains(result.lowSite) && meetingPlaces_.contains(result.highSite);
    return result.sitesMatter() && (metAtBoth || result.has(Vote::NamesDiffer));
  }
  for (auto divergence = divergences_.rbegin(); apart_ && divergence != divergences_.rend();
       ++divergence) {
    divergence->end = divergence->end == 0 ? seq : divergence->end;
  }
  apart_ = apartWhereItMatters_ = false;
  lastMetSeq_ = seq;
  lastMet_ = call;
  const std::pair places(result.lowSite, result.highSite);
  if (std::exchange(lastPlaces_, places) != places && meetingPlaces_.size() < kMostPlaces) {
    meetingPlaces_.insert(result.lowSite);
    meetingPlaces_.insert(result.highSite);
  }
  return false;
}

void SiteLog::part(const Numbered& entry, const Vote& result) {
  // A run often opens with a barrier or broadcast that is apart by design, so the first call in it
  // at which ranks should have met is kept as well.
  if (!apart_ || (!apartWhereItMatters_ && result.sitesMatter())) {
    if (divergences_.size() == kMostKept) {
      divergences_.erase(divergences_.begin() + kFirstKept);
    }
    divergences_.push_back(
        {.at = entry, .lastMet = apart_ ? Numbered{} : Numbered{lastMetSeq_, lastMet_.whole()}});
  }
  apart_ = true;
  apartWhereItMatters_ = apartWhereItMatters_ || result.sitesMatter();
}

}  // namespace checked_nccl
