//! Which TensorRT this build is for, and which are on the library path.

use std::fmt;

use libloading::{Error, Library};

use crate::abi;

/// The major version of the TensorRT headers that this build used.
pub(crate) fn header_major() -> i32 {
    // SAFETY: it returns a constant.
    unsafe { abi::trtar_trt_header_major() }
}

/// pip's folders are not on the loader's path. Only the Python package, which also has the command,
/// loads TensorRT from there.
pub(crate) fn how_to_get_tensorrt() -> String {
    let pip = format!("pip install tensorrt~={}.0", header_major());
    format!("put the folder of libnvinfer on LD_LIBRARY_PATH (or for the Python package, `{pip}`)")
}

/// What `getInferLibVersion` returns: 8601 for 8.6.1, and 101601 for 10.16.1.
#[derive(Clone, Copy)]
pub(crate) struct TrtVersion(pub i32);

impl fmt::Display for TrtVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.0 < 100_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / unit, self.0 % unit / 100, self.0 % 100)
    }
}

/// Tries each full and lean runtime that some build supports, and gives its major version, its file's
/// name and the outcome. Those that load stay open, for the plugins to find.
pub(crate) fn open_each_tensorrt() -> impl Iterator<Item = (u32, String, Result<TrtVersion, Error>)>
{
    // SAFETY: TensorRT is made to be opened, and every version has this function.
    let open = |name: &str| unsafe {
        let library = Box::leak(Box::new(Library::new(name)?));
        Ok(TrtVersion(library.get::<unsafe extern "C" fn() -> i32>("getInferLibVersion")?()))
    };
    let names = |major| ["", "_lean"].map(|kind| (major, format!("libnvinfer{kind}.so.{major}")));
    [11, 10, 8]
        .into_iter()
        .flat_map(names)
        .map(move |(major, name)| (major, name.clone(), open(&name)))
}
