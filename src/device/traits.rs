//! What the safe calls ask of a buffer and a stream, and how ours and cudarc's provide it.

use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};

use super::buffer::{Access, Buffer};
use super::{Device, RawStream, Stream};
use crate::dtype::Scalar;
use crate::error::{Result, bail};

/// A stream that a safe call can be enqueued on: a [`Stream`], or cudarc's [`CudaStream`].
///
/// # Safety
/// The handle that [`raw_on`](Self::raw_on) gives is a stream of that device while `self` lives.
pub unsafe trait DeviceStream {
    /// Its handle, or an error if it belongs to another device.
    fn raw_on(&self, device: &Device) -> Result<RawStream>;
}

/// An array that a safe call can read: a [`Buffer`], or cudarc's [`CudaSlice`] or a view of one.
///
/// # Safety
/// The slice that [`read_on`](Self::read_on) gives is memory of the stream's device. It stays
/// allocated, and nothing writes it, until the work has ended that was put on the stream before the
/// guard was dropped.
pub unsafe trait DeviceBuffer {
    /// What it holds.
    type Element: Scalar;
    /// What orders its uses.
    type Stream: DeviceStream;

    /// Orders the stream's next work after earlier writes. Gives the elements on the device, and a
    /// guard that the caller drops once it has enqueued that work.
    fn read_on<'a>(
        &'a self,
        stream: &'a Self::Stream,
    ) -> Result<(*const [Self::Element], impl Sized)>;
}

/// An array that a safe call can also write.
///
/// # Safety
/// As for [`DeviceBuffer`], and nothing else reads the slice meanwhile.
pub unsafe trait DeviceBufferMut: DeviceBuffer {
    /// As [`read_on`](DeviceBuffer::read_on), and also orders the work after earlier reads.
    fn write_on<'a>(
        &'a mut self,
        stream: &'a Self::Stream,
    ) -> Result<(*mut [Self::Element], impl Sized)>;
}

fn require_same_device(is_same: bool) -> Result<()> {
    if !is_same {
        bail!(InvalidArgument, "make the stream and the buffers on the communicator's own Device");
    }
    Ok(())
}

// SAFETY: a `Stream` destroys its handle only when it is dropped.
unsafe impl DeviceStream for Stream {
    fn raw_on(&self, device: &Device) -> Result<RawStream> {
        require_same_device(self.device().is(device)).map(|()| self.raw())
    }
}

// SAFETY: `access` waits for conflicting uses, and a drop waits for the device.
unsafe impl<T: Scalar> DeviceBuffer for Buffer<T> {
    type Element = T;
    type Stream = Stream;

    fn read_on<'a>(&'a self, stream: &'a Stream) -> Result<(*const [T], impl Sized)> {
        require_same_device(self.memory().device().is(stream.device()))?;
        self.access(Access::Read, stream).map(|(slice, guard)| (slice.cast_const(), guard))
    }
}

// SAFETY: as above.
unsafe impl<T: Scalar> DeviceBufferMut for Buffer<T> {
    fn write_on<'a>(&'a mut self, stream: &'a Stream) -> Result<(*mut [T], impl Sized)> {
        require_same_device(self.memory().device().is(stream.device()))?;
        self.access(Access::Write, stream)
    }
}

// SAFETY: a `CudaStream` owns its handle, and the contexts are compared.
unsafe impl DeviceStream for CudaStream {
    fn raw_on(&self, device: &Device) -> Result<RawStream> {
        require_same_device(device.has_context(self.context().cu_ctx()))?;
        // cudarc replays a graph in safe code, even after its tensors or communicator have gone.
        if self.capture_status().is_ok_and(|it| it != CU_STREAM_CAPTURE_STATUS_NONE) {
            bail!(
                InvalidArgument,
                "a safe call cannot be captured on cudarc's stream: use enqueue"
            );
        }
        Ok(RawStream::from_ptr(self.cu_stream().cast()))
    }
}

/// The buffer's length, if it is of the stream's `CudaContext`. cudarc orders uses only within one
/// such object, even where two wrap the same driver context.
fn len_on<T>(buffer: &impl DeviceSlice<T>, stream: &CudaStream) -> Result<usize> {
    require_same_device(Arc::ptr_eq(buffer.stream().context(), stream.context()))?;
    Ok(buffer.len())
}

macro_rules! cudarc_buffers {
    (read: $($read:ty),+; write: $($write:ty),+) => {
        // SAFETY: cudarc's guard records an event, which the slice's later uses and its drop wait for.
        $(unsafe impl<T: Scalar> DeviceBuffer for $read {
            type Element = T;
            type Stream = CudaStream;

            fn read_on<'a>(&'a self, on: &'a CudaStream) -> Result<(*const [T], impl Sized)> {
                let (len, (address, guard)) = (len_on(self, on)?, self.device_ptr(on));
                Ok((std::ptr::slice_from_raw_parts(address as *const T, len), guard))
            }
        })+

        // SAFETY: as above.
        $(unsafe impl<T: Scalar> DeviceBufferMut for $write {
            fn write_on<'a>(&'a mut self, on: &'a CudaStream) -> Result<(*mut [T], impl Sized)> {
                let (len, (address, guard)) = (len_on(self, on)?, self.device_ptr_mut(on));
                Ok((std::ptr::slice_from_raw_parts_mut(address as *mut T, len), guard))
            }
        })+
    };
}

cudarc_buffers!(read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; write: CudaSlice<T>, CudaViewMut<'_, T>);
