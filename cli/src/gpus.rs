//! `gpus`: a line for each GPU that a driver offers.

use std::io::{self, Write};

use engine::{GpuInfo, ListedGpu};
use indicatif::HumanBytes;

use crate::flags::DEVICES;
use crate::note;

pub fn list() -> anyhow::Result<()> {
    let gpus: Vec<ListedGpu> = engine::gpus().collect();
    if gpus.is_empty() {
        note("no CUDA or Vulkan driver offers a GPU, so models run on the CPU");
    }
    for ListedGpu { device, index, info: GpuInfo { name, kind, memory_bytes, unusable_reason } } in gpus {
        let flag = DEVICES.iter().find(|&&(_, other)| other == device).map_or("", |&(flag, _)| flag);
        let kind = format!("{kind:?}").to_lowercase();
        let remark = unusable_reason.map_or(String::new(), |reason| format!("; it cannot be used: {reason}"));
        let memory = HumanBytes(memory_bytes as u64);
        writeln!(io::stdout(), "--device {flag:6} --device-index {index}  {name} ({kind}, {memory}){remark}")?;
    }
    Ok(())
}
