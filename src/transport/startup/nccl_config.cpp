#include "transport/startup/nccl_config.hpp"

#include <cstdlib>
#include <fstream>

namespace checked_nccl {

std::string ncclVariable(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) {
    return value;
  }
  const char* named = std::getenv("NCCL_CONF_FILE");
  const char* home = std::getenv("HOME");
  const std::string own = named != nullptr && *named != '\0' ? named
                          : home != nullptr                  ? std::string(home) + "/.nccl.conf"
                                                             : "";
  // As strict as NCCL's own reader: a line that it ignores must not move the checker elsewhere.
  for (const std::string& path : {own, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + "=")) {
        return line.substr(name.size() + 1,
                           line.size() - name.size() - (line.ends_with('\r') ? 2 : 1));
      }
    }
  }
  return {};
}

}  // namespace checked_nccl
