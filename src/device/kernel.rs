//! The kernels of `cpp/kernels.cu`.

use std::ffi::CString;

use crate::abi::TRTAR_MAX_RANKS;
use crate::dtype::DType;
use crate::select::Algorithm;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    /// With `ranks`, the build for whole tensors on that many. Without, the one that takes anything.
    AllReduce {
        algorithm: Algorithm,
        dtype: DType,
        ranks: Option<u32>,
    },
    ChainStep(DType),
    SoakFill,
    SoakCheck,
    SpreadAbort,
    MarkProgress,
    Probe,
    Empty,
}

impl Kernel {
    pub fn all() -> Vec<Self> {
        let mut all = vec![
            Self::SoakFill,
            Self::SoakCheck,
            Self::SpreadAbort,
            Self::MarkProgress,
            Self::Probe,
            Self::Empty,
        ];
        for &dtype in DType::ALL {
            all.push(Self::ChainStep(dtype));
            for ranks in (2..=TRTAR_MAX_RANKS).map(Some).chain([None]) {
                all.extend(Algorithm::ALL.map(|algorithm| Self::AllReduce {
                    algorithm,
                    dtype,
                    ranks,
                }));
            }
        }
        all
    }

    pub fn symbol(self) -> CString {
        let name = match self {
            Self::AllReduce { algorithm, dtype, ranks } => {
                format!("{algorithm:?}_{dtype}_{}", ranks.unwrap_or(0)).to_lowercase()
            }
            Self::ChainStep(dtype) => format!("chain_step_{dtype}"),
            Self::SoakFill => "soak_fill".into(),
            Self::SoakCheck => "soak_check".into(),
            Self::SpreadAbort => "spread_abort".into(),
            Self::MarkProgress => "mark_progress".into(),
            Self::Probe => "probe".into(),
            Self::Empty => "empty".into(),
        };
        CString::new(format!("trtar_{name}")).unwrap_or_default()
    }
}
