#pragma once

// Tables with one row for each value of an enum, which Boost.Describe counts for the compiler.

#include <array>
#include <boost/describe.hpp>
#include <boost/mp11/list.hpp>

namespace checked_nccl {

template <typename Enum>
inline constexpr std::size_t kValueCount =
    boost::mp11::mp_size<boost::describe::describe_enumerators<Enum>>::value;

/// Whether each value of the enum has a row with a name, and the rows are in the enum's order.
template <typename Row, std::size_t Count, typename Enum>
consteval bool coversEnum(const std::array<Row, Count>& rows, Enum Row::* key) {
  for (std::size_t i = 0; i < Count; ++i) {
    if (rows[i].*key != static_cast<Enum>(i) || rows[i].name.empty()) {
      return false;
    }
  }
  return Count == kValueCount<Enum>;
}

}  // namespace checked_nccl
