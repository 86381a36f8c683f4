//! Every processor gives the same bits. `.ci/run arm` runs this on NEON, and `.ci/run windows` its twin in C on the DLL.

use std::collections::BTreeSet;

use engine::backend::cpu::InstructionSet;
use engine::model::KvType;
use engine::weights::WeightType;
use engine::{Engine, Options};
use testkit::host::{Host, folder};
use testkit::same_bits::{RECORDED, write_cases};
use testkit::tiny;

#[test]
fn every_instruction_set_gives_the_recorded_digests_and_one_id() {
    let folder = tempfile::tempdir().unwrap();
    let cases = write_cases(folder.path());
    let mut ids = BTreeSet::new();
    for (index, set) in InstructionSet::available().into_iter().enumerate() {
        let mut lines = String::new();
        for case in &cases {
            let instruction_set = Some(set.name().to_owned());
            let threads = Some(1 + index % 2);
            let options = Options { instruction_set, threads, ..case.options(folder.path()) };
            let engine = Engine::create(&options, &mut |_| true).unwrap();
            lines += &case.line(&engine);
            ids.insert(engine.info().arithmetic_id.clone());
        }
        if std::env::var_os("UPDATE_DIGESTS").is_some() {
            std::fs::write("tests/fixtures/digests.txt", &lines).unwrap();
            panic!("the digests are written; run again without UPDATE_DIGESTS");
        }
        assert_eq!(lines, RECORDED, "{}: if the change is meant, see docs/contributing/arithmetic.md", set.name());
    }
    assert_eq!(ids.len(), cases.len(), "each case has one id, and an id of its own");
}

#[test]
fn the_id_follows_what_changes_bits_and_nothing_else() {
    let id = |change: fn(&mut Options)| Host::new("llama", change).info().arithmetic_id.clone();
    let plain = id(|_| ());
    assert!(plain.len() == 16 && plain.chars().all(|digit| digit.is_ascii_hexdigit()), "{plain}");
    assert_eq!(id(|options| (options.threads, options.slots, options.chunk_tokens) = (Some(2), 3, Some(7))), plain);
    let advise = |options: &mut Options| {
        tiny::write_json(&folder(options).join("generation_config.json"), &serde_json::json!({"temperature": 0.3}));
    };
    assert_ne!(id(advise), plain);
    assert_ne!(id(|options| options.kv_type = KvType::Q8), plain);
    assert_ne!(id(|options| options.quantize = Some(WeightType::Q8_0)), plain);
}
