// The frame of each assembled test kernel. When its body starts, s[4:5] is the pointer argument, s2
// the workgroup, v0 the thread and v1 four times that. The interpreter needs no s_waitcnt.
.text
.globl kernel
.protected kernel
.p2align 8
.type kernel, @function
kernel:
  s_load_dwordx2 s[4:5], s[0:1], 0
  v_lshlrev_b32 v1, 2, v0
  @BODY@
  s_endpgm
.size kernel, . - kernel

.rodata
.p2align 6
.amdhsa_kernel kernel
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size @LDS_BYTES@
  .amdhsa_next_free_vgpr 128
  .amdhsa_next_free_sgpr 32
  .amdhsa_accum_offset 64
.end_amdhsa_kernel

.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: kernel
    .symbol: kernel.kd
    .args: [{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}]
    .kernarg_segment_size: 8
    .kernarg_segment_align: 8
    .group_segment_fixed_size: @LDS_BYTES@
    .private_segment_fixed_size: 0
    .max_flat_workgroup_size: 512
    .wavefront_size: 64
    .sgpr_count: 32
    .vgpr_count: 128
.end_amdgpu_metadata
