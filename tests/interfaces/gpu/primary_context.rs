//! The library uses a GPU's primary context without disturbing an application that uses it too.

use trt_allreduce::{Communicator, Device, Options};

use crate::common::gpu;

#[test]
fn the_current_context_is_left_as_found() {
    use cudarc::driver::result::{ctx, device, primary_ctx};
    let Some(_alone) = gpu() else { return };
    let use_a_communicator =
        |device: Device| drop(Communicator::new_all(&[device], &Options::default()).unwrap());

    use_a_communicator(Device::cuda(0).unwrap());
    assert_eq!(ctx::get_current().unwrap(), None);

    // SAFETY: GPU 0 exists, and its context is never released.
    let own = unsafe { primary_ctx::retain(device::get(0).unwrap()) }.unwrap();
    // SAFETY: as above.
    unsafe { ctx::set_current(own) }.unwrap();
    use_a_communicator(Device::current_cuda().unwrap());
    assert_eq!(ctx::get_current().unwrap(), Some(own));
    ctx::synchronize().expect("the context is still alive");
}
