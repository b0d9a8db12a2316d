#pragma once

#include <cstdint>
#include <string_view>

namespace checked_nccl {

/// Which inner backend's rules apply: what it rejects, and how it reads a view.
enum class Dialect : std::uint8_t {
  Gloo,
  OldNccl,   ///< torch's ProcessGroupNCCL, which "nccl" means up to torch 2.14.
  NewNccl,   ///< `nccl2`, which it means from 2.15.
  LazyNccl,  ///< The new one, with a communicator for each pair's single messages as in the old.
  Other,
};

constexpr bool isNewNccl(Dialect dialect) {
  return dialect == Dialect::NewNccl || dialect == Dialect::LazyNccl;
}

constexpr bool isNccl(Dialect dialect) { return dialect == Dialect::OldNccl || isNewNccl(dialect); }

/// From a backend's own name for itself. The name that it is registered under does not tell.
constexpr Dialect dialectOf(std::string_view backendName) {
  return backendName == "gloo"              ? Dialect::Gloo
         : backendName == "nccl2-lazy"      ? Dialect::LazyNccl
         : backendName.starts_with("nccl2") ? Dialect::NewNccl
         : backendName.starts_with("nccl")  ? Dialect::OldNccl
                                            : Dialect::Other;
}

}  // namespace checked_nccl
