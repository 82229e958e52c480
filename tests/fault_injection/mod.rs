//! Faults that only a fault-injecting device can bring about. These are built into the crate's unit tests.

mod protocol;
mod set_up;
mod teardown;

use crate::device::Step;
use crate::kernels::Family;

/// The argument of a launch, if its kernel is of that family.
fn argument<'a, Args>(step: Step<'a>, family: &Family<Args>) -> Option<&'a mut Args> {
    let Step::Launch(kernel, args) = step else { return None };
    let is_of_family = family.unit.kernels().iter().any(|it| std::ptr::eq(it, kernel));
    // SAFETY: the copy is aligned for any argument, and the family's kernels take `Args`.
    is_of_family.then(|| unsafe { &mut *args.as_mut_ptr().cast::<Args>() })
}
