//! Holds every later version to release 0.3.0: what worked with that must still work.
//!
//! The files in this folder stand for its users' programs and data. So when a test here fails, fix
//! the product and leave these files alone.

mod c_api;
mod commands;
mod formats;
mod rust_api;

fn stored(name: &str) -> std::path::PathBuf {
    crate::common::native::root().join("tests/release").join(name)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(stored(name)).unwrap()
}
