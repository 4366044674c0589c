//! `groupmm devices` and `groupmm kernels`.

use serde_json::{Value, json};

use super::{Outcome, table};
use crate::{BackendStatus, DType, Device, Kernel};

/// It fails if calls on the device would.
fn profile_of(device: &Device) -> crate::Result<Option<String>> {
    device.usable()?;
    Ok(device.profile()?.map(|path| path.display().to_string()))
}

/// One entry for each backend. Python's `groupmm.devices()` returns the same.
pub fn devices_json() -> Value {
    let device = |device: &Device| {
        let profile = profile_of(device);
        json!({
            "device": device.to_string(),
            "name": device.name(),
            "architecture": device.architecture(),
            "sms": device.sms(),
            "memory_bytes": device.memory_bytes(),
            "profile": profile.as_ref().ok(),
            "unusable": profile.as_ref().err().map(|error| error.to_string()),
        })
    };
    let backend = |status: BackendStatus| {
        json!({
            "backend": status.backend.to_string(),
            "runtime": status.backend.runtime(),
            "available": status.devices.is_ok(),
            "reason": status.devices.as_ref().err(),
            "devices": status.devices.iter().flatten().map(device).collect::<Value>(),
        })
    };
    crate::devices().into_iter().map(backend).collect()
}

fn describe(device: &Device) -> String {
    let size = match device.memory_bytes() {
        Some(bytes) => {
            format!("{} SMs, {:.0} GiB", device.sms(), bytes as f64 / f64::from(1 << 30))
        }
        None => format!("{} threads", device.sms()),
    };
    let more = match profile_of(device) {
        Ok(path) => path.map(|path| format!("\n    profile: {path}")),
        Err(error) => Some(format!("\n    unusable: {error}")),
    };
    let (name, architecture) = (device.name(), device.architecture());
    format!("\n  {device}: {name}, {architecture}, {size}{}", more.unwrap_or_default())
}

pub(super) fn devices() -> Outcome {
    let backend = |BackendStatus { backend, devices }| match devices {
        Ok(devices) => format!("{backend}:{}", devices.iter().map(describe).collect::<String>()),
        Err(reason) => format!("{backend}: unavailable ({reason})"),
    };
    let lines: Vec<_> = crate::devices().into_iter().map(backend).collect();
    Outcome::success(lines.join("\n"), devices_json())
}

fn outputs(kernel: &Kernel) -> Vec<String> {
    kernel.outputs.iter().map(DType::to_string).collect()
}

pub(super) fn kernels() -> Outcome {
    let kernels = crate::kernels();
    let row = |kernel: &&Kernel| {
        let Kernel { name, backend, architecture, input, support, .. } = kernel;
        let types = format!("{input} -> {}", outputs(kernel).join(", "));
        [name.clone(), backend.to_string(), architecture.clone(), types, support.to_string()]
    };
    let entry = |kernel: &&Kernel| {
        json!({
            "name": kernel.name,
            "backend": kernel.backend.to_string(),
            "architecture": kernel.architecture,
            "input": kernel.input.to_string(),
            "outputs": outputs(kernel),
            "tuned": kernel.is_tuned,
            "support": kernel.support.to_string(),
        })
    };
    let text =
        table(["kernel", "backend", "architecture", "types", "support"], kernels.iter().map(row));
    Outcome::success(text, kernels.iter().map(entry).collect())
}
