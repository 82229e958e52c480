//! What both products share: their shape and its checks, and the plain product that a call of many
//! tokens is made of.

use std::ffi::c_void;
use std::fmt;
use std::sync::Once;

use crate::abi::{trtar_call_args, trtar_matmul_args, trtar_product};
use crate::comm::Communicator;
use crate::comm::launch::products::LocalKernels;
use crate::cublas::{self, Cublas, Gemm};
use crate::device::{DeviceKind, RawStream};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::layout::PACKET_BYTES;
use crate::log::log;
use crate::operation::{Extent, count_of};

/// The kernels count the bytes of 64 rows of the weight in 32 bits, and those of one row of the output.
const DEPTH_BITS: u32 = 24;
const EXTENT_BITS: u32 = 30;
/// The scratch memory that cuBLASLt's workspace takes, wherever that starts.
pub(super) const CUBLAS_BYTES: usize = cublas::WORKSPACE + cublas::ALIGNMENT;

/// An input of `tokens` x `depth`, times the transpose of a weight of `width` x `depth`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub tokens: usize,
    pub depth: usize,
    pub width: usize,
    pub dtype: DType,
}

impl Product {
    pub fn check(self) -> Result<()> {
        let Self { tokens, depth, width, dtype } = self;
        if dtype == DType::Float32 {
            bail!(InvalidArgument, "a product cannot take {dtype}: use float16 or bfloat16");
        }
        if (tokens | width) >> EXTENT_BITS != 0 || depth >> DEPTH_BITS != 0 {
            bail!(
                InvalidArgument,
                "the call has {self}: the depth must be below 2^{DEPTH_BITS}, and the others below \
                 2^{EXTENT_BITS}"
            );
        }
        [[tokens, depth], [width, depth], [tokens, width]]
            .iter()
            .try_for_each(|shape| count_of(shape).map(drop))
    }

    pub fn extent(self, name: &'static str, start: *const c_void, count: usize) -> Result<Extent> {
        Extent::new(name, start, count, Some(self.dtype))
    }

    /// `given` is the size of the scratch memory, and `wanted` what the call needs.
    pub fn check_scratch(self, given: usize, wanted: usize) -> Result<()> {
        if given < wanted {
            bail!(
                InvalidArgument,
                "the call has {self}, and needs {wanted} bytes of scratch memory, not {given}"
            );
        }
        Ok(())
    }

    /// The scratch memory, which must lie apart from the output.
    pub fn scratch(
        self,
        start: Option<*mut c_void>,
        bytes: usize,
        output: &Extent,
    ) -> Result<Extent> {
        self.check_scratch(start.map_or(0, |_| bytes), bytes)?;
        let scratch = Extent::new("scratch memory", start.unwrap_or_default(), bytes, None)?;
        scratch.check_apart(output, "the call overwrites both").map(|()| scratch)
    }

    /// The kernel's argument for the whole product, which the launch then divides. `parameters` are
    /// a norm's, which have the depth too.
    pub fn args(
        self,
        [input, weight, gate]: [*const c_void; 3],
        parameters: &[*const c_void],
    ) -> trtar_product {
        // With no output, there is no need to read anything.
        let unless_empty =
            |extent| if self.tokens == 0 || self.width == 0 { 0 } else { extent as u32 };
        let is_whole =
            are_whole(&[input, weight, gate], self.depth) && are_whole(parameters, self.depth);
        trtar_product {
            input,
            weight,
            gate,
            tokens: unless_empty(self.tokens),
            depth: self.depth as u32,
            width: unless_empty(self.width),
            is_whole: is_whole.into(),
            ..Default::default()
        }
    }
}

/// Whether each row of these tensors, of 16-bit elements, starts and ends on a packet's boundary.
fn are_whole(tensors: &[*const c_void], length: usize) -> bool {
    tensors.iter().fold(2 * length, |all, &it| all | it as usize).is_multiple_of(PACKET_BYTES)
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens, a depth of {} and a width of {}", self.tokens, self.depth, self.width)
    }
}

/// The argument of our own kernels, for a product of one weight.
pub(super) fn matmul_args(gemm: Gemm) -> trtar_matmul_args {
    let Gemm { tokens, depth, width, dtype, input, weight, bias, residual, output, .. } = gemm;
    trtar_matmul_args {
        product: Product { tokens, depth, width, dtype }
            .args([input, weight, std::ptr::null()], &[]),
        bias,
        residual,
        has_whole_output: are_whole(&[bias, residual, output], width).into(),
        call: trtar_call_args { output, ..Default::default() },
        ..Default::default()
    }
}

/// Where cuBLASLt's workspace starts in the scratch memory, and where the rest does.
pub(super) fn split_scratch(scratch: *mut c_void) -> [*mut c_void; 2] {
    let start = scratch.map_addr(|it| it.next_multiple_of(cublas::ALIGNMENT));
    [start, start.wrapping_byte_add(cublas::WORKSPACE)]
}

impl Communicator {
    /// Loads cuBLASLt, which the first product of many tokens would otherwise do.
    pub(crate) fn prepare_products(&self) -> Option<&Result<Cublas>> {
        let is_gpu = self.device().kind() == DeviceKind::Cuda;
        is_gpu.then(|| self.0.cublas.get_or_init(|| Cublas::new(self.device())))
    }

    pub(super) fn local_kernels(&self, dtype: DType, stream: RawStream) -> LocalKernels<'_> {
        LocalKernels { device: self.device(), group: self.0.kernels.as_deref(), dtype, stream }
    }

    /// A product with no sum. Our own kernel takes it if there is no workspace, or if cuBLASLt cannot.
    ///
    /// # Safety
    /// The tensors are valid, and outlive the product. So does `workspace`, from [`split_scratch`].
    pub(super) unsafe fn multiply(
        &self,
        gemm: Gemm,
        workspace: Option<*mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        let own = self.local_kernels(gemm.dtype, stream);
        let workspace = workspace.filter(|_| gemm.depth * gemm.width > 0);
        match workspace.and_then(|it| Some((it, self.prepare_products()?))) {
            Some((workspace, Ok(cublas))) => {
                // SAFETY: the caller's promise.
                let run = || unsafe {
                    cublas.multiply(gemm, workspace, own.share_of_multiprocessors(), stream)
                };
                if self.device().while_current(run)? {
                    return Ok(());
                }
                warn_of_slow_products(&"cuBLASLt has no kernel for one of them");
            }
            Some((_, Err(why))) => warn_of_slow_products(&format_args!(
                "{why}. Install cuBLAS, for example with `pip install nvidia-cublas`"
            )),
            None => {}
        }
        let second = gemm.second_weight.map(|apart| Gemm {
            weight: gemm.weight.wrapping_byte_add(2 * apart),
            output: gemm.output.wrapping_byte_add(2 * gemm.tokens * gemm.width),
            ..gemm
        });
        // SAFETY: the caller's promise.
        [gemm].into_iter().chain(second).try_for_each(|it| unsafe { own.matmul(matmul_args(it)) })
    }
}

fn warn_of_slow_products(why: &dyn fmt::Display) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| log!(WARN, "products of many tokens are right but slow: {why}"));
}
