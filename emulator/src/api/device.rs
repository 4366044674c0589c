//! Device queries and selection.

use super::{Out, Status, enter, produce};
use crate::runtime::device::{Device, setting};
use crate::runtime::{Error, capture};

/// HIP 7.0, as major * 10^7 + minor * 10^5 + patch.
const VERSION: i32 = 70_000_000;

/// `hipDeviceProp_tR0600`. Only a few of its hundred fields are set, so it is kept as bytes.
#[repr(C, align(8))]
pub struct DeviceProperties(pub [u8; 1472]);

impl DeviceProperties {
    fn of(device: &Device) -> Self {
        let name = format!("groupmm interpreter ({:.200})", device.architecture);
        let target = format!("{:.255}", device.target());
        let lds_bytes = device.lds_bytes().to_ne_bytes();
        let fields: [(usize, &[u8]); 9] = [
            (0, name.as_bytes()),                       // name
            (288, &Device::MEMORY_BYTES.to_ne_bytes()), // totalGlobalMem
            (296, &lds_bytes),                          // sharedMemPerBlock
            (308, &device.wave_lanes().to_ne_bytes()),  // warpSize
            (320, &1024_i32.to_ne_bytes()),             // maxThreadsPerBlock
            (388, &device.compute_units.to_ne_bytes()), // multiProcessorCount
            (640, &lds_bytes),                          // sharedMemPerMultiprocessor
            (1160, target.as_bytes()),                  // gcnArchName
            (1416, &lds_bytes),                         // maxSharedMemoryPerMultiProcessor
        ];
        let mut properties = Self([0; _]);
        for (offset, value) in fields {
            properties.0[offset..][..value.len()].copy_from_slice(value);
        }
        properties
    }
}

/// The version of HIP that the interpreter poses as.
#[unsafe(no_mangle)]
pub extern "C" fn hipRuntimeGetVersion(version: Out<i32>) -> Status {
    produce(version, || setting("GROUPMM_EMULATOR_VERSION", VERSION))
}

/// Counts the visible devices. Having none gives zero and an error.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceCount(count: Out<i32>) -> Status {
    enter(|| {
        let count = count.ok_or(Error::INVALID_VALUE)?.write(0);
        *count = Device::all()?.len() as i32;
        Ok(())
    })
}

/// Describes a device.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevicePropertiesR0600(out: Out<DeviceProperties>, device: i32) -> Status {
    produce(out, || Device::get(device).map(DeviceProperties::of))
}

/// It knows one attribute, the number of XCDs, which HIP has from version 7 on.
#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetAttribute(value: Out<i32>, attribute: i32, device: i32) -> Status {
    const NUMBER_OF_XCCS: i32 = 10018;
    produce(value, || {
        Device::get(device)?;
        if attribute != NUMBER_OF_XCCS || setting("GROUPMM_EMULATOR_VERSION", VERSION)? < VERSION {
            return Err(Error::INVALID_VALUE);
        }
        setting("GROUPMM_EMULATOR_XCDS", 2)
    })
}

/// This thread's device.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevice(device: Out<i32>) -> Status {
    produce(device, || Ok(Device::current()?.index as i32))
}

/// Chooses this thread's device.
#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(device: i32) -> Status {
    enter(|| Device::get(device).map(Device::make_current))
}

/// Waits for every stream of this thread's device.
#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceSynchronize() -> Status {
    enter(|| {
        capture::forbid_unsafe_call()?;
        Device::current()?.synchronize()
    })
}
