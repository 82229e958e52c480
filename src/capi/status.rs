//! How a failure reaches C: a status, and a message for the thread to fetch.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};

use crate::error::{Result, catch_panic, error};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub(super) fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = catch_panic(body) else { return 0 };
    let message = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
    // Fails only while the thread is exiting.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    error.kind() as c_int
}

pub(super) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| error!(InvalidArgument, "`{name}` is null"))
}

/// # Safety
/// `text` is null, or a C string that outlives the result.
pub(super) unsafe fn c_string<'a>(text: *const c_char) -> Option<&'a CStr> {
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// Stores null in the caller's pointer, which a failure then leaves so.
pub(super) fn cleared<T>(to: Option<&mut *mut T>) -> Option<&mut *mut T> {
    let to = to?;
    *to = std::ptr::null_mut();
    Some(to)
}

/// Stores a new handle in the caller's `name`, or on failure null.
pub(super) fn hand_out<T>(
    to: Option<&mut *mut T>,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> c_int {
    status(|| {
        let to = required(cleared(to), name)?;
        *to = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
