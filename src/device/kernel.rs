//! The kernels of `cpp/kernels.cu`, by name and by their place in a device's table.

use std::ffi::CString;

use crate::dtype::DType;
use crate::select::Algorithm;

/// The most ranks that each build of a kernel serves.
const WIDTHS: [u32; 3] = [2, 4, 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    AllReduce { algorithm: Algorithm, dtype: DType, width: u32 },
    ChainStep(DType),
    Probe,
}

impl Kernel {
    pub fn all_reduce(algorithm: Algorithm, dtype: DType, world_size: u32) -> Self {
        Self::AllReduce { algorithm, dtype, width: world_size.next_power_of_two().max(2) }
    }

    pub fn all() -> Vec<Self> {
        let mut all = vec![Self::Probe];
        for &dtype in DType::ALL {
            all.push(Self::ChainStep(dtype));
            for algorithm in Algorithm::ALL {
                all.extend(WIDTHS.map(|width| Self::AllReduce { algorithm, dtype, width }));
            }
        }
        all
    }

    pub fn symbol(self) -> CString {
        let name = match self {
            Self::AllReduce { algorithm, dtype, width } => match algorithm {
                Algorithm::OneShot => format!("oneshot_{dtype}_{width}"),
                Algorithm::TwoShot => format!("twoshot_{dtype}_{width}"),
                Algorithm::Ring => format!("ring_{dtype}"),
            },
            Self::ChainStep(dtype) => format!("chain_step_{dtype}"),
            Self::Probe => "probe".into(),
        };
        CString::new(format!("trtar_{name}")).unwrap_or_default()
    }
}
