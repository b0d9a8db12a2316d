#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/types.hpp"

namespace checked_nccl {

/// A secret that a rank publishes in the job's store. Only those who present it are listened to.
using Token = std::array<std::uint64_t, 2>;

/// The first bytes of every connection. Nothing more is read from one whose token is wrong.
struct Hello {
  // NOLINTNEXTLINE(performance-enum-size): a smaller type would leave padding on the wire.
  enum class Carries : std::uint32_t { Messages, Board, Delivery };

  Token token{};  ///< The receiver's.
  Rank from = 0;
  Carries carries = Carries::Messages;
  Id id = 0;                ///< The link, which outlasts a connection; the lane; or the key.
  std::uint64_t count = 0;  ///< The number of the first packet, or the board's bytes.
};

/// The receiver writes back how many packets it has, or this if the token is not its own.
inline constexpr std::uint64_t kWrongToken = UINT64_MAX;

template <typename T>
  requires std::has_unique_object_representations_v<T>
std::string_view bytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline constexpr std::size_t kLargestPacket = std::size_t{16} << 20U;

/// Puts the payload's length before it.
inline std::string packet(std::string_view payload) {
  return std::string(bytesOf(static_cast<std::uint32_t>(payload.size()))).append(payload);
}

/// Cuts a stream of bytes back into payloads.
class PacketReader {
 public:
  void feed(std::string_view bytes) {
    if (!broken_) {
      buffer_.erase(0, consumed_).append(bytes);
      consumed_ = 0;
    }
  }

  /// The next whole payload. It is valid until the next `feed`.
  std::optional<std::string_view> next() {
    const std::string_view rest = std::string_view(buffer_).substr(consumed_);
    std::uint32_t length = 0;
    if (rest.size() < sizeof length) {
      return std::nullopt;
    }
    std::memcpy(&length, rest.data(), sizeof length);
    broken_ = length > kLargestPacket;
    if (broken_ || rest.size() < sizeof length + length) {
      return std::nullopt;
    }
    consumed_ += sizeof length + length;
    return rest.substr(sizeof length, length);
  }

  /// The stream announced a packet above the cap, and cannot be read any further.
  bool broken() const { return broken_; }

 private:
  std::string buffer_;
  std::size_t consumed_ = 0;
  bool broken_ = false;
};

}  // namespace checked_nccl
