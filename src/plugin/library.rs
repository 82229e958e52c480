//! How TensorRT finds the plugins. The library registers them when it is opened, and also exports
//! the entry points that `IPluginRegistry::loadLibrary` calls. Those are written in Rust because
//! rustc exports no C++ symbol from a shared library.

use std::ffi::{CStr, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicPtr;

use super::all_reduce::AllReduceLayer;
use super::class::{Interface, Plugin};
use super::exchange::{AllGatherLayer, AllToAllLayer, ReduceScatterLayer};
use super::logger::forward_tracing;
use super::matmul_layer::MatMulLayer;
use super::norm_layer::{LayerNormLayer, RmsNormLayer};
use super::norm_matmul_layer::NormMatMulLayer;
use super::table::class_of;
use super::version::how_to_get_tensorrt;
use crate::abi::{self, trtar_creator, trtar_plugin_class};
use crate::error::{Result, bail, catch_panic};

/// A plugin creator. It is never freed, since TensorRT's registries keep pointers to it.
#[derive(Clone, Copy)]
pub(crate) struct Creator {
    raw: *mut trtar_creator,
    class: &'static trtar_plugin_class,
    name: &'static CStr,
}

// SAFETY: a creator and its class never change.
unsafe impl Send for Creator {}
// SAFETY: as above.
unsafe impl Sync for Creator {}

impl Creator {
    fn new<P: Plugin>(interface: Interface) -> Result<Self> {
        let class = &*Box::leak(Box::new(class_of::<P>()));
        // SAFETY: the class lives as long as the creator.
        let raw = unsafe { abi::trtar_creator_create(class, interface as i32) };
        if raw.is_null() {
            bail!(
                Unavailable,
                "this build has no IPlugin{interface:?}: its TensorRT headers are too old"
            );
        }
        Ok(Self { raw, class, name: P::NAME })
    }

    /// A registry takes one creator of a name, so this gives the one that the library registers if
    /// there is such a one, and else a new one.
    pub fn shared<P: Plugin>(interface: Interface) -> Result<Self> {
        let own = CREATORS.iter().find(|it| it.name == P::NAME && interface == Interface::native());
        own.map_or_else(|| Self::new::<P>(interface), |&creator| Ok(creator))
    }

    pub fn as_ptr(self) -> *mut trtar_creator {
        self.raw
    }

    /// Whether some TensorRT's registry now holds it. With `load`, TensorRT is loaded if the
    /// process has none.
    pub fn register(self, load: bool) -> bool {
        // SAFETY: both live for ever.
        unsafe { abi::trtar_trt_register(self.raw, self.class, load) > 0 }
    }
}

static CREATORS: LazyLock<Vec<Creator>> = LazyLock::new(|| {
    let makers = [
        Creator::new::<AllReduceLayer>,
        Creator::new::<RmsNormLayer>,
        Creator::new::<AllGatherLayer>,
        Creator::new::<ReduceScatterLayer>,
        Creator::new::<AllToAllLayer>,
        Creator::new::<LayerNormLayer>,
        Creator::new::<MatMulLayer>,
        Creator::new::<NormMatMulLayer>,
    ];
    makers.into_iter().flat_map(|make| make(Interface::native())).collect()
});

/// Registers the plugins with the TensorRT in this process, loading it if need be. Log events
/// then go to its logger, while the program has no `tracing` subscriber. It may be called any number
/// of times, from any thread.
///
/// The shared library does this by itself when opened. A Rust program calls it.
pub fn register_plugins() -> Result<()> {
    forward_tracing();
    if !CREATORS.iter().all(|creator| creator.register(true)) {
        let wanted = match Interface::native() {
            Interface::V3 => "10, 11 or RTX 1.3 to 1.7",
            Interface::V2DynamicExt => "8.6",
        };
        bail!(
            Unavailable,
            "found no TensorRT {wanted} that takes the plugins: {}, and load only one copy of trt-allreduce",
            how_to_get_tensorrt()
        );
    }
    Ok(())
}

/// Run by the dynamic loader. Failure is ignored, since programs that use only the C API need no
/// TensorRT.
#[unsafe(no_mangle)]
extern "C" fn trtar_on_load() {
    let _ = catch_panic(register_plugins);
}

#[unsafe(no_mangle)]
extern "C" fn setLoggerFinder(finder: *mut c_void) {
    // SAFETY: TensorRT passes a finder that outlives the library.
    unsafe { abi::trtar_trt_set_logger_finder(finder) };
}

/// `loadLibrary` registers what this returns, and fails on a creator that is registered already.
/// Opening the library has just registered them all, so this takes them out again.
#[unsafe(no_mangle)]
extern "C" fn getCreators(count: &mut i32) -> *const AtomicPtr<trtar_creator> {
    static POINTERS: LazyLock<Vec<AtomicPtr<trtar_creator>>> =
        LazyLock::new(|| CREATORS.iter().map(|creator| creator.raw.into()).collect());
    for creator in CREATORS.iter() {
        // SAFETY: the creator lives.
        unsafe { abi::trtar_trt_deregister(creator.raw) };
    }
    *count = POINTERS.len() as i32;
    POINTERS.as_ptr()
}

/// TensorRT 8.6's name for it.
#[unsafe(no_mangle)]
extern "C" fn getPluginCreators(count: &mut i32) -> *const AtomicPtr<trtar_creator> {
    getCreators(count)
}
