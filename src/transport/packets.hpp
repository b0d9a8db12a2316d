#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/types.hpp"

namespace checked_nccl {

/// A secret that a rank publishes in the job's store. Only those who present it are listened to.
using Token = std::array<std::uint64_t, 2>;

/// The first bytes of every connection. Nothing more is read from one whose token is wrong.
struct Hello {
  Token token{};  ///< The receiver's.
  std::int64_t from = 0;
  Id lane = 0;                   ///< Set where the connection only delivers this lane's board,
  std::uint64_t boardBytes = 0;  ///< of this size.
};

inline constexpr std::size_t kLargestPacket = std::size_t{16} << 20U;

/// Puts the payload's length before it.
std::string packet(std::string_view payload);

/// Cuts a stream of bytes back into payloads.
class PacketReader {
 public:
  void feed(std::string_view bytes);

  /// The next whole payload. It is valid until the next `feed`.
  std::optional<std::string_view> next();

  /// The stream announced a packet above the cap, and cannot be read any further.
  bool broken() const { return broken_; }

 private:
  std::string buffer_;
  std::size_t consumed_ = 0;
  bool broken_ = false;
};

}  // namespace checked_nccl
