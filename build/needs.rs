//! What a shim's source file asks of the build, in a line such as
//! `// build: target=sm90a registers=168 slow`. docs/kernels.md describes the words.

use std::ops::RangeInclusive;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Target {
    /// Each architecture of the build.
    #[default]
    Any,
    Sm90a,
    Sm100,
}

#[derive(Debug, Default, PartialEq)]
pub struct Needs {
    pub target: Target,
    /// What ptxas must give each thread of each kernel.
    pub registers: Option<u32>,
    /// The devices on which selection never picks one of its kernels.
    pub unused: Option<RangeInclusive<u32>>,
    pub is_slow: bool,
}

impl Needs {
    pub fn parse(source: &str) -> Result<Self, String> {
        let mut needs = Self::default();
        let lines = source.lines().filter_map(|line| line.strip_prefix("// build:"));
        for word in lines.flat_map(str::split_whitespace) {
            needs.add(word).ok_or_else(|| format!("`// build:` does not take `{word}`"))?;
        }
        Ok(needs)
    }

    fn add(&mut self, word: &str) -> Option<()> {
        match word.split_once('=') {
            None if word == "slow" => self.is_slow = true,
            Some(("target", "sm90a")) => self.target = Target::Sm90a,
            Some(("target", "sm100")) => self.target = Target::Sm100,
            Some(("registers", count)) => self.registers = Some(count.parse().ok()?),
            Some(("unused", range)) => {
                let (first, last) = range.split_once("..")?;
                let last = if last.is_empty() { u32::MAX } else { last.parse().ok()? };
                self.unused = Some(first.parse().ok()?..=last);
            }
            _ => return None,
        }
        Some(())
    }
}
