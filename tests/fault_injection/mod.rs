//! Faults that only a fault-injecting device can bring about. These are built into the crate's unit tests.

mod protocol;
mod set_up;
mod teardown;

use crate::device::{FaultInjector, Kernel, Step};

/// The argument of a launch, if `wanted` says that its kernel takes an `Args`.
fn argument<'a, Args>(step: Step<'a>, wanted: impl Fn(Kernel) -> bool) -> Option<&'a mut Args> {
    match step {
        // SAFETY: the copy is aligned for any argument, and the caller knows the kernel's.
        Step::Launch(kernel, args) if wanted(kernel) => unsafe {
            args.as_mut_ptr().cast::<Args>().as_mut()
        },
        _ => None,
    }
}

/// After a set-up, which frees what teardowns have had to leave. Another test's set-up may have got
/// there first, and still be freeing.
fn held_after_a_sweep(injector: &FaultInjector, wanted: isize) -> isize {
    let sweep = |_| drop(crate::common::group::group(crate::DeviceKind::Host, 1));
    (0..1000).take_while(|&turn| turn == 0 || injector.held() > wanted).for_each(sweep);
    injector.held()
}
