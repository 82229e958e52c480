//! The kernels as loaded into a context: a CUDA module for each row of the kernel table.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUfunction_attribute};

use super::driver::{Context, cu, cu_get};
use super::objects::Owned;
use crate::abi::trtar_kernel;
use crate::error::{Result, bail};
use crate::fork::ProcessMutex;
use crate::kernels::{PROBE, UNITS, Unit};

pub(super) struct Modules {
    functions: HashMap<*const trtar_kernel, sys::CUfunction>,
    /// False if the driver chose code that was built for a GPU older than Hopper. Such code does not
    /// wait for the previous kernel, so it must not be launched early.
    pub supports_dependent_launch: bool,
    _modules: Vec<Owned<sys::CUmod_st>>,
}

// SAFETY: driver handles may be used from any thread, and these never change.
unsafe impl Send for Modules {}
// SAFETY: as above.
unsafe impl Sync for Modules {}

impl Modules {
    /// All devices of a context share one set, as copies of the code would compete for the
    /// instruction caches.
    pub fn of(context: &Arc<Context>) -> Result<Arc<Self>> {
        if PROBE.unit.fatbin.is_empty() {
            bail!(Unavailable, "this build has no GPU code: build without TRTAR_CUDA_ARCHS=none");
        }
        static LOADED: ProcessMutex<Vec<(u64, Weak<Modules>)>> = ProcessMutex::new();
        let (id, mut loaded) = (context.id()?, LOADED.lock());
        loaded.retain(|(_, modules)| modules.strong_count() > 0);
        if let Some(known) = loaded.iter().filter(|it| it.0 == id).find_map(|it| it.1.upgrade()) {
            return Ok(known);
        }
        let modules = Arc::new(Self::load(context, UNITS.iter().map(|&it| (it, it.fatbin)))?);
        loaded.push((id, Arc::downgrade(&modules)));
        Ok(modules)
    }

    /// Loads every kernel now. The driver's lazy loading waits for running kernels, and one of ours
    /// may be waiting for the very kernel that is to be loaded.
    fn load<'a>(
        context: &Arc<Context>,
        images: impl IntoIterator<Item = (&'a Unit, &'a [u8])>,
    ) -> Result<Self> {
        let _entered = context.enter()?;
        let (mut functions, mut modules) = (HashMap::new(), Vec::new());
        // SAFETY: each image is a whole fatbin or PTX text, and each handle is owned at once.
        unsafe {
            for (unit, image) in images {
                let raw = cu_get!(cuModuleLoadData(image.as_ptr().cast()))?;
                modules.push(Owned { context: context.clone(), raw, destroy: sys::cuModuleUnload });
                for kernel in unit.kernels() {
                    let function = cu_get!(cuModuleGetFunction(raw, kernel.name().as_ptr()))?;
                    if unit.descriptor.is_collective || kernel.shared_bytes > 0 {
                        prefer_shared_memory(function)?;
                    }
                    if kernel.shared_bytes > 0 {
                        let most =
                            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                        cu!(cuFuncSetAttribute(function, most, kernel.shared_bytes as i32))?;
                    }
                    functions.insert(&raw const *kernel, function);
                }
            }
            // All fatbins hold the same architectures, so one kernel speaks for the rest.
            let probe = functions[&PROBE.unit.kernels().as_ptr()];
            let ptx_version = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
            let built_for = cu_get!(cuFuncGetAttribute(ptx_version, probe))?;
            Ok(Self { functions, supports_dependent_launch: built_for >= 90, _modules: modules })
        }
    }

    pub fn function(&self, kernel: *const trtar_kernel) -> sys::CUfunction {
        self.functions[&kernel]
    }

    pub fn contains(&self, function: sys::CUfunction) -> bool {
        self.functions.values().any(|&ours| ours == function)
    }
}

/// A multiprocessor splits its cache into L1 and shared memory only when idle, and takes no kernel
/// that needs a larger carve-out than it has. Waiting blocks can be on all of them, so with the
/// driver's small choice they would shut out the very kernel that a late rank must run first.
///
/// # Safety
/// The function's module is loaded in the current context.
unsafe fn prefer_shared_memory(function: sys::CUfunction) -> Result<()> {
    let carveout = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    let largest = sys::CUshared_carveout::CU_SHAREDMEM_CARVEOUT_MAX_SHARED as i32;
    // SAFETY: the caller's promise.
    unsafe { cu!(cuFuncSetAttribute(function, carveout, largest)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cuda::gpu;

    /// Code for sm_80 has no wait for its predecessor, even when a newer GPU compiles it.
    #[test]
    fn dependent_launch_follows_the_ptx_and_not_the_gpu() {
        let Some(_alone) = crate::common::gpu() else { return };
        let context = Context::primary(gpu::by_index(0).unwrap()).unwrap();
        let supports = |target: &str| {
            let entry = ".entry trtar_probe { ret; }";
            let ptx = format!(".version 7.8\n.target {target}\n.address_size 64\n{entry}\n\0");
            let modules = Modules::load(&context, [(&PROBE.unit, ptx.as_bytes())]);
            modules.map(|modules| modules.supports_dependent_launch)
        };
        assert_eq!(supports("sm_80"), Ok(false));
        match supports("sm_90") {
            Ok(supported) => assert!(supported),
            Err(_) => crate::common::skip(
                crate::common::Need::Gpu,
                "its second half needs Hopper or later",
            ),
        }
    }
}
