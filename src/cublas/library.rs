//! The functions and constants of `cublasLt.h` that we use. They are the same in CUDA 12 and 13.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use libloading::os::unix::{Library as Loaded, RTLD_LAZY};

pub(super) type Object = *mut c_void;
pub(super) type Status = c_int;
pub(super) type Destroy = unsafe extern "C" fn(Object) -> Status;
pub(super) type Set = unsafe extern "C" fn(Object, c_int, *const c_void, usize) -> Status;

// `cudaDataType`, `cublasComputeType_t` and `cublasOperation_t`.
pub(super) const FLOAT32: c_int = 0;
pub(super) const FLOAT16: c_int = 2;
pub(super) const BFLOAT16: c_int = 14;
pub(super) const COMPUTE_FLOAT32: c_int = 68;
pub(super) const TRANSPOSED: c_int = 1;

// The attributes of a product, and a value of `EPILOGUE`.
pub(super) const TRANSPOSE_A: c_int = 3;
pub(super) const EPILOGUE: c_int = 7;
pub(super) const BIAS_POINTER: c_int = 8;
pub(super) const MULTIPROCESSORS: c_int = 15;
pub(super) const ADD_BIAS: u32 = 4;

// Those of a matrix's layout.
pub(super) const BATCH_COUNT: c_int = 5;
pub(super) const BATCH_STRIDE: c_int = 6;

// Those of a preference, and a value of `REDUCTIONS`. The alignments are of A, B, C and D.
pub(super) const WORKSPACE_BYTES: c_int = 1;
pub(super) const REDUCTIONS: c_int = 3;
pub(super) const ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
pub(super) const REDUCE_IN_COMPUTE_TYPE: u32 = 2;

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Choice {
    pub algorithm: [u64; 8],
    rest: [u64; 4],
}

type Matrix = *const c_void;
type Choose = unsafe extern "C" fn(
    Object,
    Object,
    Object,
    Object,
    Object,
    Object,
    Object,
    c_int,
    &mut Choice,
    &mut c_int,
) -> Status;
type Multiply = unsafe extern "C" fn(
    Object,
    Object,
    &f32,
    Matrix,
    Object,
    Matrix,
    Object,
    &f32,
    Matrix,
    Object,
    *mut c_void,
    Object,
    &[u64; 8],
    *mut c_void,
    usize,
    *mut c_void,
) -> Status;

pub(super) struct Library {
    pub create: unsafe extern "C" fn(&mut Object) -> Status,
    pub destroy: Destroy,
    pub create_product: unsafe extern "C" fn(&mut Object, c_int, c_int) -> Status,
    pub set_product: Set,
    pub destroy_product: Destroy,
    pub create_layout: unsafe extern "C" fn(&mut Object, c_int, u64, u64, i64) -> Status,
    pub set_layout: Set,
    pub destroy_layout: Destroy,
    pub create_preference: unsafe extern "C" fn(&mut Object) -> Status,
    pub set_preference: Set,
    pub destroy_preference: Destroy,
    pub choose: Choose,
    pub multiply: Multiply,
}

impl Library {
    /// The one in the process, such as PyTorch's, or else the newest on the library path.
    pub fn get() -> Option<&'static Self> {
        static LOADED: LazyLock<Option<Library>> = LazyLock::new(|| {
            let names = ["libcublasLt.so.13", "libcublasLt.so.12"];
            let tries =
                [libc::RTLD_NOLOAD, 0].into_iter().flat_map(|how| names.map(|it| (it, how)));
            // SAFETY: cuBLASLt is made to be opened.
            let open = |(name, how)| unsafe { Loaded::open(Some(name), RTLD_LAZY | how) }.ok();
            Library::of(Box::leak(Box::new(tries.filter_map(open).next()?)))
        });
        LOADED.as_ref()
    }

    fn of(library: &'static Loaded) -> Option<Self> {
        fn symbol<F: Copy>(library: &Loaded, name: &str) -> Option<F> {
            // SAFETY: each field has the signature of `cublasLt.h`.
            unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
        }
        Some(Self {
            create: symbol(library, "cublasLtCreate")?,
            destroy: symbol(library, "cublasLtDestroy")?,
            create_product: symbol(library, "cublasLtMatmulDescCreate")?,
            set_product: symbol(library, "cublasLtMatmulDescSetAttribute")?,
            destroy_product: symbol(library, "cublasLtMatmulDescDestroy")?,
            create_layout: symbol(library, "cublasLtMatrixLayoutCreate")?,
            set_layout: symbol(library, "cublasLtMatrixLayoutSetAttribute")?,
            destroy_layout: symbol(library, "cublasLtMatrixLayoutDestroy")?,
            create_preference: symbol(library, "cublasLtMatmulPreferenceCreate")?,
            set_preference: symbol(library, "cublasLtMatmulPreferenceSetAttribute")?,
            destroy_preference: symbol(library, "cublasLtMatmulPreferenceDestroy")?,
            choose: symbol(library, "cublasLtMatmulAlgoGetHeuristic")?,
            multiply: symbol(library, "cublasLtMatmul")?,
        })
    }
}
