#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/types.hpp"
#include "core/call/control_flow.hpp"

namespace checked_nccl {

struct Frame {
  std::string file;
  int line = 0;
  std::string function;
  bool library = false;  ///< In an installed package: shown only after the user's own frames.
  std::vector<Clause> clauses;  ///< Of a user's frame whose source could be read.
};

bool sameFunction(const Frame& a, const Frame& b);

/// Innermost first. Frames of torch and of Python's standard library are left out.
using Stack = std::vector<Frame>;

/// A feature of torch that makes calls for the user. Each has a row in `kFeatures`, in site.cpp.
BOOST_DEFINE_FIXED_ENUM_CLASS(Feature, std::uint8_t, None, Save, AsyncSave, Load, StateDict,
                              Compile, Pipeline, SyncBatchNorm, DTensor, ClipGradients,
                              DdpConstructor, Consolidate, DeviceMesh);

struct FeatureInfo {
  Feature feature;
  std::string_view name;
  std::string_view advice;  ///< For when only some ranks are in it.
};
const FeatureInfo& info(Feature feature);

/// What torch's own frames, which a stack leaves out, say of a call.
struct Origin {
  std::string via;  ///< The function of torch.distributed that made the call, if not obvious.
  Feature feature = Feature::None;
  bool exempt = false;       ///< Correct programs make it from different lines.
  bool nonBlocking = false;  ///< An isend or irecv.
};

inline constexpr std::size_t kSiteDepth = 6;

/// One hash for each of the user's frames, or for each library frame if there are none: innermost
/// first, padded with 0. Folders play no part, so that hosts with different install prefixes agree.
using SiteKey = std::array<std::uint16_t, kSiteDepth>;

/// Where a call was made. Immutable once built, and shared by every call from that place.
struct Site {
  Stack stack;
  Origin origin;
  SiteKey key{};
  std::size_t depth = 0;    ///< How many frames of the stack it takes to hold those of `key`.
  std::uint32_t hash = 0;   ///< Of the frames of `key`; 0 where there are none.
  std::uint32_t path = 0;   ///< Of the first `depth` frames, those of libraries included.
  std::uint32_t whole = 0;  ///< Of all frames, so that it matters not which of them are installed.
};
using SitePtr = std::shared_ptr<const Site>;

SitePtr makeSite(Stack stack, Origin origin = {});

/// The site of a call whose stack is not known. It equals every other site.
const SitePtr& unknownSite();

/// Whether one key is the inner part of the other.
bool sameKey(const SiteKey& a, const SiteKey& b);

inline bool sameSite(const Site& a, const Site& b) {
  return a.whole == b.whole || sameKey(a.key, b.key);
}

/// The place in the stack of `own` of its outermost frame that `other` does not share. Nothing if
/// all are shared. Frames outside the outermost function that both are in do not count.
std::optional<std::size_t> forkFrom(const Site& own, const Site& other);

/// Whether the calls came through the same lines, those of libraries included.
bool samePath(const Site& a, const Site& b);

/// "transformers" for a frame of that package.
std::string_view packageOf(const Frame& frame);

/// "train.py:88", or "transformers/trainer.py:2058" in an installed package.
std::string place(const Frame& frame);

/// The innermost line of the user's own code, or else the innermost line at all.
std::string place(const Stack& stack);

/// The same, with the library frame that made the call for that line, if one did.
std::string fullPlace(const Stack& stack);

}  // namespace checked_nccl
