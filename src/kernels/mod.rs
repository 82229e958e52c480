//! The compiled kernels, each tied to the type of its argument. `table.rs` lists them.

use std::ffi::CStr;
use std::fmt;
use std::marker::PhantomData;

use crate::abi::{self, trtar_family, trtar_kernel};
use crate::dtype::DType;
use crate::error::{Result, error};

macro_rules! kernels {
    ($($name:ident: $args:ident, $_types:expr, $_sizes:expr, $_code:literal in $($_file:literal)+;)*) => {
        $(pub(crate) static $name: Family<abi::$args> = {
            unsafe extern "C" {
                // SAFETY: the build defines it from the same row, as a constant.
                #[link_name = concat!("trtar_family_", stringify!($name))]
                safe static DESCRIPTOR: trtar_family;
            }
            static FATBIN: &Aligned<[u8]> =
                &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".fatbin")));
            let unit = Unit { name: stringify!($name), descriptor: &DESCRIPTOR, fatbin: &FATBIN.0 };
            Family { unit, args: PhantomData }
        };)*

        pub(crate) static UNITS: &[&Unit] = &[$(&$name.unit),*];
    };
}

include!("table.rs");

/// The driver reads a fatbin's header in place.
#[repr(align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

/// What the build made of one row of the table.
pub(crate) struct Unit {
    name: &'static str,
    pub descriptor: &'static trtar_family,
    /// Empty in a build with no GPU code.
    pub fatbin: &'static [u8],
}

// SAFETY: these point only at constants and at code.
unsafe impl Sync for Unit {}
// SAFETY: as above.
unsafe impl Sync for trtar_kernel {}

impl Unit {
    pub fn kernels(&self) -> &'static [trtar_kernel] {
        // SAFETY: the build defines an array of that length, and never a null one.
        unsafe {
            std::slice::from_raw_parts(self.descriptor.kernels, self.descriptor.count as usize)
        }
    }
}

impl trtar_kernel {
    pub fn name(&self) -> &CStr {
        // SAFETY: every such struct is the build's, whose symbols are string literals.
        unsafe { CStr::from_ptr(self.symbol) }
    }
}

/// One algorithm or function, in a kernel for each element type and world size that it is built for.
pub(crate) struct Family<Args> {
    pub unit: Unit,
    args: PhantomData<fn(&Args)>,
}

/// A kernel that takes `Args`. A launch with any other argument does not compile.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<Args>(&'static trtar_kernel, PhantomData<fn(&Args)>);

impl<Args> Family<Args> {
    /// The kernel that is specialised for that world size, if there is one, and else the general one.
    /// With no `dtype`, it moves bytes.
    pub fn kernel(&self, dtype: Option<DType>, ranks: Option<u32>) -> Result<Kernel<Args>> {
        let code = dtype.map_or(-1, |dtype| dtype as i32);
        let find =
            |ranks| self.unit.kernels().iter().find(|it| (it.dtype, it.ranks) == (code, ranks));
        let found = ranks.and_then(find).or_else(|| find(0)).ok_or_else(|| {
            error!(Unavailable, "this build lacks that type: build without TRTAR_KERNEL_TYPES")
        })?;
        Ok(Kernel(found, PhantomData))
    }

    /// The only kernel of a family that has no element type.
    pub fn only(&self) -> Kernel<Args> {
        Kernel(&self.unit.kernels()[0], PhantomData)
    }

    /// Whether a collective's data goes through staging, and not through the Lamport buffer.
    pub fn is_staged(&self) -> bool {
        self.unit.descriptor.slots_per_rank == 0
    }
}

impl<Args> Kernel<Args> {
    pub fn untyped(&self) -> &'static trtar_kernel {
        self.0
    }
}

impl<Args> PartialEq for Family<Args> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl<Args> fmt::Debug for Family<Args> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.unit.name)
    }
}
