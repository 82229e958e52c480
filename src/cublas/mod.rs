//! cuBLASLt, which multiplies more tokens than our own kernels are fast for. It is loaded at run
//! time, so that nothing else needs it.

mod library;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUstreamCaptureMode, cuThreadExchangeStreamCaptureMode};

use self::library::*;
use crate::device::{Device, RawStream};
use crate::dtype::DType;
use crate::error::{Result, bail};

/// What NVIDIA recommends for Hopper and later.
pub(crate) const WORKSPACE: usize = 32 << 20;
/// Of the workspace, and the most that a kernel asks of a matrix.
pub(crate) const ALIGNMENT: usize = 256;

/// output = input x weight^T + bias + residual, accumulated in float32.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub dtype: DType,
    pub tokens: usize,
    pub depth: usize,
    pub width: usize,
    pub input: *const c_void,
    pub weight: *const c_void,
    /// How many elements after the weight a second one starts. Its output follows the first's.
    pub second_weight: Option<usize>,
    /// Or null, as the residual may be.
    pub bias: *const c_void,
    pub residual: *const c_void,
    pub output: *mut c_void,
}

/// An object of cuBLASLt's, which it destroys.
struct Owned(Object, Destroy);

impl Owned {
    /// # Safety
    /// `destroy` is for what `create` makes.
    unsafe fn new(destroy: Destroy, create: impl FnOnce(&mut Object) -> Status) -> Result<Self> {
        let mut object = null_mut();
        check(create(&mut object)).map(|()| Self(object, destroy))
    }

    /// # Safety
    /// `set` is for this kind of object, and the attribute has that type.
    unsafe fn set<T>(&self, set: Set, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { set(self.0, attribute, (&raw const value).cast(), size_of::<T>()) })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`.
        unsafe { self.1(self.0) };
    }
}

fn check(status: Status) -> Result<()> {
    if status != 0 {
        bail!(System, "cuBLASLt failed with the status {status}");
    }
    Ok(())
}

/// A handle, for one GPU.
pub(crate) struct Cublas {
    library: &'static Library,
    handle: Owned,
}

// SAFETY: cuBLASLt's handles may be used from any thread, and this one never changes.
unsafe impl Send for Cublas {}
// SAFETY: as above.
unsafe impl Sync for Cublas {}

impl Cublas {
    pub fn new(gpu: &Device) -> Result<Self> {
        let Some(library) = Library::get() else {
            bail!(Unavailable, "cannot load libcublasLt.so.13 or libcublasLt.so.12");
        };
        // The first long product may come while a graph is captured. Creating a handle allocates,
        // which only the relaxed mode allows then.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver is loaded, and the functions have the signatures of their headers.
        gpu.while_current(|| unsafe {
            cuThreadExchangeStreamCaptureMode(&mut mode);
            let handle = Owned::new(library.destroy, |it| (library.create)(it));
            cuThreadExchangeStreamCaptureMode(&mut mode);
            Ok(Self { library, handle: handle? })
        })
    }

    /// Enqueues the product, unless cuBLASLt has no kernel for it, and says whether it did.
    /// `multiprocessors` are those that it should count on, if not all.
    ///
    /// # Safety
    /// The GPU's context is current. The tensors and the [`WORKSPACE`] bytes of `workspace`, which is
    /// aligned, are that GPU's and outlive the product.
    pub unsafe fn multiply(
        &self,
        gemm: Gemm,
        workspace: *mut c_void,
        multiprocessors: Option<u32>,
        stream: RawStream,
    ) -> Result<bool> {
        let (lt, Gemm { tokens, depth, width, input, weight, bias, output, .. }) =
            (self.library, gemm);
        let element = if gemm.dtype == DType::Float16 { FLOAT16 } else { BFLOAT16 };
        let (beta, added) =
            if gemm.residual.is_null() { (0.0, output.cast_const()) } else { (1.0, gemm.residual) };
        // SAFETY: the caller's promise. Each attribute has the type that `cublasLt.h` gives it.
        unsafe {
            // cuBLAS stores columns, so it sees the transposes: output^T = weight x input^T.
            let product = Owned::new(lt.destroy_product, |it| {
                (lt.create_product)(it, COMPUTE_FLOAT32, FLOAT32)
            })?;
            product.set(lt.set_product, TRANSPOSE_A, TRANSPOSED)?;
            product.set(lt.set_product, MULTIPROCESSORS, multiprocessors.unwrap_or(0))?;
            if !bias.is_null() {
                product.set(lt.set_product, EPILOGUE, ADD_BIAS)?;
                product.set(lt.set_product, BIAS_POINTER, bias)?;
            }
            let layout = |rows: usize, columns: usize, stride: usize| -> Result<Owned> {
                let create = |it: &mut _| {
                    (lt.create_layout)(it, element, rows as u64, columns as u64, rows as i64)
                };
                let layout = Owned::new(lt.destroy_layout, create)?;
                if gemm.second_weight.is_some() {
                    layout.set(lt.set_layout, BATCH_COUNT, 2i32)?;
                    layout.set(lt.set_layout, BATCH_STRIDE, stride as i64)?;
                }
                Ok(layout)
            };
            let apart = gemm.second_weight.unwrap_or(0);
            let (a, b) = (layout(depth, width, apart)?, layout(depth, tokens, 0)?);
            let c = layout(width, tokens, tokens * width)?;

            let preference = Owned::new(lt.destroy_preference, |it| (lt.create_preference)(it))?;
            preference.set(lt.set_preference, WORKSPACE_BYTES, WORKSPACE as u64)?;
            // The other ways to add up the parts of a split depth round each to 16 bits.
            preference.set(lt.set_preference, REDUCTIONS, REDUCE_IN_COMPUTE_TYPE)?;
            let of_rows = output as usize | added as usize | bias as usize | (2 * width);
            let offsets = [
                weight as usize | (2 * (apart | depth)),
                input as usize | (2 * depth),
                of_rows,
                of_rows,
            ];
            for (attribute, offsets) in ALIGNMENTS.into_iter().zip(offsets) {
                preference.set(
                    lt.set_preference,
                    attribute,
                    1u32 << (offsets | ALIGNMENT).trailing_zeros(),
                )?;
            }

            let (handle, mut choice, mut found) = (self.handle.0, Choice::default(), 0);
            let status = (lt.choose)(
                handle,
                product.0,
                a.0,
                b.0,
                c.0,
                c.0,
                preference.0,
                1,
                &mut choice,
                &mut found,
            );
            if status != 0 || found == 0 {
                return Ok(false);
            }
            let (algorithm, stream) = (&choice.algorithm, stream.as_ptr());
            check((lt.multiply)(
                handle, product.0, &1.0, weight, a.0, input, b.0, &beta, added, c.0, output, c.0,
                algorithm, workspace, WORKSPACE, stream,
            ))?;
        }
        Ok(true)
    }
}
