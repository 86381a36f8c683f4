//! What compiled programs rely on, against a baseline: each export's type, each field's place, and each constant.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::process::Command;

use crate::{in_project, library_folder, output_of};

const BASELINE: &str = "tests/c/abi.txt";

/// One fact a line, as the C compiler and the linker see them.
fn facts() -> String {
    let (folder, header) =
        (tempfile::tempdir().unwrap(), fs::read_to_string(in_project("include/libengine.h")).unwrap());
    let mut prints = String::new();
    let mut inside = None;
    for line in header.lines().map(str::trim).filter(|line| !line.starts_with("//")) {
        if let Some((name, _)) = line.strip_prefix("#define ENGINE_").and_then(|rest| rest.split_once(' ')) {
            writeln!(prints, r#"printf("constant ENGINE_{name} %.20Lg\n", (long double)ENGINE_{name});"#).unwrap();
        } else if let Some(name) = line.strip_prefix("typedef struct ").and_then(|rest| rest.strip_suffix(" {")) {
            writeln!(prints, r#"printf("size {name} %zu\n", sizeof({name}));"#).unwrap();
            inside = Some(name);
        } else if line.starts_with('}') {
            inside = None;
        } else if let Some((name, field)) = inside.zip(line.strip_suffix(';')) {
            let member = field.rsplit([' ', '*']).next().unwrap();
            writeln!(prints, r#"printf("field {name} %zu {field}\n", offsetof({name}, {member}));"#).unwrap();
        } else if line.starts_with("typedef ") {
            writeln!(prints, r#"puts("{line}");"#).unwrap();
        }
    }
    let source = format!("{header}\n#include <stddef.h>\n#include <stdio.h>\nint main(void) {{\n{prints}}}");
    fs::write(folder.path().join("facts.c"), source).unwrap();
    output_of(Command::new("cc").args(["facts.c", "-aux-info", "prototypes"]).current_dir(&folder));
    let mut facts = output_of(&mut Command::new(folder.path().join("a.out")));

    let prototypes = fs::read_to_string(folder.path().join("prototypes")).unwrap();
    let library = library_folder().join("libengine.so");
    for symbol in output_of(Command::new("nm").args(["--dynamic", "--defined-only", "-j"]).arg(library)).lines() {
        let prototype = prototypes.lines().find(|line| line.contains(&format!("{symbol} (")));
        writeln!(
            facts,
            "export {}",
            prototype.and_then(|line| line.split_once("extern ")).map_or(symbol, |(_, rest)| rest)
        )
        .unwrap();
    }
    facts
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_abi_is_the_baselines() {
    let facts = facts();
    if std::env::var_os("UPDATE_ABI").is_some() {
        fs::write(in_project(BASELINE), &facts).unwrap();
    }
    let baseline = fs::read_to_string(in_project(BASELINE)).unwrap();
    let [now, before] = [&facts, &baseline].map(|text| text.lines().collect::<BTreeSet<_>>());
    let may_grow = |fact: &str| fact.starts_with("size ") || fact.starts_with("constant ENGINE_ABI_VERSION ");
    let broken: Vec<_> = before.difference(&now).filter(|fact| !may_grow(fact)).collect();
    assert!(broken.is_empty(), "programs that are already built rely on these, which have changed: {broken:#?}");
    let added: Vec<_> = now.difference(&before).collect();
    assert!(
        added.is_empty(),
        "the ABI has grown; run UPDATE_ABI=1 cargo test --workspace --test c the_abi: {added:#?}"
    );
}
