//! How a call is run. Pure, and fed only what all ranks share, so that they choose alike.

mod replicas;
mod schedule;
mod table;
mod thresholds;
mod tiles;

pub(crate) use replicas::{Replica, replicate};
pub(crate) use schedule::{Grid, LaunchLimits, Schedule, schedule};
pub(crate) use table::{Entry, Table};
pub(crate) use thresholds::{Algorithm, Link, Thresholds};
pub(crate) use tiles::{NormForm, Rows, Tiling, tiling};
