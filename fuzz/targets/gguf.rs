//! The input is a GGUF file's header. Tensor data follows it here, so that no mutation is spent on weights.
#![no_main]

use engine::Source;
use engine::weights::WeightType;
use engine_fuzz::{load_and_run, write_seed};
use testkit::tiny_gguf::{self, Gguf};

const DATA_BYTES: usize = 2 << 20;

libfuzzer_sys::fuzz_target!(
    init: for name in tiny_gguf::NAMES {
        let gguf = Gguf::new(name, if name == "llama" { WeightType::Q8_0 } else { WeightType::F32 });
        let file = gguf.to_bytes();
        let data = gguf.tensors.iter().map(|tensor| tensor.bytes.len()).sum::<usize>();
        write_seed(name, &file[..file.len() - data]);
    },
    |header: &[u8]| {
        let mut file = vec![0x3c; header.len() + DATA_BYTES];
        file[..header.len()].copy_from_slice(header);
        load_and_run(Source::memory(file));
    }
);
