//! Host memory whose size follows the input. `collect` and `push` abort the process where these
//! return [`Error::OutOfMemory`].

use std::fmt::Write;

use smallvec::{Array, SmallVec};

use crate::error::{Error, Result};

pub(crate) fn out_of_memory(bytes: usize) -> Error {
    // There may be no room for the message either.
    let mut message = String::new();
    if message.try_reserve(64).is_ok() {
        _ = write!(message, "the host cannot allocate {bytes} bytes");
    }
    Error::OutOfMemory(message)
}

/// A vector that may fail to grow.
pub(crate) trait TryGrow<T>: Default + Extend<T> {
    fn make_room(&mut self, more: usize) -> Result<()>;

    fn try_push(&mut self, item: T) -> Result<()> {
        self.make_room(1).map(|()| self.extend([item]))
    }
}

fn no_room_for<T>(len: usize, more: usize) -> Error {
    out_of_memory(len.saturating_add(more).saturating_mul(size_of::<T>()))
}

impl<T> TryGrow<T> for Vec<T> {
    fn make_room(&mut self, more: usize) -> Result<()> {
        self.try_reserve(more).map_err(|_| no_room_for::<T>(self.len(), more))
    }
}

impl<A: Array> TryGrow<A::Item> for SmallVec<A> {
    fn make_room(&mut self, more: usize) -> Result<()> {
        self.try_reserve(more).map_err(|_| no_room_for::<A::Item>(self.len(), more))
    }
}

/// It makes room for as many items as there can be, which the iterator must know.
pub(crate) fn collect<T, C: TryGrow<T>>(items: impl IntoIterator<Item = T>) -> Result<C> {
    let (items, mut all) = (items.into_iter(), C::default());
    all.make_room(items.size_hint().1.unwrap_or(usize::MAX))?;
    all.extend(items);
    Ok(all)
}

/// The same, until an item fails.
pub(crate) fn try_collect<T>(items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    try_collect_with(items, |error| error)
}

/// The same, for items with errors of another type, which `convert` makes of ours.
pub fn try_collect_with<T, E>(
    items: impl Iterator<Item = Result<T, E>>,
    convert: impl Fn(Error) -> E,
) -> Result<Vec<T>, E> {
    let mut all = Vec::new();
    all.make_room(items.size_hint().0).map_err(&convert)?;
    for item in items {
        all.try_push(item?).map_err(&convert)?;
    }
    Ok(all)
}
