//! The kernels of `cpp/kernels.cu`.

use std::ffi::CString;

use crate::abi::TRTAR_MAX_RANKS;
use crate::dtype::DType;
use crate::select::{Algorithm, NormForm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    /// With `ranks`, the build for whole tensors on that many. Without, the one that takes anything.
    AllReduce {
        algorithm: Algorithm,
        dtype: DType,
        ranks: Option<u32>,
    },
    Norm {
        form: NormForm,
        dtype: DType,
        ranks: Option<u32>,
    },
    LocalNorm(DType),
    /// It sums that type, or else copies.
    Exchange {
        staged: bool,
        sums: Option<DType>,
        ranks: Option<u32>,
    },
    Plan(DType),
    FastPlan(DType),
    ChainStep(DType),
    SoakFill,
    SoakCheck,
    SpreadAbort,
    MarkProgress,
    Probe,
    Empty,
}

impl Kernel {
    /// The rank counts for which the norm and the exchanges have builds of their own.
    pub const COMMON_RANKS: [u32; 3] = [2, 4, 8];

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
            all.extend(
                [Self::ChainStep, Self::LocalNorm, Self::Plan, Self::FastPlan].map(|it| it(dtype)),
            );
            for ranks in (2..=TRTAR_MAX_RANKS).map(Some).chain([None]) {
                all.extend(Algorithm::ALL.map(|algorithm| Self::AllReduce {
                    algorithm,
                    dtype,
                    ranks,
                }));
            }
        }
        for ranks in Self::COMMON_RANKS.map(Some).into_iter().chain([None]) {
            for &dtype in DType::ALL {
                all.extend(NormForm::ALL.map(|form| Self::Norm { form, dtype, ranks }));
            }
            for sums in DType::ALL.iter().copied().map(Some).chain([None]) {
                all.extend([false, true].map(|staged| Self::Exchange { staged, sums, ranks }));
            }
        }
        all
    }

    /// Whether its blocks may stay on the device until a peer's have run.
    pub fn waits_for_peers(self) -> bool {
        matches!(
            self,
            Self::AllReduce { .. }
                | Self::Norm { .. }
                | Self::Exchange { .. }
                | Self::Plan(_)
                | Self::FastPlan(_)
        )
    }

    pub fn symbol(self) -> CString {
        let name = match self {
            Self::AllReduce { algorithm, dtype, ranks } => {
                format!("{algorithm:?}_{dtype}_{}", ranks.unwrap_or(0)).to_lowercase()
            }
            Self::Norm { form, dtype, ranks } => {
                format!("norm_{form:?}_{dtype}_{}", ranks.unwrap_or(0)).to_lowercase()
            }
            Self::LocalNorm(dtype) => format!("norm_local_{dtype}"),
            Self::Exchange { staged, sums, ranks } => {
                let form = if staged { "staged" } else { "lamport" };
                let dtype = sums.map_or("bytes".into(), |dtype| dtype.to_string());
                format!("exchange_{form}_{dtype}_{}", ranks.unwrap_or(0))
            }
            Self::Plan(dtype) => format!("plan_{dtype}"),
            Self::FastPlan(dtype) => format!("plan_fast_{dtype}"),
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
