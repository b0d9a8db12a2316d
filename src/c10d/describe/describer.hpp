#pragma once

#include <stdexcept>
#include <string>

#include "c10d/describe/dialect.hpp"
#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// Arguments that the inner backend would reject on this rank alone.
class Malformed : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// Turns the arguments of a collective into a Call, for any backend but NCCL. It throws Malformed
/// where the inner backend would refuse them, so that a rejected call takes no sequence number.
class Describer {
 public:
  Describer(Dialect dialect, Ranks members, std::size_t index)
      : dialect_(dialect), members_(std::move(members)), index_(index) {}

  Call describe(const Operands& operands) const;

 private:
  Dialect dialect_;
  Ranks members_;
  std::size_t index_;
};

}  // namespace checked_nccl
