//! What the names of a repository's GGUF files say: `MODEL-TYPE.gguf`, or `MODEL-TYPE-00001-of-00003.gguf`.

use std::collections::BTreeSet;

/// A name without its extension and part number, and how many parts it names.
fn whole(file: &str) -> Option<(&str, Option<u16>)> {
    let stem = file.strip_suffix(".gguf")?;
    Some(match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", index, whole] if count.len() == 5 && index.len() == 5 => (whole, count.parse().ok()),
        _ => (stem, None),
    })
}

/// The file itself, or all parts of the model that it belongs to.
pub fn parts(file: &str) -> BTreeSet<String> {
    match whole(file) {
        Some((whole, Some(count @ 1..))) => {
            (1..=count).map(|index| format!("{whole}-{index:05}-of-{count:05}.gguf")).collect()
        }
        _ => [file.to_owned()].into(),
    }
}

/// The one model of this type, such as `Q4_K_M`. If it is there both whole and in parts, the whole file.
pub fn choose<'a>(files: &[&'a str], kind: &str) -> Option<&'a str> {
    let kind = kind.to_lowercase();
    let is_of_kind = |whole: &str| {
        let name = whole.rsplit('/').next().unwrap_or_default().to_lowercase();
        // `UD-Q4_K_M` is a type of its own, and a projector is for images.
        let model = name.strip_suffix(&kind).filter(|model| !model.ends_with("-ud-") && !model.contains("mmproj"));
        model.is_some_and(|model| model.is_empty() || model.ends_with(['-', '.', '_']))
    };
    let named = files.iter().filter_map(|&file| Some((whole(file)?, file)));
    let matches: BTreeSet<_> = named.filter(|&((whole, _), _)| is_of_kind(whole)).collect();
    let &((first, _), file) = matches.first()?;
    matches.iter().all(|&((whole, _), _)| whole == first).then_some(file)
}
