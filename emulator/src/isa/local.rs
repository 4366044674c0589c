//! LDS instructions.

use super::syntax::Syntax;
use super::transfer::{self, Access, Addressing, Placement, gather, scatter};
use super::{Decoded, Table, on_memory};
use crate::machine::{Context, Fault, LANES, Lanes, Wave, active_lanes};

pub fn define(t: &mut Table) {
    transfer::define::<Local>(t, ["ds_read", "ds_write"], |[suffix, _]| suffix);
    two_addresses::<4>(t, "2_b32", 1);
    two_addresses::<8>(t, "2_b64", 1);
    two_addresses::<4>(t, "2st64_b32", 64);
    two_addresses::<8>(t, "2st64_b64", 64);
    t.add("ds_read_b64_tr_b16", transposing_read);
    t.add("ds_add_u32", |syntax| atomic_add(syntax, None));
    t.add("ds_add_rtn_u32", |syntax| {
        let destination = syntax.vgprs(1)?;
        atomic_add(syntax, Some(destination))
    });
}

fn atomic_add(syntax: &mut Syntax, destination: Option<usize>) -> Decoded {
    let (local, terms) = (Local::decode(syntax)?, syntax.vgprs(1)?);
    on_memory(move |wave, context| {
        let addresses = local.resolve(wave)?.0;
        for lane in active_lanes(wave.exec()) {
            let old = context.lds.add(addresses[lane], wave.vgprs[terms][lane])?;
            if let Some(destination) = destination {
                wave.vgprs[destination][lane] = old;
            }
        }
        Ok(())
    })
}

struct Local {
    base: usize,
    offset: u32,
}

struct LocalAddresses(Lanes<u32>);

impl Addressing for Local {
    const STORED_OPERAND: usize = 1;
    type Addresses = LocalAddresses;

    fn decode(syntax: &mut Syntax) -> Decoded<Self> {
        Ok(Self { base: syntax.vgprs(1)?, offset: syntax.number("offset")? as u32 })
    }

    #[inline(always)]
    fn resolve(&self, wave: &Wave) -> Result<LocalAddresses, Fault> {
        Ok(LocalAddresses(wave.vgprs[self.base].map(|base| base.wrapping_add(self.offset))))
    }
}

impl Access for LocalAddresses {
    #[inline(always)]
    fn read<const N: usize>(&self, lane: usize, context: &mut Context) -> Result<[u8; N], Fault> {
        context.lds.read(self.0[lane])
    }

    #[inline(always)]
    fn write<const N: usize>(
        &self,
        lane: usize,
        bytes: [u8; N],
        context: &mut Context,
    ) -> Result<(), Fault> {
        context.lds.write(self.0[lane], bytes)
    }
}

/// The forms with two offsets, which count `stride` elements of `N` bytes.
fn two_addresses<const N: usize>(t: &mut Table, suffix: &str, stride: usize) {
    let decode_pair = move |syntax: &mut Syntax| -> Decoded<[Local; 2]> {
        let base = syntax.vgprs(1)?;
        let offsets = [syntax.number("offset0")?, syntax.number("offset1")?];
        Ok(offsets.map(|offset| Local { base, offset: (offset as usize * stride * N) as u32 }))
    };
    t.add(&format!("ds_read{suffix}"), move |syntax| {
        let (first, pair) = (syntax.vgprs(N / 2)?, decode_pair(syntax)?);
        on_memory(move |wave, context| {
            let addresses = [pair[0].resolve(wave)?, pair[1].resolve(wave)?];
            addresses.iter().zip([first, first + N / 4]).try_for_each(|(addresses, first)| {
                gather::<N>(addresses, wave, first, Placement::PLAIN, context)
            })
        })
    });
    t.add(&format!("ds_write{suffix}"), move |syntax| {
        let (pair, data) = (decode_pair(syntax)?, [syntax.vgprs(N / 4)?, syntax.vgprs(N / 4)?]);
        on_memory(move |wave, context| {
            pair.iter().zip(data).try_for_each(|(local, first)| {
                scatter::<N>(&local.resolve(wave)?, wave, first, Placement::PLAIN, context)
            })
        })
    });
}

/// Each lane reads four 16-bit elements, so that 16 lanes read the rows of a 4 x 16 matrix, four
/// lanes to a row. Each of them then receives one column.
fn transposing_read(syntax: &mut Syntax) -> Decoded {
    let (first, local) = (syntax.vgprs(2)?, Local::decode(syntax)?);
    on_memory(move |wave, context| {
        if wave.exec() != u64::MAX {
            return Err(Fault::Other("a transposing read needs all lanes active"));
        }
        let mut columns = [[0; 4]; LANES];
        for (lane, &address) in local.resolve(wave)?.0.iter().enumerate() {
            if !address.is_multiple_of(8) {
                return Err(Fault::Misaligned { address: address.into(), alignment: 8 });
            }
            let (row, receivers) = (lane % 16 / 4, lane / 16 * 16 + lane % 4 * 4);
            let elements = context.lds.read::<8>(address)?;
            for (column, element) in columns[receivers..].iter_mut().zip(elements.as_chunks().0) {
                column[row] = u16::from_le_bytes(*element);
            }
        }
        for (register, row) in [(first, 0), (first + 1, 2)] {
            wave.vgprs[register] = Lanes::from_fn(|lane| {
                u32::from(columns[lane][row]) | u32::from(columns[lane][row + 1]) << 16
            });
        }
        Ok(())
    })
}
