# The jobs are defined in ci/jobs.sh. This only says where each runs.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  # This makes the full run.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  no-gpu:
    runs-on: ubuntu-latest
    # The AMD toolchain is unpacked from Debian 12's packages. ci/public-api reads this Rust's rustdoc.
    container: rust:1.95-bookworm
    timeout-minutes: ${{ github.event_name == 'workflow_dispatch' && 180 || 90 }}
    strategy:
      fail-fast: false
      matrix:
        command:
          - ${{ github.event_name == 'workflow_dispatch' && 'ci/test.sh --full' || '.ci/run' }}
          - ci/fetch-toolchain.sh hip && ci/mutants.sh
          - ci/fuzz.sh
    steps:
      - run: apt-get update && apt-get install --yes pkg-config python3-pip python3-venv unzip
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: ${{ matrix.command }}

  # These fail on a runner that has no such GPU. They run only code that is already in this
  # repository, since the runners are not disposable.
  gpu:
    if: github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, "${{ matrix.runner }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: nvidia, job: cuda-gpu, cuda: all, hip: none }
          - { runner: hopper, job: cuda-stand-ins, cuda: all, hip: none }
          - { runner: amd, job: hip-gpu, cuda: none, hip: all }
    env:
      GROUPMM_CUDA_ARCHS: ${{ matrix.cuda }}
      GROUPMM_HIP_ARCHS: ${{ matrix.hip }}
      GROUPMM_TORCH_ROCM_INDEX: ${{ vars.TORCH_ROCM_INDEX }}
    steps:
      - uses: actions/checkout@v5
      - run: ci/test.sh ${{ matrix.job }}
