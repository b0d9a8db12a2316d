#pragma once

#include <cstdint>
#include <type_traits>

#include "core/call/call.hpp"

namespace checked_nccl {

enum class SitePolicy : std::uint8_t { Off, Warn, Error };

/// The fixed-size digest of one rank's call, or of several ranks' calls merged.
///
/// Merging is associative and commutative in all that decides the outcome, so votes can be
/// combined in any tree and every rank still comes to the same result.
struct Vote {
  enum Flag : std::uint16_t {
    OpDiffers = 1,
    FieldsDiffer = 2,
    KeysDiffer = 4,
    Unchecked = 8,
    AnySite = 16,
    Invalid = 32,
    ChecksValues = 64,
    SkipsValues = 128,
    StacksDiffer = 256,
    NamesDiffer = 512,
    SharedSlots = 1024,
    Predicted = 2048,  ///< Some member has launched the call without waiting for the result.
  };

  std::uint64_t fields = 0;  ///< Hashes all that must be equal, with shapes reduced to sizes.
  std::uint64_t shapes =
      0;  ///< Hashes the shapes or FSDP's module; 0 for flat tensors, which fit any.
  /// Each all_to_all part is added by its sender and subtracted by its receiver, so the total over
  /// all ranks is 0 if they agree. In a split, each member of a child passes a part to the next.
  std::uint64_t balance = 0;
  SiteKey site{};              ///< The deepest stack among the merged votes.
  std::uint32_t stack = 0;     ///< `Site::whole`.
  std::uint32_t lowSite = 0;   ///< The least `Site::hash` among the merged votes.
  std::uint32_t highSite = 0;  ///< The greatest. The two name a pair of sites alike on every rank.
  std::uint32_t label = 0;     ///< 0 fits any label.
  std::array<std::uint16_t, 3> names{};  ///< Hashes each kind of `ValueName`; 0 fits any.
  /// The place in the group, plus 1, of the member that all others were waiting for; 0 if none was.
  std::uint16_t last = 0;
  std::uint16_t flags = 0;
  std::uint8_t family = 0;
  std::uint8_t lacksGpu = 0;  ///< Some rank's answer is `GpuChoice::NotChosen`.

  bool has(Flag flag) const { return (flags & flag) != 0; }
  void raise(Flag flag, bool condition) { flags |= condition ? int{flag} : 0; }
  void merge(const Vote& other);

  /// Whether the merged votes, which may be only some of the group's, rule the call out.
  bool conflicts(SitePolicy policy) const;

  /// Whether the call may run, given the merged votes of the whole group.
  bool approves(SitePolicy policy) const;

  /// Whether the calls came from different lines, or are for values of different names.
  bool apart() const { return (has(KeysDiffer) && has(StacksDiffer)) || has(NamesDiffer); }

  /// Whether they are apart at a call where the ranks are expected not to be.
  bool sitesMatter() const {
    return apart() && (has(NamesDiffer) || !has(AnySite)) && !has(Unchecked);
  }
};
static_assert(sizeof(Vote) == 64 && std::has_unique_object_representations_v<Vote>);

/// `index` is the calling rank's position in the group.
Vote voteFor(const Call& call, std::size_t index);

/// The share of `Vote::balance` that an all_to_all has with the members at these places.
std::uint64_t balanceWith(const Call& call, std::size_t index, const Ranks& places);

}  // namespace checked_nccl
