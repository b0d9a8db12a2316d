#include "core/call/site.hpp"

#include <algorithm>
#include <utility>

#include "core/base/hash.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

// clang-format off
constexpr auto kFeatures = std::to_array<FeatureInfo>({
    {Feature::None, "nothing"},
    {Feature::Save, "torch.distributed.checkpoint.save",
     "Unlike torch.save, it must be called on every rank, or else with no_dist=True."},
    {Feature::AsyncSave, "torch.distributed.checkpoint.async_save",
     "Unlike torch.save, it must be called on every rank, or else with no_dist=True."},
    {Feature::Load, "torch.distributed.checkpoint.load",
     "Unlike torch.load, it must be called on every rank, or else with no_dist=True."},
    {Feature::StateDict, "the state_dict of a sharded model",
     "Get or set it on every rank, even if only one of them is to write the file."},
    {Feature::Compile, "a compilation by torch.compile",
     "All ranks must compile and recompile at the same step. TORCH_LOGS=recompiles shows why one "
     "did; for a size that varies, use torch._dynamo.mark_dynamic."},
    {Feature::Pipeline, "a pipeline schedule", "Every stage must run it, equally often."},
    {Feature::SyncBatchNorm, "SyncBatchNorm",
     "In training mode, every rank must run the same SyncBatchNorm layers."},
    {Feature::DTensor, "a DTensor's redistribution",
     "Every rank of the mesh must run it, with the same placements. That includes full_tensor()."},
    {Feature::ClipGradients, "clip_grad_norm_", "Sharded gradients must be clipped on every rank."},
    {Feature::DdpConstructor, "DistributedDataParallel's constructor",
     "Every rank must wrap the same models, in the same order."},
    {Feature::Consolidate, "ZeroRedundancyOptimizer.consolidate_state_dict",
     "Call it on every rank, and only state_dict() on one."},
    {Feature::DeviceMesh, "the making of a DeviceMesh",
     "Every rank must make the same meshes, in the same order."},
});
static_assert(coversEnum(kFeatures, &FeatureInfo::feature), "kFeatures needs one row for each");
// clang-format on

/// The part of a file's path that is inside its site-packages, or else its name.
std::string_view shownPath(const Frame& frame) {
  constexpr std::string_view kFolder = "-packages/";
  const std::string_view file = frame.file;
  const std::size_t folder = frame.library ? file.rfind(kFolder) : std::string_view::npos;
  return folder == std::string_view::npos ? baseName(file) : file.substr(folder + kFolder.size());
}

}  // namespace

bool sameFunction(const Frame& a, const Frame& b) {
  return a.function == b.function && baseName(a.file) == baseName(b.file);
}

const FeatureInfo& info(Feature feature) { return kFeatures.at(static_cast<std::size_t>(feature)); }

SitePtr makeSite(Stack stack, Origin origin) {
  Site site{.stack = std::move(stack), .origin = std::move(origin)};
  const bool anyOwn = !std::ranges::all_of(site.stack, &Frame::library);
  Hasher keyed;
  Hasher whole;
  std::size_t used = 0;
  for (std::size_t i = 0; i < site.stack.size(); ++i) {
    const Frame& frame = site.stack[i];
    const std::uint64_t function = hashOf(baseName(frame.file), frame.function);
    whole.add(function).add(frame.line);
    site.whole = static_cast<std::uint32_t>(Hasher(whole).finish());
    if (used < kSiteDepth && !(anyOwn && frame.library)) {
      // The line is added, so that two in one function never collide.
      const auto line = static_cast<std::uint32_t>(frame.line);
      site.key[used++] = static_cast<std::uint16_t>((((function >> 1U) + line) % 0xffff) + 1);
      site.hash = static_cast<std::uint32_t>(Hasher(keyed.add(function).add(line)).finish());
      site.depth = i + 1;
      site.path = site.whole;
    }
  }
  if (!anyOwn) {
    site.depth = site.stack.size();
    site.path = site.whole;
  }
  return std::make_shared<const Site>(std::move(site));
}

const SitePtr& unknownSite() {
  // Never destroyed: the monitor thread may outlive static destructors.
  static const auto* const site = new SitePtr(makeSite({}));
  return *site;
}

bool sameKey(const SiteKey& a, const SiteKey& b) {
  for (std::size_t i = 0; i < kSiteDepth && a[i] != 0 && b[i] != 0; ++i) {
    if (a[i] != b[i]) {
      return false;
    }
  }
  return true;
}

std::optional<std::size_t> forkFrom(const Site& own, const Site& other) {
  if (own.whole == other.whole || own.stack.empty() || other.stack.empty()) {
    return std::nullopt;
  }
  // Equal sites may differ further out, which is no reason to tell them apart.
  const bool same = sameKey(own.key, other.key);
  const std::size_t ownDepth = same ? own.depth : own.stack.size();
  const std::size_t otherDepth = same ? other.depth : other.stack.size();
  for (std::size_t left = ownDepth; left > 0; --left) {
    std::size_t otherLeft = otherDepth;
    while (otherLeft > 0 && !sameFunction(own.stack[left - 1], other.stack[otherLeft - 1])) {
      --otherLeft;
    }
    if (otherLeft == 0) {
      continue;
    }
    while (left > 0 && otherLeft > 0 &&
           sameFunction(own.stack[left - 1], other.stack[otherLeft - 1]) &&
           own.stack[left - 1].line == other.stack[otherLeft - 1].line) {
      --left;
      --otherLeft;
    }
    return left == 0 ? std::nullopt : std::optional(left - 1);
  }
  return ownDepth - 1;
}

bool samePath(const Site& a, const Site& b) {
  const auto inLibrary = [](const Site& own, const Site& other) {
    const std::optional<std::size_t> at = forkFrom(own, other);
    return at && own.stack[*at].library;
  };
  return a.path == b.path || (sameSite(a, b) && !inLibrary(a, b) && !inLibrary(b, a));
}

std::string_view packageOf(const Frame& frame) {
  const std::string_view path = shownPath(frame);
  return path.substr(0, path.find('/'));
}

std::string place(const Frame& frame) { return cat(shownPath(frame), ":", frame.line); }

std::string place(const Stack& stack) {
  if (stack.empty()) {
    return "an unknown line";
  }
  const auto own = std::find_if(stack.begin(), stack.end(), [](auto& f) { return !f.library; });
  return place(own == stack.end() ? stack.front() : *own);
}

std::string fullPlace(const Stack& stack) {
  const bool through =
      !stack.empty() && stack.front().library && place(stack) != place(stack.front());
  return place(stack) + (through ? " through " + place(stack.front()) : "");
}

}  // namespace checked_nccl
