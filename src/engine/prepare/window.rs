//! Chooses how many of a long chat's old messages to leave out.
//!
//! The *cut* is the index of the first message that stays. It depends on the chat alone, so a session and a single
//! request agree on it, and only the messages near the end are looked at, so the cost does not grow with the history.
//!
//! Several cuts leave a prompt of a good length. The one at the roundest index in binary is taken: it stays among the
//! good ones for many turns, in which the prompts start alike and reuse the cache.

use std::ops::RangeInclusive;

use crate::Result;
use crate::engine::session::Transcript;
use crate::text::MAX_TEXT_BYTES;

/// About twice what a token has in most languages, so that the first try is usually too long.
const FIRST_BYTES_PER_TOKEN: usize = 8;

pub struct Shortened {
    pub tokens: Vec<u32>,
    pub dropped_messages: usize,
}

/// Keeps all if that fits within `lengths`, and never leaves out the last turn. `encode_from` takes a cut.
pub fn fit(
    transcript: &Transcript,
    lengths: RangeInclusive<usize>,
    encode_from: impl Fn(usize) -> Result<Vec<u32>>,
) -> Result<Shortened> {
    let cut_up_to = |index: usize| (1..=index).rfind(|&cut| starts_turn(transcript, cut)).unwrap_or(0);
    let last_cut = cut_up_to(transcript.len().saturating_sub(1));
    let shorten = |cut: usize| Ok(Shortened { tokens: encode_from(cut)?, dropped_messages: cut });
    // The last turn counts as fitting, and is refused later if it does not.
    let if_it_fits = |cut: usize| -> Result<Option<Shortened>> {
        if cut == last_cut {
            return shorten(cut).map(Some);
        }
        if transcript.from(cut).map(|message| message.bytes).sum::<usize>() > MAX_TEXT_BYTES / 2 {
            return Ok(None);
        }
        Ok(Some(shorten(cut)?).filter(|shortened| shortened.tokens.len() <= *lengths.end()))
    };

    let mut bytes = FIRST_BYTES_PER_TOKEN * lengths.end();
    let too_early = loop {
        let cut = cut_up_to(start_of_last_bytes(transcript, bytes).saturating_sub(1));
        match if_it_fits(cut)? {
            Some(whole) if cut == 0 => return Ok(whole),
            Some(_) => bytes *= 2,
            None => break cut,
        }
    };

    let mut low = too_early + 1;
    let mut high = last_cut;
    loop {
        let middle = roundest(low, high);
        let cut = (middle..last_cut).find(|&cut| starts_turn(transcript, cut)).unwrap_or(last_cut);
        match if_it_fits(cut)? {
            None => low = cut + 1,
            Some(shortened) if shortened.tokens.len() >= *lengths.start() || middle == low => return Ok(shortened),
            Some(_) => high = middle - 1,
        }
        if low > high {
            // No length is good, as one message is so long. This is the earliest cut that fits.
            return shorten((low..last_cut).find(|&cut| starts_turn(transcript, cut)).unwrap_or(last_cut));
        }
    }
}

/// A reply stays with what it answers, and a result with its call.
fn starts_turn(transcript: &Transcript, index: usize) -> bool {
    match transcript.at(index).role() {
        "tool" => false,
        "assistant" => transcript.at(index - 1).role() == "assistant",
        _ => true,
    }
}

/// The earliest index from which the messages have at most this many bytes.
fn start_of_last_bytes(transcript: &Transcript, mut bytes: usize) -> usize {
    let fitting = transcript.from(0).rev().map_while(|message| {
        bytes = bytes.checked_sub(message.bytes)?;
        Some(())
    });
    transcript.len() - fitting.count()
}

/// The number from `low` to `high` that ends with the most zeros in binary. `low` is at least 1.
fn roundest(low: usize, high: usize) -> usize {
    let zeros = ((low - 1) ^ high).ilog2();
    high >> zeros << zeros
}

#[cfg(test)]
mod tests {
    use super::roundest;

    #[test]
    fn the_roundest_number_has_the_most_trailing_zeros() {
        for high in 1..70usize {
            for low in 1..=high {
                assert_eq!(Some(roundest(low, high)), (low..=high).max_by_key(|number| number.trailing_zeros()));
            }
        }
    }
}
