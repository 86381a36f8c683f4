//! Chooses how many of a long chat's old messages to leave out.
//!
//! The *cut* is the index of the first message that stays. It depends on the chat alone, so a session and a single
//! request agree on it, and only the messages near the end are looked at, so the cost does not grow with the history.
//!
//! Several cuts leave a prompt of a good length. The one at the roundest index in binary is taken: it stays among the
//! good ones for many turns, in which the prompts start alike and reuse the cache.
//!
//! A cut lies between two exchanges. Only if the last exchange is too long by itself, as a long chain of tool calls
//! makes it, does the cut lie inside it, after a result. The user's message that began the exchange then stays too.

use std::ops::RangeInclusive;

use crate::Result;
use crate::engine::request::Request;
use crate::engine::session::{Dialogue, Message, Transcript};
use crate::text::MAX_TEXT_BYTES;

/// About twice what a token has in most languages, so that the first try is usually too long.
const FIRST_BYTES_PER_TOKEN: usize = 8;

pub struct Shortened {
    pub tokens: Vec<u32>,
    pub dropped_messages: usize,
}

/// The tokens to leave free after the prompt. A request that only warms the cache, or scores, leaves what a turn
/// would, so that both have the same cut and share their KV.
pub fn room_for_reply(request: &Request, dialogue: &Dialogue, context: usize) -> usize {
    if request.embedding.is_some() || (request.prompt_logprobs && request.max_tokens == Some(0)) {
        return 0;
    }
    let limit = [request.max_tokens, dialogue.usual_max_tokens].into_iter().flatten().find(|&tokens| tokens > 0);
    // A text has at most a token for each byte, and one for a leading space.
    let longest_continuation = request.continuations.iter().map(|text| text.len() + 1).max().unwrap_or(0);
    limit.unwrap_or(context / 4).max(longest_continuation).min(context / 2)
}

/// The messages that a cut leaves.
pub fn kept_by(transcript: &Transcript, cut: usize) -> impl Iterator<Item = &Message> {
    question_before(transcript, cut).into_iter().chain(transcript.from(cut))
}

/// For a cut inside an exchange, the user's message that began it.
fn question_before(transcript: &Transcript, cut: usize) -> Option<&Message> {
    let start = (cut > 0).then(|| transcript.exchange_start(cut)).filter(|&start| start < cut)?;
    Some(transcript.at(start)).filter(|message| message.role() == "user")
}

/// Keeps all if that fits within `lengths`. `encode_from` takes a cut.
pub fn fit(
    transcript: &Transcript,
    lengths: RangeInclusive<usize>,
    encode_from: impl Fn(usize) -> Result<Vec<u32>>,
) -> Result<Shortened> {
    let starts_exchange = |index: usize| transcript.exchange_start(index) == index;
    let follows_results =
        |index: usize| transcript.at(index).role() == "assistant" && transcript.at(index - 1).role() == "tool";
    let is_cut = |index: usize| starts_exchange(index) || follows_results(index);
    let cut_up_to = |index: usize| (1..=index).rfind(|&cut| is_cut(cut)).unwrap_or(0);
    let last_cut = cut_up_to(transcript.len().saturating_sub(1));
    let search = Search { transcript, lengths, encode_from: &encode_from, last_cut };

    let mut bytes = FIRST_BYTES_PER_TOKEN * search.lengths.end();
    let too_early = loop {
        let cut = cut_up_to(start_of_last_bytes(transcript, bytes).saturating_sub(1));
        match search.if_it_fits(cut)? {
            Some(whole) if cut == 0 => return Ok(whole),
            Some(_) => bytes *= 2,
            None => break cut,
        }
    };

    let last_exchange = transcript.exchange_start(last_cut);
    if last_exchange == last_cut || (last_exchange > too_early && search.if_it_fits(last_exchange)?.is_some()) {
        Search { last_cut: last_exchange, ..search }.roundest_after(too_early, starts_exchange)
    } else {
        search.roundest_after(too_early.max(last_exchange), follows_results)
    }
}

struct Search<'a> {
    transcript: &'a Transcript,
    lengths: RangeInclusive<usize>,
    encode_from: &'a dyn Fn(usize) -> Result<Vec<u32>>,
    /// It counts as fitting, and the request is refused later if it does not.
    last_cut: usize,
}

impl Search<'_> {
    fn shorten(&self, cut: usize) -> Result<Shortened> {
        let dropped_messages = cut - usize::from(question_before(self.transcript, cut).is_some());
        Ok(Shortened { tokens: (self.encode_from)(cut)?, dropped_messages })
    }

    fn if_it_fits(&self, cut: usize) -> Result<Option<Shortened>> {
        if cut == self.last_cut {
            return self.shorten(cut).map(Some);
        }
        if kept_by(self.transcript, cut).map(|message| message.bytes).sum::<usize>() > MAX_TEXT_BYTES / 2 {
            return Ok(None);
        }
        Ok(Some(self.shorten(cut)?).filter(|shortened| shortened.tokens.len() <= *self.lengths.end()))
    }

    fn roundest_after(&self, too_early: usize, is_cut: impl Fn(usize) -> bool) -> Result<Shortened> {
        let cut_from = |index: usize| (index..self.last_cut).find(|&cut| is_cut(cut)).unwrap_or(self.last_cut);
        let mut low = too_early + 1;
        let mut high = self.last_cut;
        while low <= high {
            let middle = roundest(low, high);
            let cut = cut_from(middle);
            match self.if_it_fits(cut)? {
                None => low = cut + 1,
                Some(fitting) if fitting.tokens.len() >= *self.lengths.start() || middle == low => return Ok(fitting),
                Some(_) => high = middle - 1,
            }
        }
        // No length is good, as one message is so long. This is the earliest cut that fits.
        self.shorten(cut_from(low))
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
