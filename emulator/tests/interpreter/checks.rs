//! Each check fires on a faulty kernel, and not on its nearest correct neighbour.

use groupmm_emulator::api::*;

use crate::support::*;

/// Runs one workgroup on a buffer of 64 words.
fn run(threads: u32, body: &str) -> Result<Vec<u32>, String> {
    let kernel = Kernel::assemble("gfx942", body);
    let _device = use_device("gfx942");
    kernel.run([1, threads], &[7; 64])
}

/// Makes s[4:7] a raw buffer.
fn descriptor(records: u32) -> String {
    format!("s_mov_b32 s6, {records}; s_mov_b32 s7, 0x20000;")
}

#[test]
fn everything_unknown_is_reported_even_if_unreachable() {
    let body = "s_endpgm; s_sendmsg 1; v_add_f32 v2, v2, v2 mul:2; s_mov_b32 s8, ttmp0";
    for problem in ["opcode s_sendmsg", "modifier mul of v_add_f32", "operand ttmp0 of s_mov_b32"] {
        assert_fails(run(64, body), &format!("unknown {problem}"));
    }
}

#[test]
fn global_accesses_are_checked_to_the_byte() {
    run(64, "global_load_dword v2, v1, s[4:5]; s_load_dword s8, s[4:5], 252").unwrap();
    assert_fails(run(64, "global_load_dword v2, v1, s[4:5] offset:1"), "offset 253 overruns");
    assert_fails(run(64, "global_store_byte v1, v0, s[4:5] offset:4"), "offset 256 overruns");
    assert_fails(run(1, "global_store_byte v1, v0, s[4:5] offset:-1"), "outside every allocation");
    assert_fails(run(1, "s_load_dwordx2 s[8:9], s[4:5], 252"), "overruns");
    assert_fails(run(1, "s_load_dword s8, s[4:5], 2"), "not a multiple of 4");
    assert_fails(run(1, "global_store_dword v1, v0, s[0:1]"), "read-only");
}

#[test]
fn a_report_says_where() {
    let report = run(128, "global_load_dword v2, v1, s[4:5]").unwrap_err();
    for part in ["workgroup 0, wave 1", "`global_load_dword v2, v1, s[4:5]`", "in kernel kernel"] {
        assert!(report.contains(part), "{report}");
    }
}

/// "AMD Instinct MI200 Instruction Set Architecture", 9.1.5.1: a raw buffer's access is out of
/// range if `InstOffset + vgpr_offset >= NumRecords`, and each dword is checked on its own.
#[test]
fn buffers_check_each_dword() {
    let load = "buffer_load_dwordx4 v[4:7], v1, s[4:7], 0 offen offset:4
                v_add_u32 v4, 1, v4; global_store_dwordx4 v1, v[4:7], s[4:5]";
    assert_eq!(run(1, &(descriptor(12) + load)).unwrap()[..5], [8, 7, 0, 0, 7]);
    let moved = "v_mov_b32 v2, 0; buffer_store_dword v2, v1, s[4:7], 4 offen";
    assert_eq!(run(1, &(descriptor(8) + moved)).unwrap()[..3], [7, 0, 7]);
    assert_fails(run(1, &(descriptor(4) + moved)), "scalar offset");
    let store = "v_mov_b64 v[2:3], 0; buffer_store_dwordx2 v[2:3], v1, s[4:7], 0 offen";
    assert_eq!(run(64, &(descriptor(4) + store)).unwrap()[..3], [0, 7, 7]);
    assert_fails(run(1, &(descriptor(6) + store)), "straddles num_records");
    assert_fails(run(64, &(descriptor(1000) + store)), "overruns");
}

