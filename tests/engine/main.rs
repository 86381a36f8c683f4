//! The engine and its CPU back end, on tiny models.

mod kernels;
