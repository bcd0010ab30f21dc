//! The engine.
#![allow(dead_code, unused_imports)]

mod checkpoint;
mod family;
mod kernels;
mod model;
