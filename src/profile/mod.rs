//! Profiles: the cost model's parameters for one kind of device, as `groupmm tune` has fitted them.
//! This finds and reads them. The built-in parameters are a profile too.

mod descriptions;
mod file;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use bytemuck::Zeroable;

pub(crate) use self::descriptions::descriptions;
pub(crate) use self::file::File;
#[cfg(feature = "cli")]
pub(crate) use self::file::{DeviceKind, Header, RANGE};
use crate::error::{Error, Result};
use crate::ir::{DeviceInfo, Kernel, Parameters, Profile};
use crate::settings::{self, ProfileSetting};

/// Many times what a profile takes.
const MOST_BYTES: u64 = 1 << 20;

/// It is an H100's. Every device uses it, unless it has a profile of its own.
pub(crate) struct BuiltIn {
    file: File,
    pub parameters: Parameters,
}

pub(crate) static BUILT_IN: LazyLock<BuiltIn> = LazyLock::new(|| {
    let file = File::parse(include_bytes!("built_in.json")).expect("a test reads it");
    BuiltIn { parameters: file.shared(Parameters::zeroed(), &mut Vec::new()), file }
});

impl BuiltIn {
    /// Other cards than the H100 follow their data sheets, and only its size tells an H200's memory
    /// from an H100's.
    pub fn bytes_per_cycle(&self, device: &DeviceInfo) -> f64 {
        const OF_H100: f64 = 17.0;
        let of_device = match device.architecture_id {
            90 if device.memory_bytes > Some(128 << 30) => 24.0,
            100..110 => 34.0,
            0x90a => 9.0,
            0x942 => 8.0,
            0x950 => 13.0,
            _ => OF_H100,
        };
        of_device * (self.parameters.bytes_per_cycle / OF_H100)
    }

    pub fn scaled_to(&self, device: &DeviceInfo) -> Parameters {
        Parameters { bytes_per_cycle: self.bytes_per_cycle(device), ..self.parameters }
    }

    /// Numbers a backend's kernels, and gives them any parameters that it has for them.
    pub fn complete(&self, kernels: &mut [Kernel]) {
        let is_its_own = |kernel: &Kernel| kernel.architecture == self.file.device.architecture;
        let fitted = self.file.of_kernels(kernels, is_its_own, &mut Vec::new());
        for (index, (kernel, fitted)) in kernels.iter_mut().zip(fitted).enumerate() {
            (kernel.index, kernel.fitted) = (index, fitted);
        }
    }
}

/// Each kind of device has its own in a folder, so that machines may share one.
fn file_name(DeviceInfo { name, architecture, sms, .. }: &DeviceInfo) -> String {
    let words = format!("{name} {architecture} {sms}").to_lowercase();
    let words = words.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("-") + ".json"
}

/// Where the device's profile belongs under that setting, unless the user has no home.
pub(crate) fn path_for(device: &DeviceInfo, setting: &ProfileSetting) -> Option<PathBuf> {
    Some(match setting {
        ProfileSetting::Named(path) if path.is_dir() => path.join(file_name(device)),
        ProfileSetting::Named(path) => path.clone(),
        ProfileSetting::Usual | ProfileSetting::None => {
            dirs::config_dir()?.join("groupmm/profiles").join(file_name(device))
        }
    })
}

/// A machine's GPUs share a file, and listing them reads it too.
fn warn_once(message: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if GIVEN.lock().is_ok_and(|mut given| given.insert(message.clone())) {
        settings::log(|| tracing::warn!("{message}"));
    }
}

/// It warns of one from a build with other kernels, and uses what still applies.
fn read(path: &Path, device: &DeviceInfo, kernels: &[Kernel]) -> Result<Profile, String> {
    let metadata = fs::metadata(path).map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > MOST_BYTES {
        return Err("it is no profile, since those are regular files of under 1 MiB".into());
    }
    let file = File::parse(&fs::read(path).map_err(|error| error.to_string())?)?;
    let (profile, unmatched) = file.resolve(path, device, kernels)?;
    if let [first, others @ ..] = &unmatched[..] {
        let more = match others.len() {
            0 => String::new(),
            count => format!(", and {count} more such differences"),
        };
        warn_once(format!(
            "the profile {} is from a build with other kernels or parameters ({first}{more}). What \
             it lacks keeps its built-in values; run `groupmm tune` to renew it",
            path.display()
        ));
    }
    Ok(profile)
}

/// The device's profile. One that was asked for by name is used or refused. One that merely lies in
/// the usual folder must not stop a program, so it is passed over with a warning.
pub(crate) fn find(
    device: &DeviceInfo,
    kernels: &[Kernel],
    setting: &ProfileSetting,
) -> Result<Option<Profile>> {
    const REMEDY: &str = "run `groupmm tune` to write it anew, or set GROUPMM_PROFILE=none";
    let Some(path) = path_for(device, setting) else { return Ok(None) };
    let shown = path.display();
    match setting {
        ProfileSetting::Named(_) => read(&path, device, kernels).map(Some).map_err(|cause| {
            Error::InvalidArgument(format!("GROUPMM_PROFILE names {shown}: {cause}; {REMEDY}"))
        }),
        ProfileSetting::Usual if path.exists() => {
            let warn = |cause: &String| {
                warn_once(format!("the profile {shown} is not used: {cause}; {REMEDY}"))
            };
            Ok(read(&path, device, kernels).inspect_err(warn).ok())
        }
        ProfileSetting::Usual | ProfileSetting::None => Ok(None),
    }
}

#[cfg(test)]
mod tests;
