//! The tables in which shaders look up the values of types that are not linear. An entry is four words.
//!
//! - A type with a table of 16 values has an entry for each byte. Its first word is the value of the byte's low code,
//!   and its second that of the high one.
//! - A codebook has one for each of its own: the values of its two quads without their signs, and then with them.
//!   In IQ3 only the first quad counts.

use crate::weights::Values;
use crate::weights::codebook::{Codebook, ENTRIES, ENTRY_COUNT};

type Entry = [[i8; 4]; 4];

const TABLED: [Values; 2] = [Values::Iq4, Values::Fp4];
const BYTES: usize = 256;

pub fn first_entry(values: Values) -> usize {
    let tabled = TABLED.iter().position(|&other| other == values).map_or(0, |index| ENTRY_COUNT + index * BYTES);
    values.codebook().map_or(tabled, Codebook::first_entry)
}

pub fn all_entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    for codebook in Codebook::ALL {
        let values = codebook.values();
        for &entry in &ENTRIES[codebook.first_entry()..][..codebook.entry_count()] {
            let value = |word: usize, byte: usize| {
                let column = (word % 2 * 4 + byte) % (8 / codebook.parts());
                values[usize::from(codebook.level(entry, column)) + word / 2 * 8]
            };
            entries.push(std::array::from_fn(|word| std::array::from_fn(|byte| value(word, byte))));
        }
    }
    for table in TABLED.into_iter().filter_map(Values::table) {
        entries
            .extend((0..BYTES).map(|byte| [[table[byte % 16], 0, 0, 0], [table[byte / 16], 0, 0, 0], [0; 4], [0; 4]]));
    }
    entries
}
