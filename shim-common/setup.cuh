// Turns a launch into a GEMM kernel's arguments, and uploads any host tables to the workspace.
#pragma once

#include <vector>

#include "launch.cuh"
#include "operand.cuh"
#include "tile_scheduler.cuh"

namespace groupmm {

// Which of a matrix's dimensions the offsets divide.
enum class Ragged { kNone, kRows, kCols };

struct Raggedness {
  Ragged a, b, d;
};

inline Raggedness raggedness(gmm_form form) {
  if (form == GMM_RAGGED_ROWS) return {Ragged::kRows, Ragged::kNone, Ragged::kRows};
  if (form == GMM_RAGGED_K) return {Ragged::kCols, Ragged::kRows, Ragged::kNone};
  return {Ragged::kNone, Ragged::kNone, Ragged::kNone};
}

// Lays out one launch's workspace. Host tables are collected here and travel in kernel
// parameters, so a captured graph owns its copy of them.
class Setup {
 public:
  explicit Setup(const Job& job) : job_(job) {}

  static size_t workspace_bytes(const gmm_launch& launch);

  // Where the table will lie on the device. An operand may upload tensor maps or matrices, but not
  // both.
  template <class T>
  const T* upload(const T* table, size_t count) {
    return static_cast<const T*>(upload_bytes(table, count * sizeof(T)));
  }

  Operand operand(const gmm_operand& operand, Ragged ragged);

  // `d` is left out for a kernel that reaches it another way.
  Output output(bool with_d = true);

  // The same table, on the device.
  gmm_table table(const gmm_table& table, size_t count);

  // Each queues the set-up launches, if there are any. Call one of them, last.
  TileScheduler finish(Tiling tiling);
  GroupSource finish_without_tiles();

  // Follows `finish_without_tiles`, for a kernel that seeks its tiles itself. It may queue launches
  // too.
  GroupSource with_prefix_sums(GroupSource groups, Tiling tiling) const;

 private:
  char* past_tables() const { return static_cast<char*>(job_.launch.workspace) + tables_.size(); }

  const void* upload_bytes(const void* table, size_t bytes);

  const Job& job_;
  std::vector<char> tables_;
};

// Queues launches that carry the bytes in their parameters. Both `to` and the length are multiples
// of 16.
void send_tables(const Job& job, char* to, const std::vector<char>& bytes);

void preload_setup();

}  // namespace groupmm
