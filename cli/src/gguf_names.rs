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

/// Words in the names of files that lie beside a model: projectors for images, drafters, and quantizing statistics.
const COMPANIONS: [&str; 6] = ["mmproj", "mtp-", "dflash-", "eagle3-", "dspark-", "imatrix"];

/// The model of a type, such as `Q4_K_M`. As in llama.cpp, it is the first by name that has the type as a word of its
/// path. A type after an underscore counts only if there is no such file, and a whole file comes before its parts.
pub fn choose<'a>(files: impl Iterator<Item = &'a str>, kind: &str) -> Option<&'a str> {
    let kind = kind.to_lowercase();
    let rank = |file: &'a str| {
        let name = file.rsplit('/').next().unwrap_or_default();
        if COMPANIONS.iter().any(|word| name.contains(word)) {
            return None;
        }
        // The slash makes the path's start the start of a word.
        let path = format!("/{}", file.to_lowercase());
        let has_kind_after = |marks: &[char]| {
            let mut places = path.match_indices(&kind).map(|(start, _)| (&path[..start], &path[start + kind.len()..]));
            places.any(|(before, after)| before.ends_with(marks) && after.starts_with(['-', '.']))
        };
        let is_word = has_kind_after(&['-', '.', '/']);
        (is_word || has_kind_after(&['_'])).then_some((!is_word, whole(file)?, file))
    };
    files.filter_map(rank).min().map(|(_, _, file)| file)
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_type_picks_the_model_and_never_a_file_beside_it() {
        // The first of each list is the right one.
        for (kind, files) in [
            ("Q8_0", "tiny-Q8_0.gguf mtp-tiny-Q8_0.gguf mmproj-Q8_0.gguf eagle3-tiny-Q8_0.gguf imatrix-Q8_0.gguf"),
            ("Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf Tiny-Q4_K_M.gguf Tiny-Q4_K_XL.md"),
            ("Q4_0", "tiny_q4_0-it.gguf tiny-Q4_0_4_8.gguf tiny-it-mmproj_q4_0.gguf"),
            ("Q4_0", "z-Q4_0.gguf a_q4_0.gguf"),
            ("Q4_K_M", "Tiny-Q4_K_M.gguf Tiny-UD-Q4_K_M.gguf Tiny-Q4_K_M-00001-of-00002.gguf"),
            ("UD-Q4_K_M", "Tiny-UD-Q4_K_M.gguf Tiny-Q4_K_M.gguf"),
            ("f16", "Tiny.F16.gguf Tiny-BF16.gguf"),
            ("Q8_0", "Q8_0/Tiny-Q8_0-00001-of-00002.gguf Q8_0/Tiny-Q8_0-00002-of-00002.gguf"),
            ("Q8_0", "Q8_0.gguf Tiny-Q8_0.gguf"),
        ] {
            assert_eq!(choose(files.rsplit(' '), kind), files.split(' ').next(), "{kind}");
        }
        assert_eq!(choose(["Tiny-BF16.gguf", "mmproj-F16.gguf"].into_iter(), "F16"), None);
    }
}
