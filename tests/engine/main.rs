//! The engine and its CPU back end, on tiny models.

mod adapters;
mod budgets;
mod embeddings;
mod families;
mod kernels;
mod prefixes;
mod requests;
mod scheduling;
mod sessions;
mod simulator;
mod steady;
