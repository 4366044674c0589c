// What the expressions in arithmetic.rs can use. That file defines CASES before this one.
#define DEVICE __attribute__((device, always_inline)) inline
#define KERNEL extern "C" __attribute__((global)) void

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long;
using f16 = _Float16;
using bf16 = __bf16;
template <class T>
using Pair = T __attribute__((ext_vector_type(2)));

// The low bytes of `bits` as a T.
template <class T>
DEVICE T as(u64 bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// The bytes of `value`, extended with zeros.
template <class T>
DEVICE u64 raw(T value) {
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

DEVICE float f(u64 bits) { return as<float>(bits); }
DEVICE f16 h(u64 bits) { return as<f16>(bits); }

// Payloads of NaNs are not compared.
DEVICE u64 real(float value) { return value != value ? 1 : raw(value); }
DEVICE u64 reals(Pair<float> pair) { return real(pair.x) | real(pair.y) << 32; }

// A record is three inputs, then one result for each case. The empty `asm` keeps the compiler from
// sharing work between cases, and holds the inputs in scalar or in vector registers.
#define CASE(constraint, ...)                                       \
  {                                                                 \
    u64 a = inputs[0], b = inputs[1], c = inputs[2];                \
    asm volatile("" : constraint(a), constraint(b), constraint(c)); \
    *result++ = (__VA_ARGS__);                                      \
  }
#define EVALUATE(record, constraint)                         \
  u64* result = records + (record) * RECORD_LENGTH + 3;      \
  const u64 inputs[] = {result[-3], result[-2], result[-1]}; \
  CASES(constraint)

KERNEL per_lane(u64* records){
    EVALUATE(__builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x(), "+v")}

KERNEL per_wave(u64* records) {
  EVALUATE(__builtin_amdgcn_workgroup_id_x(), "+s")
}