/// "CDNA4 Instruction Set Architecture", 9.1.9: lane i writes at M0 + the immediate offset + 16 i.
#[test]
fn a_load_into_lds_lands_by_the_next_barrier() {
    let run = |before: &str, after: &str| {
        let body = format!(
            "{} v_lshlrev_b32 v2, 4, v0; v_sub_u32 v3, 32, v2; s_mov_b32 m0, 64; {before}
             buffer_load_dwordx4 v3, s[4:7], 0 offen offset:16 lds; {after}
             ds_read_b128 v[4:7], v2 offset:80; global_store_dwordx4 v2, v[4:7], s[4:5]",
            descriptor(48)
        );
        let kernel = Kernel::assemble("gfx950", &body);
        let _device = use_device("gfx950");
        kernel.run([1, 3], &Vec::from_iter(1..=12))
    };
    assert_eq!(run("", "s_barrier").unwrap(), [0, 0, 0, 0, 9, 10, 11, 12, 5, 6, 7, 8]);
    assert_fails(run("", ""), "wrote");
    assert_fails(run("ds_write_b32 v2, v0 offset:80", "s_barrier"), "wrote");
}

#[test]
fn lds_has_bounds() {
    let write = |offset| run(1, &format!("ds_write_b32 v1, v0 offset:{offset}"));
    write(LDS_BYTES - 4).unwrap();
    assert_fails(write(LDS_BYTES - 3), "out of bounds");
}

#[test]
fn lds_must_be_written_by_this_workgroup() {
    run(64, "ds_write_b16 v1, v0; ds_read_u16 v2, v1").unwrap();
    assert_fails(run(64, "ds_write_b8 v1, v0; ds_read_u16 v2, v1"), "unwritten LDS at 1");

    let only_first_writes = "s_cmp_lg_u32 s2, 0; s_cbranch_scc1 .Lread; ds_write_b32 v1, v0
                             .Lread: ds_read_b32 v2, v1";
    let kernel = Kernel::assemble("gfx942", only_first_writes);
    let _device = use_device("gfx942");
    assert_fails(kernel.run([2, 64], &[0]), "workgroup 1");
}

#[test]
fn lds_races_are_found_in_either_order() {
    let other_wave = "v_xor_b32 v3, 256, v1; ds_write_b32 v1, v0";
    let write_again = "ds_write_b32 v1, v0";
    let read = "ds_read_b32 v2, v3";
    run(128, &format!("{other_wave}; s_barrier; {read}; s_barrier; {write_again}")).unwrap();
    // Two waves may share a dword as long as they share no byte.
    run(128, "v_lshrrev_b32 v2, 6, v0; ds_write_b8 v2, v0").unwrap();
    assert_fails(run(128, "v_mov_b32 v2, 0; ds_write_b8 v2, v0"), "another wave wrote");

    // Wave 0 reads what wave 1 writes. Consecutive launches run them in opposite orders.
    let racy = format!(
        "{other_wave}; s_barrier; v_cmp_gt_u32 vcc, 64, v0; s_cbranch_vccz .Lwrite
         {read}; s_endpgm; .Lwrite: {write_again}"
    );
    let kernel = Kernel::assemble("gfx942", &racy);
    let _device = use_device("gfx942");
    assert_fails(kernel.run([1, 128], &[0]), "another wave read");
    assert_fails(kernel.run([1, 128], &[0]), "another wave wrote");
}

#[test]
fn a_writer_races_with_an_earlier_reader_of_what_it_also_reads() {
    let body = "ds_write_b32 v1, v0; s_barrier; v_mov_b32 v3, 0; ds_read_b32 v2, v3
                v_cmpx_eq_u32 vcc, 64, v0; ds_write_b32 v3, v0";
    assert_fails(run(128, body), "another wave read");
}

#[test]
fn lds_atomics_race_only_with_plain_accesses() {
    let add = "ds_write_b32 v1, v0; s_barrier; v_mov_b32 v3, 0; ds_add_rtn_u32 v2, v3, v0";
    run(128, add).unwrap();
    assert_fails(run(128, &format!("{add}; ds_read_b32 v2, v3")), "another wave read");
    assert_fails(run(64, "ds_add_u32 v1, v0"), "unwritten");
}

#[test]
fn lds_checks_outlast_many_barriers() {
    let barriers = "ds_write_b32 v1, v0; s_movk_i32 s8, 1000
                    .Lagain: s_barrier; s_sub_u32 s8, s8, 1; s_cbranch_scc0 .Lagain";
    run(128, &format!("{barriers}; ds_read_b32 v2, v1")).unwrap();
    assert_fails(run(128, &format!("{barriers}; ds_read_b32 v2, v1 offset:4")), "unwritten");
}

