//! The engine and its CPU back end, on tiny models.

mod adapters;
mod budgets;
mod changed_files;
mod channels;
mod constraints;
mod controls;
mod core_cases;
mod dialogue;
mod embeddings;
mod encoders;
mod families;
mod faults;
mod faulty_backend;
mod filter;
mod fitting;
mod foreign_json;
mod kernels;
mod native_calls;
#[cfg(target_os = "linux")]
mod pages;
mod prefixes;
mod python_calls;
mod readers;
mod requests;
mod samplers;
mod saves;
mod scheduler_model;
mod scheduling;
mod scoring;
mod scratch;
mod sessions;
mod speculation;
mod steady;
mod stopping;
mod tools;
mod urgency;
