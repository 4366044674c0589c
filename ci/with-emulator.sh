#!/usr/bin/env bash
# Runs a command with the interpreter in place of the HIP runtime. See docs/interpreter.md.
set -euo pipefail

if (($# < 2)) || [[ ! $1 =~ ^gfx[0-9a-z]+(,gfx[0-9a-z]+)*$ ]]; then
  echo "usage: $0 ARCH[,ARCH...] COMMAND..." >&2
  echo "One ARCH, such as gfx90a, gfx942 or gfx950, gives two devices; a list gives one each." >&2
  exit 2
fi
devices=$1
shift
[[ $devices == *,* ]] || devices=$devices,$devices

llvm=${GROUPMM_EMULATOR_LLVM:-}
if [[ -z $llvm ]]; then
  llvm=${GROUPMM_TOOLCHAIN_DIR:-${XDG_CACHE_HOME:-${HOME:-}/.cache}/groupmm/toolchain}
  llvm+=/hip/usr/lib/llvm-22/bin
  [[ -x $llvm/llvm-objdump ]] || llvm=${ROCM_PATH:-/opt/rocm}/llvm/bin
fi
if [[ ! -x $llvm/llvm-objdump ]]; then
  echo "$0: the interpreter needs llvm-objdump; run \`ci/fetch-toolchain.sh hip\`" >&2
  exit 1
fi

# In a target folder of its own, the build neither blocks nor invalidates one that COMMAND makes.
repository=$(dirname "$(dirname "$(realpath "$0")")")
target=$repository/target/emulator
(
  cd "$repository"
  unset CARGO_ENCODED_RUSTFLAGS CARGO_BUILD_TARGET
  RUSTFLAGS='-C target-cpu=native' cargo build --quiet --locked --release \
    --package groupmm-emulator --target-dir "$target" < /dev/null >&2
)
mkdir -p "$target/lib"
for name in libamdhip64.so.7 libamdhip64.so; do
  # A concurrent call may make the link first.
  ln -s ../release/libgroupmm_emulator.so "$target/lib/$name" 2> /dev/null ||
    [[ -e $target/lib/$name ]]
done

GROUPMM_EMULATOR_LLVM=$(realpath "$llvm")
export GROUPMM_EMULATOR_LLVM GROUPMM_EMULATOR_DEVICES=$devices
export LD_LIBRARY_PATH=$target/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export LIBRARY_PATH=$target/lib${LIBRARY_PATH:+:$LIBRARY_PATH}
exec -- "$@"
