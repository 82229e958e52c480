//! A kernel that stands for the application's own, before or beside an all-reduce on a GPU.
//!
//! It triggers programmatic dependent launch (PDL) at once, spins for a given time, and only then
//! copies. A successor that skipped its PDL wait would therefore read the data too early.

use std::ffi::{CString, c_void};
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{result, sys};
use trt_allreduce::{Buffer, Stream};

const PTX: &str = "
.version 7.8
.target sm_90
.address_size 64
.visible .entry delayed_copy(.param .u64 from, .param .u64 to, .param .u64 bytes, .param .u64 delay) {
  .reg .pred %done;
  .reg .u32 %word;
  .reg .u64 %from, %to, %bytes, %until, %now, %at, %stride, %address;
  griddepcontrol.launch_dependents;
  griddepcontrol.wait;
  ld.param.u64 %from, [from];
  ld.param.u64 %to, [to];
  ld.param.u64 %bytes, [bytes];
  ld.param.u64 %until, [delay];
  mov.u64 %now, %globaltimer;
  add.u64 %until, %until, %now;
idle:
  mov.u64 %now, %globaltimer;
  setp.ge.u64 %done, %now, %until;
  @!%done bra idle;
  mov.u32 %word, %tid.x;
  mul.wide.u32 %at, %word, 4;
  mov.u32 %word, %ntid.x;
  mul.wide.u32 %stride, %word, 4;
copy:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  add.u64 %address, %from, %at;
  ld.global.u32 %word, [%address];
  add.u64 %address, %to, %at;
  st.global.u32 [%address], %word;
  add.u64 %at, %at, %stride;
  bra copy;
}";

/// Runs driver calls in a GPU's primary context, which is never released.
pub fn on_gpu<T>(index: usize, calls: impl FnOnce(sys::CUdevice) -> T) -> T {
    let gpu = result::device::get(index as i32).unwrap();
    // SAFETY: the GPU exists, and the push is undone.
    unsafe {
        sys::cuCtxPushCurrent_v2(result::primary_ctx::retain(gpu).unwrap()).result().unwrap();
        let outcome = calls(gpu);
        sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()).result().unwrap();
        outcome
    }
}

struct LaunchShape {
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    dependent: bool,
}

pub struct UserKernel {
    gpu: usize,
    function: usize,
    multiprocessors: u32,
    /// Whether the GPU has PDL, with which `copy` is then launched.
    pub dependent: bool,
}

impl UserKernel {
    pub fn load(index: usize) -> Self {
        // SAFETY: a context is current, and the text ends in a zero. The module is never unloaded.
        on_gpu(index, |gpu| unsafe {
            let attribute = |which| result::device::get_attribute(gpu, which).unwrap() as u32;
            let dependent = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
            let ptx = if dependent {
                PTX.into()
            } else {
                PTX.replace("sm_90", "sm_80").replace("griddep", "//")
            };
            let module =
                result::module::load_data(CString::new(ptx).unwrap().as_ptr().cast()).unwrap();
            let function =
                result::module::get_function(module, c"delayed_copy".into()).unwrap() as usize;
            Self {
                gpu: index,
                function,
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                dependent,
            }
        })
    }

    pub fn copy(&self, from: &Buffer<f32>, to: &Buffer<f32>, delay: Duration, stream: &Stream) {
        let bytes = 4 * from.len().min(to.len()) as u64;
        let shape =
            LaunchShape { blocks: 1, threads: 256, shared_bytes: 0, dependent: self.dependent };
        let args = [from.as_ptr() as u64, to.as_ptr() as u64, bytes, delay.as_nanos() as u64];
        self.launch(shape, args, stream);
    }

    /// Holds seven eighths of the GPU's resident threads for that long, at 2048 a multiprocessor.
    pub fn occupy_gpu(&self, time: Duration, stream: &Stream) {
        let blocks = self.multiprocessors * 7 / 4;
        let shape = LaunchShape { blocks, threads: 1024, shared_bytes: 0, dependent: false };
        self.launch(shape, [0, 0, 0, time.as_nanos() as u64], stream);
    }

    /// Launches one narrow block that does nothing. The driver sizes a kernel's shared-memory
    /// carve-out for as many blocks as could be resident, so a narrow kernel asks for a large one.
    pub fn launch_empty(&self, shared_bytes: u32, stream: &Stream) {
        self.launch(
            LaunchShape { blocks: 1, threads: 64, shared_bytes, dependent: false },
            [0; 4],
            stream,
        );
    }

    fn launch(&self, shape: LaunchShape, mut args: [u64; 4], stream: &Stream) {
        // SAFETY: the arguments are the kernel's, and buffers wait for their device when dropped.
        on_gpu(self.gpu, |_| unsafe {
            let mut dependent: sys::CUlaunchAttribute = std::mem::zeroed();
            dependent.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            dependent.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: shape.blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: shape.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shape.shared_bytes,
                hStream: stream.raw().as_ptr().cast(),
                attrs: &mut dependent,
                numAttrs: shape.dependent.into(),
            };
            let mut args = args.each_mut().map(|arg| std::ptr::from_mut(arg).cast::<c_void>());
            sys::cuLaunchKernelEx(
                &config,
                self.function as _,
                args.as_mut_ptr(),
                std::ptr::null_mut(),
            )
            .result()
            .unwrap();
        })
    }
}
