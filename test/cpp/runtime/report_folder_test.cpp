
#include <gtest/gtest.h>

#include "core/report/trace.hpp"
#include "runtime/monitor/reporter.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl::test::report_folder {
namespace {

namespace fs = std::filesystem;

class ReportFolder : public testing::Test {
 protected:
  ~ReportFolder() override { fs::remove_all(folder); }

  void write(const std::string& name, const std::string& text, int hoursAgo) {
    ASSERT_FALSE(writeAtomically(folder / name, text));
    fs::last_write_time(folder / name,
                        fs::file_time_type::clock::now() - std::chrono::hours(hoursAgo));
  }
  bool has(const std::string& name) const { return fs::exists(folder / name); }
  std::ptrdiff_t files() const { return std::distance(fs::directory_iterator(folder), {}); }

  const fs::path folder = fs::path(testing::TempDir()) / hex(randomNumber());
};

TEST_F(ReportFolder, KeepsTheLatestJobsEvidenceAndAllThatBelongsToAFindingOrARequest) {
  for (int job = 1; job <= 40; ++job) {
    write(cat("notice-", job, "-first.json"), "{}", job);
    write(cat("trace-", job, "-rank0.json"), renderTrace({.reason = "signal"}, {}), job);
    write(cat("trace-", job, "-rank1.json"), renderTrace({.reason = "stall"}, {}), job);
  }
  write("trace-a-rank0.json", renderTrace({.reason = "signal", .reports = {7}}, {}), 100);
  write("trace-b-rank0.json", renderTrace({.reason = "request"}, {}), 100);
  for (const char* name : {"report-7.json", "trace-mine.json", "notes.txt", ".partial-1"}) {
    write(name, "{}", 100);
  }
  write(".partial-2", "", 0);
  pruneEvidence(folder);
  EXPECT_EQ(files(), 32 * 3 + 6);
  EXPECT_TRUE(has("trace-32-rank1.json"));
  EXPECT_FALSE(has("notice-33-first.json") || has(".partial-1"));
}

TEST_F(ReportFolder, TakesOnlySoManyWarningsOfOneJobAndStillItsError) {
  const auto owner = std::make_shared<Reporter>(folder);
  Reporter& reporter = *owner;
  for (std::uint64_t id = 1; id <= 300; ++id) {
    reporter.save(render({.severity = id < 300 ? Severity::Warning : Severity::Error}, id));
  }
  reporter.await();
  EXPECT_EQ(files(), 258);  // One is the notice that says so.
  EXPECT_TRUE(has(cat("report-", hex(300), ".json")));
}

}  // namespace
}  // namespace checked_nccl::test::report_folder
