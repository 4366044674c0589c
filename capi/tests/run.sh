#!/usr/bin/env bash
# Usage: capi/tests/run.sh cpu|cuda|hip
#
# Installs the library, moves it, and then builds the C tests and the example against it outside the
# checkout. For hip, HIP_PATH holds the headers, and the runtime is on the linker's path.
set -euo pipefail
repository=$(realpath "$(dirname "$(realpath "$0")")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$repository/capi/install.sh" "$work/staged"
cp -r "$repository/examples/c" "$repository"/capi/tests/*.[ch] "$work"
cd "$work"
mv staged prefix
export LD_LIBRARY_PATH=$work/prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export CXXFLAGS='-Wall -Wextra -Wpedantic -Werror'
read -ra groupmm <<< "$(PKG_CONFIG_PATH=prefix/lib/pkgconfig pkg-config --cflags --libs groupmm)"

for test in api experts quantized sparse; do
  cc -std=c99 -Wall -Wextra -Wpedantic -Werror $test.c "${groupmm[@]}" -lm -o $test
  ./$test
done
objdump --private-headers api | grep 'NEEDED *libgroupmm.so.0$'
# In C++, each struct's macro lists every field.
{
  echo '#include <groupmm.h>'
  sed -nE 's/^#define GROUPMM_(\w+)_INIT .*sizeof\((\w+)\).*/\2 \1 = GROUPMM_\1_INIT;/p' \
    prefix/include/groupmm.h | sort -u
} | c++ -x c++ -std=c++11 -Wall -Wextra -Wpedantic -Werror -Iprefix/include -fsyntax-only -
# The library exports what the header declares, and nothing else.
diff <(grep -oE '\bgroupmm_\w+\(' prefix/include/groupmm.h | tr -d '(' | sort -u) \
  <(nm --dynamic --defined-only --just-symbols prefix/lib/libgroupmm.so | sort)

# shellcheck disable=SC2016
sed -n '/^```c$/,/^```$/{//!p}' "$repository/docs/moving/c.md" > page.c
cc -Wall -Werror page.c "${groupmm[@]}" -o page
[[ $(./page) == "3 30 50" ]]

if [[ $1 == hip ]]; then
  # The fetched headers come without ROCm's CMake files.
  c++ -std=c++17 -DUSE_HIP -D__HIP_PLATFORM_AMD__ -isystem "$HIP_PATH/include" c/*.cpp \
    "${groupmm[@]}" -L"$HIP_PATH/lib" -lamdhip64 -o multi_tensor_gemm
else
  cmake -S c -B . --log-level=WARNING -DCMAKE_PREFIX_PATH="$work/prefix" -DRUNTIME="$1"
  cmake --build .
fi
./multi_tensor_gemm
