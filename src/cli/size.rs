//! A number of bytes on the command line.

use std::str::FromStr;

use crate::error::{Error, Result, error};

#[derive(Clone, Copy)]
pub(super) struct Size(pub usize);

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.trim().to_ascii_uppercase();
        let plain = upper.trim_end_matches('B').trim_end_matches('I');
        let split = |(suffix, shift)| Some((plain.strip_suffix(suffix)?, shift));
        let (number, shift) =
            [('K', 10), ('M', 20), ('G', 30)].into_iter().find_map(split).unwrap_or((plain, 0));
        let bytes = number.trim().parse::<f64>().ok().map(|number| number * f64::from(1 << shift));
        let bytes =
            bytes.filter(|bytes| (0.0..1e13).contains(bytes)).map(|bytes| Self(bytes as usize));
        bytes.ok_or_else(|| error!(InvalidArgument, "expected bytes, such as 4096, 8K, 1.5M or 2G"))
    }
}
