//! Which code nvcc makes of a source file, and which devices run it.

use std::collections::BTreeSet;

use crate::needs::{Needs, Target};

/// One architecture's code. Devices are numbered as in their names: 90 for sm90.
#[derive(Debug, PartialEq)]
pub struct Code {
    /// As nvcc names it, such as `90a`.
    pub architecture: String,
    pub has_ptx: bool,
    pub first: u32,
    pub last: u32,
    /// One between those that cannot run it, or 0.
    pub excluded: u32,
}

impl Code {
    pub fn flag(&self) -> String {
        let name = &self.architecture;
        let ptx = if self.has_ptx { format!(",compute_{name}") } else { String::new() };
        format!("-gencode=arch=compute_{name},code=[sm_{name}{ptx}]")
    }
}

pub struct Build<'a> {
    pub architectures: &'a BTreeSet<u32>,
    /// Whether nvcc has family targets such as `100f`, which came with CUDA 12.9.
    pub has_families: bool,
    /// Whether this is a test build, in which Hopper's collective stands in for Blackwell's.
    pub has_stand_in: bool,
}

impl Build<'_> {
    /// A file with no code is left out.
    pub fn code_for(&self, needs: &Needs) -> Vec<Code> {
        let mut codes = match needs.target {
            Target::Any => self.architectures.iter().map(|&first| self.generic(first)).collect(),
            Target::Sm90a => Vec::from_iter(self.hopper()),
            Target::Sm100 if self.has_stand_in => Vec::from_iter(self.hopper()),
            Target::Sm100 => Vec::from_iter(self.blackwell()),
        };
        if let Some(unused) = &needs.unused {
            codes.retain(|code| !(unused.contains(&code.first) && unused.contains(&code.last)));
        }
        codes
    }

    /// It serves every GPU up to one that has code of its own. Machine code runs only within its
    /// major version, so any others need PTX.
    fn generic(&self, first: u32) -> Code {
        let last = self.architectures.range(first + 1..).next().map_or(u32::MAX, |next| next - 1);
        let has_ptx = last / 10 > first / 10;
        Code { architecture: first.to_string(), has_ptx, first, last, excluded: 0 }
    }

    fn hopper(&self) -> Option<Code> {
        let &first = self.architectures.get(&90)?;
        Some(Code { architecture: "90a".into(), has_ptx: false, first, last: first, excluded: 0 })
    }

    fn blackwell(&self) -> Option<Code> {
        // sm101 is a family of its own.
        let (name, last, excluded) =
            if self.has_families { ("100f", 109, 101) } else { ("100a", 100, 0) };
        // Its launches need generic kernels too, so it serves no GPU older than those do.
        let &first = self.architectures.range(100..=last).find(|&&number| number != excluded)?;
        Some(Code { architecture: name.into(), has_ptx: true, first, last, excluded })
    }
}
