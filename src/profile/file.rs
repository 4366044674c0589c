//! A profile as it is stored. Every later release must read each version of this.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{BUILT_IN, descriptions};
use crate::ir::{DeviceInfo, Kernel, KernelParameters, Named, Profile};

/// Far wider than any device needs, and narrow enough that no estimate overflows.
pub(crate) const RANGE: RangeInclusive<f64> = 1e-6..=1e9;

/// What each of our JSON files begins with.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    format: String,
    version: u64,
}

impl Header {
    pub fn new(format: &str, version: u64) -> Self {
        Self { format: format.into(), version }
    }

    /// Reads a file of this format, in this version or an earlier one. The error says what is wrong.
    pub fn parse<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, String> {
        let Self { format, version: latest } = self;
        // This honours a byte order mark, of UTF-16 too.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let damaged = |cause| format!("it is damaged, or is no {format} file ({cause})");
        let found: Self = serde_json::from_str(&text).map_err(damaged)?;
        if found.format != *format {
            return Err(format!("its `format` is {:?}, not {format:?}", found.format));
        }
        if !(1..=*latest).contains(&found.version) {
            let version = found.version;
            return Err(format!(
                "it has version {version} of the format, and this release reads up to {latest}"
            ));
        }
        serde_json::from_str(&text).map_err(damaged)
    }
}

/// Devices that agree in all of this share a profile.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceKind {
    pub name: String,
    pub architecture: String,
    pub sms: usize,
}

impl From<&DeviceInfo> for DeviceKind {
    fn from(DeviceInfo { name, architecture, sms, .. }: &DeviceInfo) -> Self {
        Self { name: name.clone(), architecture: architecture.clone(), sms: *sms }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({}, {} SMs)", self.name, self.architecture, self.sms)
    }
}

type Values = BTreeMap<String, f64>;

#[derive(Serialize, Deserialize)]
struct Entry {
    /// Only for people to read.
    name: String,
    description: String,
    /// Empty, if it was not timed.
    parameters: Values,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct File {
    #[serde(flatten)]
    header: Header,
    pub device: DeviceKind,
    parameters: Values,
    kernels: Vec<Entry>,
}

fn header() -> Header {
    Header::new("groupmm profile", 1)
}

/// Gives `named` those of the values that it has, and notes each name that only one of them has.
fn assign<T: Named>(mut named: T, values: &Values, unmatched: &mut Vec<String>) -> T {
    for (name, value) in T::NAMES.iter().zip(named.values_mut()) {
        match values.get(*name) {
            Some(given) => *value = *given,
            None => unmatched.push(format!("it lacks `{name}`")),
        }
    }
    let unknown = values.keys().filter(|name| !T::NAMES.contains(&name.as_str()));
    unmatched.extend(unknown.map(|name| format!("this build has no `{name}`")));
    named
}

impl File {
    #[cfg(feature = "cli")]
    pub fn new(profile: &Profile, device: &DeviceInfo, kernels: &[Kernel]) -> Self {
        fn values<T: Named>(mut named: T) -> Values {
            // No time is measured more finely than this.
            let rounded = |value: &f64| format!("{value:.3e}").parse().expect("it is a number");
            let values = named.values_mut().iter().map(rounded);
            T::NAMES.iter().map(|name| name.to_string()).zip(values).collect()
        }
        let mut entries = Vec::<Entry>::new();
        let described = descriptions(kernels, |it| it.runs_on(device.architecture_id));
        for ((kernel, own), description) in kernels.iter().zip(&profile.kernels).zip(described) {
            let Some(description) = description else { continue };
            let parameters = own.map(values).unwrap_or_default();
            let entry = Entry { name: kernel.name.clone(), description, parameters };
            // Of a kernel and its twin in f16, one was timed at most.
            match entries.iter_mut().find(|it| it.description == entry.description) {
                Some(twin) if twin.parameters.is_empty() && own.is_some() => *twin = entry,
                Some(_) => {}
                None => entries.push(entry),
            }
        }
        let (device, parameters) = (device.into(), values(profile.parameters));
        Self { header: header(), device, parameters, kernels: entries }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let file: Self = header().parse(bytes)?;
        let of_kernels = file.kernels.iter().flat_map(|entry| &entry.parameters);
        if let Some((name, value)) =
            file.parameters.iter().chain(of_kernels).find(|(_, value)| !RANGE.contains(value))
        {
            let (least, most) = RANGE.into_inner();
            return Err(format!(
                "it is damaged: `{name}` is {value:?}, but must be from {least:e} to {most:e}"
            ));
        }
        Ok(file)
    }

    /// The shared parameters, in place of those of `base`.
    pub(super) fn shared<T: Named>(&self, base: T, unmatched: &mut Vec<String>) -> T {
        assign(base, &self.parameters, unmatched)
    }

    /// Those of each kernel that it has, among the ones that are `wanted`.
    pub(super) fn of_kernels(
        &self,
        kernels: &[Kernel],
        wanted: impl Fn(&Kernel) -> bool,
        unmatched: &mut Vec<String>,
    ) -> Vec<Option<KernelParameters>> {
        let described = descriptions(kernels, wanted);
        let is_gone = |it: &&Entry| !described.iter().flatten().any(|own| *own == it.description);
        let gone = self.kernels.iter().filter(is_gone);
        unmatched.extend(gone.map(|entry| format!("this build has no kernel like {}", entry.name)));
        let find = |(kernel, description): (&Kernel, &Option<String>)| {
            let description = description.as_ref()?;
            let Some(entry) = self.kernels.iter().find(|it| it.description == *description) else {
                unmatched.push(format!("it lacks {}", kernel.name));
                return None;
            };
            let was_timed = !entry.parameters.is_empty();
            was_timed
                .then(|| assign(KernelParameters::declared(kernel), &entry.parameters, unmatched))
        };
        kernels.iter().zip(&described).map(find).collect()
    }

    /// What it means to this build, and each way in which the build that wrote it differed.
    pub fn resolve(
        &self,
        path: &Path,
        device: &DeviceInfo,
        kernels: &[Kernel],
    ) -> Result<(Profile, Vec<String>), String> {
        let (theirs, own) = (&self.device, DeviceKind::from(device));
        if *theirs != own {
            return Err(format!("it is for {theirs}, but the device is {own}"));
        }
        let mut unmatched = Vec::new();
        let kernels =
            self.of_kernels(kernels, |it| it.runs_on(device.architecture_id), &mut unmatched);
        let parameters = self.shared(BUILT_IN.scaled_to(device), &mut unmatched);
        Ok((Profile { path: path.into(), parameters, kernels }, unmatched))
    }
}
