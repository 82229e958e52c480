//! Chooses a call's algorithm, grid and rounds. These functions are pure, and take only values on
//! which all ranks agree, so every rank makes the same choice without asking the others.

mod budget;
mod codec;
mod products;
mod replicas;
mod residency;
mod schedule;
mod table;
mod thresholds;
mod tiles;

pub(crate) use budget::Budget;
pub(crate) use codec::{Codec, CodedForm, GROUP_ELEMENTS, INT8_ERROR};
pub(crate) use products::{ProductLaunch, ProductLimits, ProductSize};
pub(crate) use replicas::{Replica, replicate};
pub(crate) use residency::{fits_behind, threads_if_short};
pub(crate) use schedule::{Grid, LaunchLimits, Pdl, Schedule, coded_schedule, schedule};
pub(crate) use table::{Entry, Table};
pub(crate) use thresholds::{Algorithm, Link, Thresholds};
pub(crate) use tiles::{Rows, Tiling, tiling};
