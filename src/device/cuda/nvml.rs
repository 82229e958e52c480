//! NVML, which also knows the GPUs that `CUDA_VISIBLE_DEVICES` hides from this process.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

type Gpu = *mut c_void;

const SUCCESS: c_int = 0;
const P2P_CAPS_INDEX_NVLINK: c_int = 2;
const P2P_STATUS_OK: c_int = 0;

/// Whether NVLink joins the GPUs with these UUIDs. `None` if NVML is missing or does not know one,
/// as in a container that was given only the other.
pub(super) fn has_nvlink(uuids: [&str; 2]) -> Option<bool> {
    type Plain = unsafe extern "C" fn() -> c_int;
    type Find = unsafe extern "C" fn(*const c_char, *mut Gpu) -> c_int;
    type Ask = unsafe extern "C" fn(Gpu, Gpu, c_int, *mut c_int) -> c_int;
    let succeeded = |status| (status == SUCCESS).then_some(());
    // SAFETY: these are the signatures of nvml.h, and the library stays loaded during the calls.
    unsafe {
        let nvml = libloading::Library::new("libnvidia-ml.so.1").ok()?;
        let (start, stop) =
            (nvml.get::<Plain>("nvmlInit_v2").ok()?, nvml.get::<Plain>("nvmlShutdown").ok()?);
        let find = nvml.get::<Find>("nvmlDeviceGetHandleByUUID").ok()?;
        let ask = nvml.get::<Ask>("nvmlDeviceGetP2PStatus").ok()?;
        succeeded(start())?;
        let [one, other] = uuids.map(|uuid| {
            let mut gpu = null_mut();
            succeeded(find(CString::new(uuid).ok()?.as_ptr(), &mut gpu)).map(|()| gpu)
        });
        let answer = one.zip(other).and_then(|(one, other)| {
            let mut status = -1;
            succeeded(ask(one, other, P2P_CAPS_INDEX_NVLINK, &mut status))?;
            Some(status == P2P_STATUS_OK)
        });
        stop();
        answer
    }
}
