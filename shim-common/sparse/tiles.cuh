// Divides a block-sparse GEMM into tiles, each of which lies in one block row.
//
// A tile's `group` is its head and its `start` is its batch. If the output is sparse, the tile's
// columns are among those of a span, as if the span's blocks lay side by side. Otherwise its K is a
// whole block row.
#pragma once

#include "registry.cuh"

namespace groupmm::sparse {

struct Tiles {
  gmm_sparsity sparsity;
  int n, k, width;  // a tile has at most `width` columns
  bool writes_zero_k_tiles;

  // A dense output is rasterised in raster groups of this many columns, whose part of `b` stays in
  // L2.
  static constexpr int kSwizzleCols = 2048;

  static Tiles of(const Job& job) {
    const gmm_gemm& gemm = job.gemm();
    return {*gemm.sparsity, gemm.shape.n, gemm.shape.k, job.kernel.tile.n,
            !gemm.epilogue.accumulate};
  }

  __device__ int block() const { return sparsity.grid.block; }

  // The block that lies `offset` along the tile's span, or along its K.
  __device__ gmm_entry entry(const Tile& tile, int offset) const {
    return sparsity.rows.entries[tile.first_entry + offset / block()];
  }

  __device__ int64_t per_batch() const {
    return sparsity.is_output_sparse ? int64_t(*sparsity.rows.span_count) * (GMM_SPAN_COLS / width)
                                     : int64_t(block_rows()) * ceil_div(n, width);
  }

  // A tile with no columns has no work.
  __device__ Tile tile_at(int64_t index, int64_t per_batch) const {
    const int batch = index / per_batch;
    index -= batch * per_batch;
    Tile tile = sparsity.is_output_sparse ? tile_of_span(index) : tile_of_block_row(index);
    tile.start = batch;
    if (tile.k == 0 && !writes_zero_k_tiles) tile.n = 0;
    return tile;
  }

  // The tile as `Output` needs it for column `col`, which lies in a block of its own if the output
  // is sparse.
  __device__ Tile for_output(Tile tile, int col) const {
    if (sparsity.is_output_sparse && col < tile.n) {
      tile.group = entry(tile, tile.col + col).block;
      tile.row = 0;
      tile.col = (tile.col + col) % block() - col;
    }
    return tile;
  }

 private:
  __device__ int block_rows() const { return sparsity.grid.heads * sparsity.rows.per_head; }

  __device__ Tile begin(const gmm_span& span) const {
    Tile tile{span.row / sparsity.rows.per_head};
    tile.first_entry = span.first;
    tile.row = span.row % sparsity.rows.per_head * block();
    tile.m = block();
    return tile;
  }

  __device__ Tile tile_of_span(int index) const {
    const int parts = GMM_SPAN_COLS / width;
    const gmm_span span = sparsity.rows.spans[index / parts];
    Tile tile = begin(span);
    tile.col = index % parts * width;
    tile.n = min(max((span.end - span.first) * block() - tile.col, 0), width);
    tile.k = k;
    return tile;
  }

  // In each raster group the longest block rows go first, so that short ones fill the gaps at the
  // end.
  __device__ Tile tile_of_block_row(int64_t index) const {
    const int left = index / (block_rows() * (kSwizzleCols / width)) * (kSwizzleCols / width);
    const int across = min(kSwizzleCols / width, ceil_div(n, width) - left);
    const int in_raster_group = index - int64_t(left) * block_rows();
    const gmm_span span = sparsity.rows.by_length[in_raster_group / across];
    Tile tile = begin(span);
    tile.col = (left + in_raster_group % across) * width;
    tile.n = min(n - tile.col, width);
    tile.k = max(span.end - span.first, 0) * block();
    return tile;
  }
};

inline Operand batched(const gmm_operand& operand, int64_t batch_stride) {
  return {operand.first, operand.group_stride, batch_stride, nullptr};
}

inline Output output_of(const gmm_gemm& gemm) {
  expect_dtype(gemm.d.format.element, kDtypeSet<bf16, f16, f32>, "the output");
  Output output{};
  output.d = batched(gemm.d, gemm.sparsity->d_batch_stride);
  output.alpha = gemm.epilogue.alpha;
  output.is_f32 = gemm.d.format.element == GMM_F32;
  output.accumulate = gemm.epilogue.accumulate;
  return output;
}

// For a kernel that is built on this file, and whose tiles have up to `tile_n` columns.
template <class Input>
Kernel describe(std::string name, int tile_n, unsigned macs_per_cycle) {
  Kernel kernel = describe_gemm<Input>(std::move(name), {128, tile_n, 16}, macs_per_cycle);
  kernel.operation = GMM_SPARSE_GEMM;
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = GMM_TAKES_BATCHED | GMM_TAKES_ALPHA | GMM_TAKES_ACCUMULATE;
  return kernel;
}

}  // namespace groupmm::sparse
