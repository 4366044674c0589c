//! Builds small kernels, and wraps the unsafe entry points.
//!
//! With no configuration, the interpreter has one device of each of [`ARCHITECTURES`].

use std::ffi::{CStr, CString, c_void};
use std::fs;
use std::mem::MaybeUninit;
use std::ptr;

use groupmm_emulator::api::*;
use groupmm_emulator::llvm;
use parking_lot::{Mutex, MutexGuard};

pub const ARCHITECTURES: [&str; 3] = ["gfx90a", "gfx942", "gfx950"];
pub const NULL_STREAM: Handle = 0;
pub const NON_BLOCKING: u32 = 1;
const COPY_DEFAULT: i32 = 4;

/// The LDS of each assembled kernel.
pub const LDS_BYTES: usize = 1024;

/// Makes a device current, and keeps other tests away, since waits and captures reach far.
pub fn use_device(architecture: &str) -> MutexGuard<'static, ()> {
    static RUNTIME: Mutex<()> = Mutex::new(());
    let guard = RUNTIME.lock();
    let index = ARCHITECTURES.iter().position(|&name| name == architecture).unwrap();
    check(hipSetDevice(index as i32)).unwrap();
    guard
}

/// Turns a status into its message.
pub fn check(status: Status) -> Result<(), String> {
    // SAFETY: the result is a C string that is never freed.
    let message = unsafe { CStr::from_ptr(hipGetErrorString(status)) };
    if status == 0 { Ok(()) } else { Err(message.to_string_lossy().into_owned()) }
}

/// The result of a call that must succeed.
#[track_caller]
pub fn get<T>(call: impl FnOnce(Out<T>) -> Status) -> T {
    let mut result = MaybeUninit::uninit();
    check(call(Some(&mut result))).unwrap();
    // SAFETY: a call that succeeds writes its result.
    unsafe { result.assume_init() }
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, String>, cause: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(cause), "expected `{cause}` in `{message}`");
}

pub fn stream(flags: u32) -> Handle {
    get(|out| hipStreamCreateWithFlags(out, flags))
}

/// Device memory. It is never freed, since that would wait for the device.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub address: *mut c_void,
    words: usize,
}

impl Buffer {
    pub fn new(contents: &[u32]) -> Self {
        let address = get(|out| hipMalloc(out, size_of_val(contents)));
        let source = contents.as_ptr().cast();
        // SAFETY: the source has this many bytes.
        check(unsafe { hipMemcpy(address, source, size_of_val(contents), COPY_DEFAULT) }).unwrap();
        Self { address, words: contents.len() }
    }

    /// Copies on the null stream.
    pub fn read(self) -> Vec<u32> {
        let mut words = vec![0; self.words];
        let destination = words.as_mut_ptr().cast();
        // SAFETY: the destination has this many bytes.
        check(unsafe { hipMemcpy(destination, self.address, 4 * self.words, COPY_DEFAULT) })
            .unwrap();
        words
    }
}

/// Runs clang on a source, and gives the file that it writes.
pub fn clang(source: &str, arguments: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("input"), source).unwrap();
    let mut command = llvm::command("clang").unwrap();
    let run = command.current_dir(&folder).args(arguments).args(["input", "-o", "output"]);
    let output = run.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::read(folder.path().join("output")).unwrap()
}

/// Compiles HIP that needs no headers, for all of [`ARCHITECTURES`].
pub fn compile_hip(source: &str, arguments: &[&str]) -> Vec<u8> {
    let targets = format!("--offload-arch={}", ARCHITECTURES.join(","));
    let common = ["-xhip", "-std=c++20", "-O3", "-nogpuinc", "-nogpulib", "-c", &targets];
    clang(source, &[&common, arguments, &["-mcode-object-version=5"]].concat())
}

/// A registered kernel, whose one argument is a pointer.
#[derive(Clone, Copy)]
pub struct Kernel(usize);

impl Kernel {
    pub fn register(bundle: &'static [u8], name: &str) -> Self {
        let name = CString::new(name).unwrap().into_raw();
        let binary = FatBinary { header: [0x4849_5046, 1], bundle: bundle.as_ptr() };
        // SAFETY: the bundle and the name are never freed. So the name can be the host symbol.
        unsafe { __hipRegisterFunction(__hipRegisterFatBinary(&binary), name.cast(), name, name) };
        Self(name as usize)
    }

    /// Assembles instructions, which `;` may separate. `kernel.s` gives the first state.
    pub fn assemble(architecture: &str, body: &str) -> Self {
        Self::assemble_with(architecture, body, |source| source)
    }

    /// Like [`Self::assemble`], with a change to the whole source.
    pub fn assemble_with(architecture: &str, body: &str, edit: fn(String) -> String) -> Self {
        let source = include_str!("kernel.s").replace("@BODY@", &body.replace(';', "\n"));
        let source = edit(source.replace("@LDS_BYTES@", &LDS_BYTES.to_string()));
        let processor = format!("-mcpu={architecture}");
        let elf = clang(&source, &["-xassembler", "--target=amdgcn-amd-amdhsa", &processor]);

        let target = format!("hipv4-amdgcn-amd-amdhsa--{architecture}");
        let header = [1, 56 + target.len(), elf.len(), target.len()].map(usize::to_le_bytes);
        let parts = [b"__CLANG_OFFLOAD_BUNDLE__", header.as_flattened(), target.as_bytes(), &elf];
        Self::register(parts.concat().leak(), "kernel")
    }

    pub fn launch(self, [grid, block]: [u32; 2], pointer: *mut c_void, stream: Handle) -> Status {
        let (grid, block) = (Dim3(grid, 1, 1), Dim3(block, 1, 1));
        let arguments = [ptr::from_ref(&pointer).cast()];
        // SAFETY: the kernel takes one pointer.
        unsafe {
            hipLaunchKernel(self.0 as *const c_void, grid, block, arguments.as_ptr(), 0, stream)
        }
    }

    /// Runs on a copy of `contents`, and gives what it has become.
    pub fn run(self, shape: [u32; 2], contents: &[u32]) -> Result<Vec<u32>, String> {
        let buffer = Buffer::new(contents);
        check(self.launch(shape, buffer.address, NULL_STREAM))?;
        check(hipDeviceSynchronize())?;
        Ok(buffer.read())
    }
}

/// A gfx942 kernel that appends a decimal digit to the first word, so that order shows.
pub fn appender(digit: u32) -> Kernel {
    let body = format!(
        "global_load_dword v2, v1, s[4:5]; v_mad_u32_u24 v2, v2, 10, {digit}
         global_store_dword v1, v2, s[4:5]"
    );
    Kernel::assemble("gfx942", &body)
}