#[test]
fn waves_and_workgroups_run_in_both_orders() {
    let last_writer = "v_mov_b32 v1, 0; v_lshrrev_b32 v2, 6, v0; v_lshl_add_u32 v2, s2, 1, v2
                       global_store_dword v1, v2, s[4:5]";
    let kernel = Kernel::assemble("gfx942", last_writer);
    let _device = use_device("gfx942");
    let mut last = [(); 4].map(|()| kernel.run([2, 128], &[9]).unwrap()[0]);
    last.sort_unstable();
    assert_eq!(last, [0, 1, 2, 3]);
}

#[test]
fn launches_keep_to_the_limits() {
    let plain = Kernel::assemble("gfx942", "");
    let large =
        Kernel::assemble_with("gfx942", "", |source| source.replace("size: 8\n", "size: 4104\n"));
    let spilling =
        Kernel::assemble_with("gfx942", "", |source| source.replace("size: 0", "size: 16"));
    let _device = use_device("gfx942");
    plain.run([1, 512], &[0]).unwrap();
    assert_fails(plain.run([1, 513], &[0]), "threads in a block");
    assert_fails(plain.run([0, 64], &[0]), "invalid configuration");
    assert_fails(large.run([1, 64], &[0]), "4104 bytes of arguments");
    assert_fails(spilling.run([1, 64], &[0]), "scratch");
}

#[test]
fn devices_keep_to_their_own_memory_streams_and_code() {
    let kernel = appender(1);
    let _device = use_device("gfx90a");
    let (buffer, foreign_stream) = (Buffer::new(&[0]), stream(NON_BLOCKING));
    assert_eq!(kernel.launch([1, 1], buffer.address, NULL_STREAM), 209, "hipErrorNoBinaryForGpu");

    assert_eq!(hipSetDevice(3), 101, "hipErrorInvalidDevice");
    check(hipSetDevice(1)).unwrap();
    assert_eq!(std::thread::spawn(|| get(|out| hipGetDevice(out))).join().unwrap(), 0);
    assert_fails(
        check(kernel.launch([1, 1], buffer.address, foreign_stream)),
        "stream of device 0",
    );
    check(kernel.launch([1, 1], buffer.address, NULL_STREAM)).unwrap();
    assert_fails(check(hipDeviceSynchronize()), "memory of device 0");
}

#[test]
fn host_memory_is_accessible_only_as_registered() {
    let (kernel, host) = (appender(1), Box::into_raw(Box::new([4_u32, 5])));
    let _device = use_device("gfx942");
    let run = |threads| {
        check(kernel.launch([1, threads], host.cast(), NULL_STREAM))?;
        check(hipDeviceSynchronize())
    };
    // SAFETY: the memory is freed only after it is unregistered.
    let register = || unsafe { hipHostRegister(host.cast(), 4, 0) };
    assert_eq!([register(), register()], [0, 712]);
    run(1).unwrap();
    assert_fails(run(2), "outside every allocation");
    assert_eq!([hipHostUnregister(host.cast()), hipHostUnregister(host.cast())], [0, 713]);
    assert_fails(run(1), "outside every allocation");
    // SAFETY: it came from a box, and nothing uses it any more.
    assert_eq!(*unsafe { Box::from_raw(host) }, [41, 5]);
}

#[test]
fn allocations_are_counted_and_bounded() {
    let _device = use_device("gfx950");
    let large = get(|out| hipMalloc(out, 40 << 30));
    assert_eq!(hipMalloc(Some(&mut std::mem::MaybeUninit::uninit()), 40 << 30), 2);
    assert_fails(check(hipMemsetAsync(large, 0, (40 << 30) + 1, NULL_STREAM)), "overruns");
    assert_eq!([hipFree(large), hipFree(large)], [0, 1]);
    check(hipFree(get(|out| hipMalloc(out, 40 << 30)))).unwrap();
}
