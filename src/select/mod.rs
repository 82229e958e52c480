//! How a call is run. Pure, and fed only what all ranks share, so that they choose alike.

mod schedule;
mod table;
mod thresholds;

pub(crate) use schedule::{Fabric, Grid, schedule};
pub(crate) use table::{Entry, Table};
pub(crate) use thresholds::{Algorithm, Link, Thresholds};
