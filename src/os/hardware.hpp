#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// Tells what has changed in one GPU and in the host's InfiniBand ports since it was made. A source
/// that is absent says nothing. It can hang with the GPU's driver.
class HardwareWatch {
 public:
  explicit HardwareWatch(const std::string& pciBusId,
                         std::filesystem::path infiniband = "/sys/class/infiniband");

  std::vector<HardwareFact> changes();

 private:
  struct Port {
    bool active = false;
    std::uint64_t downs = 0;
  };
  struct Reading {
    bool lost = false;
    std::optional<unsigned long long> eccErrors;
    std::optional<unsigned long long> throttling;
    std::map<std::string, Port> ports;
  };

  Reading read();

  const std::filesystem::path infiniband_;
  void* device_ = nullptr;  ///< NVML's, as is the next. Both last as long as the process.
  void* events_ = nullptr;
  std::set<unsigned long long> xids_;
  Reading first_;
};

}  // namespace checked_nccl
