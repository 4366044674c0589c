#!/usr/bin/env bash
# Runs a command with the interpreter in place of the HIP runtime, or as the GPU behind AMD's own.
# See docs/interpreter.md.
set -euo pipefail
repository=$(dirname "$(dirname "$(realpath "$0")")")
source "$repository/ci/machine.sh"

hip='' architectures='^gfx[0-9a-z]+(,gfx[0-9a-z]+)*$'
if [[ ${1:-} == --hip=[67] ]]; then
  hip=${1#--hip=} architectures='^gfx(90a|942|950)$'
  shift
fi
if (($# < 2)) || [[ ! $1 =~ $architectures ]]; then
  echo "usage: $0 ARCH[,ARCH...] COMMAND..." >&2
  echo "       $0 --hip=6|--hip=7 gfx90a|gfx942|gfx950 PROGRAM..." >&2
  echo "One ARCH, such as gfx90a, gfx942 or gfx950, gives two devices; a list gives one each." >&2
  echo "With --hip, AMD's own runtime of that version has one device." >&2
  exit 2
fi
devices=$1
shift

llvm=${GROUPMM_EMULATOR_LLVM:-}
if [[ -z $llvm ]]; then
  llvm=$toolchains/hip/usr/lib/llvm-22/bin
  [[ -x $llvm/llvm-objdump ]] || llvm=$rocm/llvm/bin
fi
if [[ ! -x $llvm/llvm-objdump ]]; then
  echo "$0: the interpreter needs llvm-objdump; run \`ci/fetch-toolchain.sh hip\`" >&2
  exit 1
fi

# In a target folder of its own, the build neither blocks nor invalidates one that COMMAND makes.
target=$repository/target/emulator
(
  cd "$repository"
  unset CARGO_ENCODED_RUSTFLAGS CARGO_BUILD_TARGET
  RUSTFLAGS='-C target-cpu=native' cargo build --quiet --locked --release \
    --package groupmm-emulator --target-dir "$target" < /dev/null >&2
)
GROUPMM_EMULATOR_LLVM=$(realpath "$llvm")
export GROUPMM_EMULATOR_LLVM

if [[ -n $hip ]]; then
  runtimes=$test_toolchains/hip-runtimes
  if [[ ! -d $runtimes ]]; then
    echo "$0: --hip needs AMD's runtime; run \`ci/fetch-toolchain.sh hip-runtimes\`" >&2
    exit 1
  fi
  program=$(type -P "$1") || { echo "$0: there is no program $1" >&2 && exit 127; }
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  "$repository/ci/kfd-topology.sh" "$devices" "$scratch"
  cc -O -shared -fPIC "$repository/emulator/backoff.c" -o "$scratch/backoff.so"
  export HSA_MODEL_TOPOLOGY=$scratch HSA_MODEL_LIB=$target/release/libgroupmm_emulator.so
  # HIP's own kernels must do all copies: there is no DMA engine, and ROCr's have no code object.
  export HSA_ENABLE_SDMA=0 GPU_FORCE_BLIT_COPY_SIZE=$((1 << 30)) HSA_CO_DMACOPY_SIZE=$((1 << 30))
  # The runtime needs the glibc that came with it, and so that glibc's loader.
  libraries=$runtimes/usr/lib/x86_64-linux-gnu
  "$libraries/ld-linux-x86-64.so.2" --library-path "$runtimes/hip-$hip:$libraries" \
    --preload "$scratch/backoff.so" "$program" "${@:2}"
  exit
fi

mkdir -p "$target/lib"
for name in libamdhip64.so.7 libamdhip64.so; do
  # A concurrent call may make the link first.
  ln -s ../release/libgroupmm_emulator.so "$target/lib/$name" 2> /dev/null ||
    [[ -e $target/lib/$name ]]
done

[[ $devices == *,* ]] || devices=$devices,$devices
export GROUPMM_EMULATOR_DEVICES=$devices
export LD_LIBRARY_PATH=$target/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export LIBRARY_PATH=$target/lib${LIBRARY_PATH:+:$LIBRARY_PATH}
exec -- "$@"
