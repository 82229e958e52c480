//! Faults that only a fault-injecting device can bring about. These are built into the crate's unit tests.

mod protocol;
mod set_up;
mod teardown;

use crate::device::{FaultInjector, Step};
use crate::kernels::Family;

/// The argument of a launch, if its kernel is of that family.
fn argument<'a, Args>(step: Step<'a>, family: &Family<Args>) -> Option<&'a mut Args> {
    let Step::Launch(kernel, args) = step else { return None };
    let is_of_family = family.unit.kernels().iter().any(|it| std::ptr::eq(it, kernel));
    // SAFETY: the copy is aligned for any argument, and the family's kernels take `Args`.
    is_of_family.then(|| unsafe { &mut *args.as_mut_ptr().cast::<Args>() })
}

/// After a set-up, which frees what teardowns have had to leave. Another test's set-up may have got
/// there first, and still be freeing.
fn held_after_a_sweep(injector: &FaultInjector, wanted: isize) -> isize {
    let sweep = |_| drop(crate::common::group::group(crate::DeviceKind::Host, 1));
    (0..1000).take_while(|&turn| turn == 0 || injector.held() > wanted).for_each(sweep);
    injector.held()
}
