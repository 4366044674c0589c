// The instances of the decode kernels. The last number of each is its MACs per cycle on one SM,
// padding included, which is fitted to times on an H100.
#pragma once

#include "gemm.cuh"
#include "gemv/gemm.cuh"

namespace groupmm::decode {

// The columns are the tile's M, N and K; the stages; the warps along M, N and K; the CTAs that an
// SM holds; and the CTAs that split K. These run from sm80 on, and all fit in 99 KiB.
template <class Input>
std::vector<Kernel> sm80_kernels(unsigned /*architecture*/) {
  return {instance<Config<Input, kSlicedK, 16, 32, 256, 3, 1, 1, 4, 3, 1>>(270),
          instance<Config<Input, kSlicedK, 16, 64, 128, 3, 1, 2, 2, 3, 1>>(300),
          instance<Config<Input, kSlicedK, 64, 64, 128, 3, 1, 2, 2, 2, 1>>(890),
          instance<Config<Input, kNLoop, 16, 256, 16, 4, 1, 4, 1, 4, 1>>(260),
          instance<Config<Input, kNLoop, 64, 128, 64, 3, 1, 4, 1, 2, 1>>(950)};
}

// On Hopper a cluster can split K. Four warps along M are a warpgroup, and use wgmma.
template <class Input>
std::vector<Kernel> sm90_kernels(unsigned /*architecture*/) {
  return {instance<Config<Input, kSlicedK, 16, 16, 256, 4, 1, 1, 4, 3, 8>>(165),
          instance<Config<Input, kSlicedK, 16, 32, 256, 3, 1, 1, 4, 3, 2>>(320),
          instance<Config<Input, kSlicedK, 16, 32, 256, 3, 1, 1, 4, 3, 4>>(320),
          instance<Config<Input, kSlicedK, 64, 64, 128, 3, 4, 1, 1, 2, 1>>(1100),
          instance<Config<Input, kSlicedK, 64, 64, 128, 3, 4, 1, 1, 2, 4>>(1100),
          instance<Config<Input, kSlicedK, 64, 128, 64, 3, 4, 1, 1, 3, 3>>(1100),
          instance<Config<Input, kNLoop, 64, 128, 64, 3, 4, 1, 1, 3, 1>>(1220)};
}

// The columns are the tile's N and K; the warps; the CTAs that an SM holds; and those that split K.
template <class Input>
std::vector<Kernel> sm80_gemv_kernels(unsigned /*architecture*/) {
  return {gemv::instance<gemv::Config<Input, 256, 32, 4, 4, 1>>(640)};
}

template <class Input>
std::vector<Kernel> sm90_gemv_kernels(unsigned /*architecture*/) {
  return {gemv::instance<gemv::Config<Input, 8, 1024, 8, 2, 4>>(350)};
}

}  // namespace groupmm::decode
