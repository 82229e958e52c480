//! A tensor at any alignment, between guards.

use std::ffi::c_void;

use trt_allreduce::{Buffer, Element};

use crate::common::group::*;

/// Read past a row's end, it would spoil a sum.
const GUARD: f32 = f32::INFINITY;

pub struct Placed<T> {
    buffer: Buffer<T>,
    start: usize,
}

impl<T: Element> Placed<T> {
    /// It starts `offset` elements after a packet's boundary.
    pub fn new(rank: &Rank, values: &[T], offset: usize) -> Self {
        let guard = |count| vec![T::from_f32(GUARD); count];
        Self {
            buffer: rank.buffer(&[&guard(8 + offset), values, &guard(8)].concat()),
            start: 8 + offset,
        }
    }

    pub fn unwritten(rank: &Rank, count: usize, offset: usize) -> Self {
        Self::new(rank, &vec![T::from_f32(f32::NAN); count], offset)
    }

    pub fn scratch(rank: &Rank, bytes: usize, offset: usize) -> Option<Self> {
        let buffer = || Buffer::zeroed(bytes.div_ceil(2) + offset, &rank.stream).unwrap();
        (bytes > 0).then(|| Self { buffer: buffer(), start: offset })
    }

    pub fn at(&self) -> *const c_void {
        self.buffer.as_ptr().wrapping_byte_add(self.start * size_of::<T>())
    }

    pub fn read(&self, rank: &Rank) -> Vec<T> {
        let mut values = self.buffer.to_vec(&rank.stream).unwrap();
        let inner = values.drain(self.start..values.len() - 8).collect();
        assert!(values.iter().all(|it| it.to_f32() == GUARD), "a guard was overwritten");
        inner
    }
}
