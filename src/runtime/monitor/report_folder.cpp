#include <cerrno>
#include <fstream>
#include <map>
#include <set>

#include "core/base/text.hpp"
#include "os/folders.hpp"
#include "runtime/monitor/reporter.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {
namespace {

namespace fs = std::filesystem;

bool isOnlyEvidence(const fs::path& trace) {
  std::string head(1024, '\0');
  std::ifstream(trace).read(head.data(), std::ssize(head));
  const auto has = [&](const char* text) { return head.find(text) != std::string::npos; };
  return has(R"("reports":[])") && (has(R"("reason":"stall")") || has(R"("reason":"signal")"));
}

struct JobFiles {
  std::set<fs::path> traces;
  std::set<fs::path> notices;
};

}  // namespace

std::error_code writeAtomically(const fs::path& target, const std::string& text) {
  const fs::path folder = target.parent_path();
  const fs::path partial = folder / cat(".partial-", std::hex, randomNumber());
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    return error;
  }
  std::ofstream file(partial);
  file << text << '\n';
  file.close();
  if (file) {
    fs::rename(partial, target, error);
  } else {
    error.assign(errno != 0 ? errno : EIO, std::generic_category());
  }
  std::error_code ignored;
  fs::remove(partial, ignored);
  return error;
}

void breakSeals(const fs::path& folder) {
  for (const fs::directory_entry& entry : entriesOf(folder)) {
    if (std::error_code ignored;
        entry.path().filename().string().starts_with(".seal-") && !entry.is_symlink(ignored)) {
      fs::permissions(entry.path(), fs::perms::none, ignored);
    }
  }
}

void pruneEvidence(const fs::path& folder) {
  constexpr std::size_t kJobsKept = 32;
  const auto longAgo = fs::file_time_type::clock::now() - std::chrono::hours(24);
  std::error_code error;
  std::map<std::string, JobFiles> jobs;
  for (const fs::directory_entry& entry : entriesOf(folder)) {
    const std::string name = entry.path().filename().string();
    const bool trace = name.starts_with("trace-");
    if ((trace || name.starts_with("notice-")) && name.ends_with(".json") &&
        entry.is_regular_file(error)) {
      JobFiles& job = jobs[name.substr(0, name.rfind('-')).substr(name.find('-'))];
      (trace ? job.traces : job.notices).insert(entry.path());
    } else if (name.starts_with(".partial-") && entry.last_write_time(error) < longAgo && !error) {
      fs::remove(entry.path(), error);  // Its writer was killed.
    }
  }
  std::multimap<fs::file_time_type, const JobFiles*> byAge;
  for (auto job = jobs.begin(); jobs.size() > kJobsKept && job != jobs.end(); ++job) {
    const auto& [traces, notices] = job->second;
    if (traces.empty() || isOnlyEvidence(*traces.begin())) {
      byAge.emplace(fs::last_write_time(*(traces.empty() ? notices : traces).begin(), error),
                    &job->second);
    }
  }
  for (; byAge.size() > kJobsKept; byAge.erase(byAge.begin())) {
    const auto& [traces, notices] = *byAge.begin()->second;
    for (const fs::path& trace : traces) {
      if (isOnlyEvidence(trace)) {
        fs::remove(trace, error);
      }
    }
    std::ranges::for_each(notices, [&](const fs::path& notice) { fs::remove(notice, error); });
  }
}

}  // namespace checked_nccl
