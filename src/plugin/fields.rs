//! Reads plugin fields. The C++, Python and ONNX routes give one value different types, so any that
//! fits is accepted.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use crate::abi::{self, trtar_field};
use crate::error::{Result, bail, error};
use crate::plan::Plan;

/// Enough for any field but an execution plan. The limit keeps a garbage length from causing a long
/// read.
pub(crate) const MAX_FIELD_LENGTH: usize = 128;
const MAX_FIELDS: i32 = 64;

/// Builds the fields that a plugin advertises, and those that `chain` passes.
pub(crate) struct Field;

impl Field {
    pub const fn text(name: &'static CStr, value: &[u8]) -> trtar_field {
        let data = if value.is_empty() { std::ptr::null() } else { value.as_ptr().cast() };
        trtar_field {
            name: name.as_ptr(),
            data,
            type_: abi::TRTAR_FIELD_CHAR as i32,
            length: value.len() as i32,
        }
    }

    pub const fn integer(name: &'static CStr, value: Option<&i32>) -> trtar_field {
        let data = match value {
            Some(value) => std::ptr::from_ref(value).cast(),
            None => std::ptr::null(),
        };
        trtar_field { name: name.as_ptr(), data, type_: abi::TRTAR_FIELD_INT32 as i32, length: 1 }
    }

    pub const fn real(name: &'static CStr) -> trtar_field {
        trtar_field { type_: abi::TRTAR_FIELD_FLOAT32 as i32, ..Self::integer(name, None) }
    }
}

struct Given {
    name: String,
    kind: u32,
    length: usize,
    bytes: Vec<u8>,
}

pub(crate) struct Fields(Vec<Given>);

impl Fields {
    /// Copies the fields, refusing names that are not `known`. One with no data counts as absent.
    ///
    /// # Safety
    /// Each non-null pointer is valid for what its field, or `count`, says.
    pub(super) unsafe fn read(
        fields: *const trtar_field,
        count: i32,
        known: &[trtar_field],
    ) -> Result<Self> {
        if !(0..=MAX_FIELDS).contains(&count) || (count > 0 && fields.is_null()) {
            bail!(InvalidArgument, "the collection of {count} fields is malformed");
        }
        // SAFETY: the caller's promise.
        let name_of = |field: &trtar_field| unsafe {
            if field.name.is_null() {
                String::new()
            } else {
                CStr::from_ptr(field.name).to_string_lossy().into()
            }
        };
        let known: Vec<String> = known.iter().map(name_of).collect();
        let mut given: Vec<Given> = Vec::new();
        // SAFETY: the caller's promise.
        for field in (0..count as usize).map(|i| unsafe { &*fields.add(i) }) {
            let (name, kind) = (name_of(field), field.type_ as u32);
            if !known.contains(&name) {
                bail!(
                    InvalidArgument,
                    "unknown field {name:?}: the fields are {}",
                    known.join(", ")
                );
            }
            if field.data.is_null() || field.length == 0 {
                continue;
            }
            if given.iter().any(|earlier| earlier.name == name) {
                bail!(InvalidArgument, "the field {name:?} is given twice");
            }
            let is_text = width(kind) == 1;
            let limit = if name == "plan" && is_text { Plan::MAX_BYTES } else { MAX_FIELD_LENGTH };
            let too_long = || {
                error!(
                    InvalidArgument,
                    "the field {name:?} has length {}: the limit is {limit}", field.length
                )
            };
            // A text's terminating NUL does not count.
            let fits = |&length: &usize| length <= limit + usize::from(is_text);
            let length = usize::try_from(field.length).ok().filter(fits).ok_or_else(too_long)?;
            // SAFETY: the caller's promise. Types that we do not know are not read at all.
            let bytes: &[u8] =
                unsafe { std::slice::from_raw_parts(field.data.cast(), length * width(kind)) };
            if length > limit && bytes.last() != Some(&0) {
                return Err(too_long());
            }
            given.push(Given { name, kind, length, bytes: bytes.into() });
        }
        Ok(Self(given))
    }

    fn get(&self, name: &str) -> Option<&Given> {
        self.0.iter().find(|field| field.name == name)
    }

    /// The field may or may not end in a NUL. Empty text counts as absent.
    pub fn text(&self, name: &str) -> Result<Option<&str>> {
        let Some(field) = self.get(name) else { return Ok(None) };
        let bytes = field.bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        match std::str::from_utf8(bytes) {
            Ok(text) if width(field.kind) == 1 => Ok(Some(text).filter(|text| !text.is_empty())),
            _ => bail!(InvalidArgument, "the field {name:?} must be UTF-8 text, of type kCHAR"),
        }
    }

    /// An integer will do: ONNX's helpers store `weight_offset=1` as one.
    pub fn real(&self, name: &str) -> Result<Option<f32>> {
        let Some(field) = self.get(name) else { return Ok(None) };
        let bytes = field.bytes.as_slice();
        let value = match field.kind {
            abi::TRTAR_FIELD_FLOAT32 => bytes.try_into().map(f32::from_le_bytes).ok(),
            abi::TRTAR_FIELD_FLOAT64 => {
                bytes.try_into().map(|it| f64::from_le_bytes(it) as f32).ok()
            }
            _ => self.integer(name, i64::MIN..=i64::MAX).ok().flatten().map(|it| it as f32),
        };
        value.map(Some).ok_or_else(|| {
            error!(InvalidArgument, "the field {name:?} must be one number, of type kFLOAT32")
        })
    }

    /// An integer of 0 or 1, and 0 if it is absent.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.integer(name, 0..=1)? == Some(1))
    }

    /// The index of the field's text among `choices`, in any case, and 0 if it is absent.
    pub fn choice(&self, name: &str, choices: &[&str]) -> Result<usize> {
        let Some(text) = self.text(name)? else { return Ok(0) };
        choices.iter().position(|it| it.eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            error!(InvalidArgument, "the field {name:?} is {text:?}: use {}", choices.join(", "))
        })
    }

    /// The field may be of any of TensorRT's integer types.
    pub fn integer<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: TryFrom<i64> + PartialOrd + std::fmt::Display,
    {
        let Some(field) = self.get(name) else { return Ok(None) };
        let is_integer = !matches!(
            field.kind,
            abi::TRTAR_FIELD_CHAR
                | abi::TRTAR_FIELD_BYTES
                | abi::TRTAR_FIELD_FLOAT32
                | abi::TRTAR_FIELD_FLOAT64
        );
        let (Some(&top), 1, true) = (field.bytes.last(), field.length, is_integer) else {
            bail!(InvalidArgument, "the field {name:?} must be one integer, of type kINT32");
        };
        let mut widened = [if top < 0x80 { 0 } else { 0xff }; 8];
        widened[..field.bytes.len()].copy_from_slice(&field.bytes);
        let value = i64::from_le_bytes(widened);
        let (least, most) = (range.start(), range.end());
        match T::try_from(value) {
            Ok(value) if range.contains(&value) => Ok(Some(value)),
            _ => bail!(InvalidArgument, "the field {name:?} is {value}: use {least} to {most}"),
        }
    }
}

fn width(kind: u32) -> usize {
    match kind {
        abi::TRTAR_FIELD_CHAR | abi::TRTAR_FIELD_INT8 | abi::TRTAR_FIELD_BYTES => 1,
        abi::TRTAR_FIELD_INT16 => 2,
        abi::TRTAR_FIELD_INT32 | abi::TRTAR_FIELD_FLOAT32 => 4,
        abi::TRTAR_FIELD_INT64 | abi::TRTAR_FIELD_FLOAT64 => 8,
        _ => 0,
    }
}
