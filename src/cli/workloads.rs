//! The files that `groupmm bench` takes. `bench/workloads.py` reads them for the scripts there.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::{Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::ensure_room_to_parse;
use crate::conformance::periodic::Pass;
use crate::{DType, MAX_DIMENSION, MAX_GROUPS};

const BUILT_IN: &[u8] = include_bytes!("../../bench/workloads.json");

/// JSON has no comments, so these keys and any that begins with `_` stand for them.
const NOTES: [&str; 6] = ["comment", "description", "model", "note", "notes", "source"];

#[derive(Deserialize)]
pub(super) struct Workload {
    pub name: String,
    #[serde(default)]
    pub suite: String,
    pub k: usize,
    pub n: usize,
    pub sizes: Vec<usize>,
    #[serde(default, deserialize_with = "given_dtype")]
    pub dtype: Option<DType>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

pub(super) fn dtype_named(name: &str) -> Result<DType, String> {
    let named = DType::FLOATS.into_iter().find(|dtype| dtype.to_string() == name);
    named.ok_or_else(|| format!("`dtype` is {name:?}, but must be bf16, f16 or f32"))
}

fn given_dtype<'de, D: Deserializer<'de>>(json: D) -> Result<Option<DType>, D::Error> {
    let name = Option::<String>::deserialize(json)?;
    name.as_deref().map(dtype_named).transpose().map_err(D::Error::custom)
}

impl Workload {
    pub fn rows(&self) -> usize {
        self.sizes.iter().copied().fold(0, usize::saturating_add)
    }

    pub fn passes(&self) -> &'static [(Pass, &'static str)] {
        let all = &[
            (Pass::Forward, "fwd"),
            (Pass::InputGradient, "dgrad"),
            (Pass::WeightGradient, "wgrad"),
        ];
        if self.suite == "train" { all } else { &all[..1] }
    }

    fn check(&self, wanted: Option<DType>) -> Result<()> {
        let (name, groups) = (&self.name, self.sizes.len());
        let is_note = |key: &String| key.starts_with('_') || NOTES.contains(&key.as_str());
        if let Some(key) = self.others.keys().find(|key| !is_note(key)) {
            bail!(
                "{name:?} has a key `{key}`, but the keys are name, suite, k, n, sizes and dtype; \
                 if it is a note, call it `_{key}`"
            );
        }
        let longest = self.rows().max(self.k).max(self.n);
        ensure!(
            longest <= MAX_DIMENSION,
            "{name:?} has a dimension of {longest}; the limit is 2^30"
        );
        ensure!(groups <= MAX_GROUPS, "{name:?} has {groups} groups; the limit is 2^20");
        if let Some((own, wanted)) = self.dtype.zip(wanted) {
            ensure!(own == wanted, "{name:?} has a `dtype` of {own}, but --dtype is {wanted}");
        }
        Ok(())
    }
}

/// Reads the file's workloads, or the built-in ones. `suite` and `dtype` are the command's flags.
pub(super) fn read(
    path: Option<&Path>,
    suite: Option<&str>,
    dtype: Option<DType>,
) -> Result<Vec<Workload>> {
    let bytes = path.map_or_else(|| Ok(BUILT_IN.into()), fs::read)?;
    ensure_room_to_parse(bytes.len())?;
    // This honours a byte order mark, of UTF-16 too.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not UTF-8 text");
    let mut workloads: Vec<Workload> =
        serde_json::from_str(&text).context("it is not a JSON list of workloads")?;
    if let Some(suite) = suite {
        workloads.retain(|workload| workload.suite == suite);
        ensure!(!workloads.is_empty(), "it has no suite {suite:?}");
    }
    workloads.iter().try_for_each(|workload| workload.check(dtype))?;
    Ok(workloads)
}
