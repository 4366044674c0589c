//! Borrowed, strided tensors, and the storage that they may borrow.

use std::marker::PhantomData;

use crate::device::Device;
use crate::error::{Result, require};
use crate::ir::{DType, Element, dense_strides};
use crate::stream::Buffer;
use crate::view::View;

mod sealed {
    use super::{DType, Device};

    pub struct Span {
        pub device: Device,
        pub address: usize,
        pub dtype: DType,
        pub len: usize,
    }

    pub trait Sealed {
        fn span(&self) -> Span;
        /// The same, from a pointer that may be written through.
        fn span_mut(&mut self) -> Span;
    }
}
use sealed::{Sealed, Span};

/// Memory that a tensor can borrow: a slice, array or `Vec` on the host, or a [`Buffer`].
pub trait Storage: Sealed {}
impl<S: Sealed + ?Sized> Storage for S {}

fn host_span<T: Element>(data: *const T, len: usize) -> Span {
    Span { device: Device::cpu(), address: data.expose_provenance(), dtype: T::DTYPE, len }
}

macro_rules! host_storage {
    ($([$($generics:tt)*] $storage:ty),+) => {$(
        impl<T: Element, $($generics)*> Sealed for $storage {
            fn span(&self) -> Span {
                host_span(self.as_ptr(), self.len())
            }
            fn span_mut(&mut self) -> Span {
                host_span(self.as_mut_ptr(), self.len())
            }
        }
    )+};
}
host_storage!([][T], [] Vec<T>, [const N: usize] [T; N]);

impl<T: Element> Sealed for Buffer<T> {
    fn span(&self) -> Span {
        Span { device: self.device(), address: self.address(), dtype: T::DTYPE, len: self.len() }
    }
    fn span_mut(&mut self) -> Span {
        self.span()
    }
}

impl Span {
    fn strided(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<View> {
        let Self { device, address, dtype, len } = self;
        let address = address.saturating_add(offset.saturating_mul(dtype.bytes()));
        let view = View::new(device, address, dtype, shape, strides)?;
        require!(
            view.span_bytes() / dtype.bytes() <= len.saturating_sub(offset),
            "shape {shape:?} with strides {strides:?} and offset {offset} reaches past the \
             storage's {len} elements"
        );
        Ok(view)
    }

    fn dense(self, shape: &[usize]) -> Result<View> {
        let elements = shape.iter().copied().fold(1, usize::saturating_mul);
        require!(
            elements == self.len,
            "shape {shape:?} has {elements} elements, but the storage has {}",
            self.len
        );
        self.strided(0, shape, &dense_strides(shape))
    }
}

/// An input: borrowed elements with a shape and strides. Strides count elements.
#[derive(Debug, Clone)]
pub struct Tensor<'a>(pub(crate) View, PhantomData<&'a [u8]>);

/// An output: the exclusive counterpart of [`Tensor`].
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) View, PhantomData<&'a mut [u8]>);

macro_rules! tensor_methods {
    ($tensor:ident, $span:ident $(, $mut:tt)?) => {
        impl<'a> $tensor<'a> {
            /// Views all of `storage` as a dense, row-major tensor.
            pub fn new(storage: &'a $($mut)? (impl Storage + ?Sized), shape: &[usize]) -> Result<Self> {
                storage.$span().dense(shape).map(Self::from_view)
            }

            /// Views any part of `storage`, beginning `offset` elements into it.
            pub fn strided(
                storage: &'a $($mut)? (impl Storage + ?Sized),
                offset: usize,
                shape: &[usize],
                strides: &[usize],
            ) -> Result<Self> {
                storage.$span().strided(offset, shape, strides).map(Self::from_view)
            }

            /// Swaps the last two dimensions. No data moves.
            #[must_use]
            pub fn transposed(self) -> Self {
                Self::from_view(self.0.transposed())
            }

            /// The type of its elements.
            pub fn dtype(&self) -> DType {
                self.0.dtype
            }

            /// Where its elements are.
            pub fn device(&self) -> Device {
                self.0.device
            }

            /// The caller answers for the lifetime.
            pub(crate) fn from_view(view: View) -> Self {
                Self(view, PhantomData)
            }
        }
    };
}
tensor_methods!(Tensor, span);
tensor_methods!(TensorMut, span_mut, mut);

/// Views all of the storage as one dimension.
impl<'a, S: Storage + ?Sized> From<&'a S> for Tensor<'a> {
    fn from(storage: &'a S) -> Self {
        Self::new(storage, &[storage.span().len]).expect("storage holds its own length")
    }
}

/// Something that a call has for each group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Operand<T> {
    /// One tensor, in which the groups are stacked or packed.
    One(T),
    /// A separate tensor for each group.
    List(Vec<T>),
}

impl<T> Operand<T> {
    /// Its one item, or each of the list's.
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::List(items) => items,
        }
    }

    /// The same, to change them.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        match self {
            Self::One(item) => std::slice::from_mut(item),
            Self::List(items) => items,
        }
    }

    /// Converts each item.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Operand<U> {
        match self {
            Self::One(item) => Operand::One(convert(item)),
            Self::List(items) => Operand::List(items.into_iter().map(convert).collect()),
        }
    }

    /// Converts each item, until one fails.
    pub fn try_map<'s, U, E>(
        &'s self,
        mut convert: impl FnMut(&'s T) -> Result<U, E>,
    ) -> Result<Operand<U>, E> {
        match self {
            Self::One(item) => convert(item).map(Operand::One),
            Self::List(items) => {
                items.iter().map(convert).collect::<Result<_, _>>().map(Operand::List)
            }
        }
    }
}

impl<T> From<T> for Operand<T> {
    fn from(item: T) -> Self {
        Self::One(item)
    }
}

impl<T> From<Vec<T>> for Operand<T> {
    fn from(items: Vec<T>) -> Self {
        Self::List(items)
    }
}
